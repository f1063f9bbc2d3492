// Times whole decode steps beside a read of their weights and caches.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <random>
#include <set>

#include "graft/bench/clock.h"
#include "graft/bench/harness.h"
#include "graft/bench/lone_rank.h"
#include "graft/bench/suites.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/runtime/decode/check_tokens.h"
#include "graft/runtime/engine/paged_batch.h"

namespace graft::bench {
namespace {

constexpr int64_t kTimedTokens = 64;
constexpr int kRounds = 7;
constexpr int kPromptRounds = 3;

// What a launch reads of the weights and the caches. Of a table, a gather reads
// only some rows, which are left out.
int64_t BytesOf(const Instruction& instruction, const LastStep& step) {
  if (PackedCallOf(instruction)) return 0;
  const Program& program = step.plan->program();
  std::set<size_t> tables;
  if (std::holds_alternative<Gather>(instruction.op)) tables = {0, 1};
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused != nullptr && !fused->product) {
    for (const Node& node : fused->region.nodes) {
      if (node.Is<Gather>()) tables.insert(fused->PositionOf(node.operands[0]));
    }
  }
  std::map<int, int64_t> of_buffer;
  for (size_t i = 0; i < instruction.inputs.size(); ++i) {
    const View& view = instruction.inputs[i];
    const BufferPlan::Kind kind = program.buffers[view.buffer].kind;
    if (tables.contains(i) || kind == BufferPlan::Kind::kScratch ||
        (kind == BufferPlan::Kind::kExternal &&
         view.buffer < step.first_state_buffer))
      continue;
    int64_t bytes = SizeOf(view.dtype);
    for (int axis = 0; axis < view.rank(); ++axis) {
      if (view.strides[axis] != 0)
        bytes *= view.shape[axis].Evaluate(step.sizes).value_or(0);
    }
    of_buffer[view.buffer] = std::max(of_buffer[view.buffer], bytes);
  }
  int64_t total = 0;
  for (const auto& [buffer, bytes] : of_buffer) total += bytes;
  return total;
}

// What it reads of the pages of one sequence.
int64_t PagedBytesOf(const Instruction& instruction, int64_t context) {
  const std::optional<Instruction> call = PackedCallOf(instruction);
  if (!call) return 0;
  const auto& op = std::get<VarlenAttention>(call->op);
  int64_t bytes = 0;
  for (const VarlenInput input :
       {VarlenInput::kPastKey, VarlenInput::kPastValue}) {
    const View& pool = *op.Find(input, call->inputs);
    bytes += (pool.shape[2] * pool.shape[3]).offset() * SizeOf(pool.dtype);
  }
  const int64_t window = op.options.sliding_window;
  return bytes * (window > 0 ? std::min(window, context) : context);
}

// Of its experts, by the indices that an instruction has just read; else 1.
absl::StatusOr<double> ChosenShare(const Instruction& instruction,
                                   std::span<void* const> buffers,
                                   const SymbolValues& sizes, Device& device) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused == nullptr || fused->kind != Fused::Kind::kExpertProduct) return 1;
  const TensorRef view = instruction.inputs.back().Resolve(buffers, sizes);
  int64_t count = 1;  // They are dense.
  for (size_t axis = 0; axis < view.shape.size(); ++axis)
    count += (view.shape[axis] - 1) * view.strides[axis];
  Tensor indices(view.dtype, {count});
  GRAFT_RETURN_IF_ERROR(
      device.Read(indices.mutable_data(), view.data, indices.byte_size()));
  const std::vector<double> all = indices.ToDoubles();
  return static_cast<double>(std::set(all.begin(), all.end()).size()) /
         static_cast<double>(instruction.inputs[1].shape[0].offset());
}

// The same for the launches that do the same work in each layer.
std::string KernelOf(const Instruction& instruction) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused == nullptr) {
    return fmt::format(
        "{} {}", instruction.label.substr(instruction.label.rfind(' ') + 1),
        ToString(instruction.output.shape));
  }
  if (fused->kind == Fused::Kind::kAppend)
    return fmt::format(
        "append and {}",
        std::visit([](const auto& op) { return op.kernel; }, fused->attention));
  if (fused->product) {
    return fmt::format("{} {} to {}", Name(fused->kind),
                       instruction.inputs[0].shape.back().ToString(),
                       instruction.output.shape.back().ToString());
  }
  if (fused->kind != Fused::Kind::kProjection)
    return fmt::format("{} {}", Name(fused->kind),
                       ToString(instruction.output.shape));
  const Region& region = fused->region;
  std::vector<std::string> columns;
  Dim depth;
  for (const Node& node : region.nodes) {
    if (!node.Is<MatMul>()) continue;
    depth = region.type(node.operands[1]).shape[0];
    columns.push_back(node.types[0].shape.back().ToString());
  }
  return fmt::format("projection {} to {}", depth.ToString(),
                     Join(columns, " + "));
}

struct Timed {
  double time = 0;  // Of a step.
  double prompt_time = std::numeric_limits<double>::infinity();
  std::vector<Tokens> sequences;  // Which every round gave.
};

// Each row has its own prompt, so that a mix-up of rows shows in the tokens.
absl::StatusOr<Timed> TimeSteps(Decoder decoder, int64_t length) {
  std::vector<Tokens> prompts(decoder.sequences().size(), Tokens(length));
  std::mt19937_64 random(prompts.size());
  const int64_t vocabulary = decoder.stats().vocabulary;
  for (Tokens& prompt : prompts) {
    for (int64_t& token : prompt)
      token = static_cast<int64_t>(random() % vocabulary);
  }
  Timed result;
  // A batch's prompts take too long to repeat.
  for (int round = prompts.size() == 1 ? kPromptRounds : 1; round > 0;
       --round) {
    GRAFT_RETURN_IF_ERROR(decoder.Reset());
    const auto start = std::chrono::steady_clock::now();
    GRAFT_RETURN_IF_ERROR(decoder.FeedEach(prompts));
    GRAFT_RETURN_IF_ERROR(decoder.Logits().status());
    result.prompt_time = std::min(result.prompt_time, MicrosecondsSince(start));
  }
  std::array<double, kRounds> times = {};
  for (int round = 0; round < kRounds; ++round) {
    // The first token stays, so that each round runs the very same steps.
    if (round == 0) GRAFT_RETURN_IF_ERROR(decoder.Generate(2).status());
    for (int64_t row = 0; row < std::ssize(prompts); ++row)
      GRAFT_RETURN_IF_ERROR(decoder.RollBack(row, length + 1));
    // After this, each token takes one step.
    GRAFT_RETURN_IF_ERROR(decoder.Generate(1).status());
    const auto start = std::chrono::steady_clock::now();
    GRAFT_RETURN_IF_ERROR(decoder.Generate(kTimedTokens).status());
    times[round] = MicrosecondsSince(start);
    if (round > 0 && decoder.sequences() != result.sequences)
      return absl::DataLossError("the same steps gave other tokens");
    result.sequences = decoder.sequences();
  }
  std::ranges::sort(times);
  result.time = times[kRounds / 2] / kTimedTokens;
  return result;
}

}  // namespace

absl::StatusOr<StepResult> MeasureStep(int gpu, const Graph& model,
                                       const StepSettings& settings) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  const std::shared_ptr<Device> device = harness.NewDevice();
  const LoneRank alone(*device, settings.ranks);
  // The timed steps lie around the context that was asked for.
  const int64_t length =
      std::max<int64_t>(settings.context - kTimedTokens / 2, 1);
  DecoderOptions options = settings.decoder;
  options.capacity = std::max(options.capacity, length + kTimedTokens + 1);
  GRAFT_ASSIGN_OR_RETURN(Decoder decoder,
                         Decoder::Create(model, device, options));
  GRAFT_ASSIGN_OR_RETURN(Timed timed, TimeSteps(std::move(decoder), length));
  StepResult result{.context = length + kTimedTokens / 2,
                    .time = timed.time,
                    .prompt_tokens = length * options.batch,
                    .prompt_time = timed.prompt_time};
  if (settings.checks_tokens) {
    GRAFT_ASSIGN_OR_RETURN(
        result.checked_tokens,
        CheckGreedyTokens(model, device, timed.sequences, length));
  }

  GRAFT_ASSIGN_OR_RETURN(const DecoderModel proved,
                         DecoderModel::From({model}, options));
  GRAFT_ASSIGN_OR_RETURN(const std::unique_ptr<BatchState> batch,
                         engine::OpenBatch(proved, device, options));
  History history(options.batch);
  history.sequences = std::move(timed.sequences);
  for (Tokens& sequence : history.sequences) sequence.resize(result.context);
  GRAFT_ASSIGN_OR_RETURN(const LastStep step, batch->PrepareLastStep(history));
  const Program& program = step.plan->program();
  const SymbolValues& sizes = step.sizes;
  std::vector<double> shares(program.instructions.size(), 1);
  GRAFT_RETURN_IF_ERROR(step.plan->Trace(
      sizes, [&](size_t i, std::span<void* const> buffers) -> absl::Status {
        GRAFT_ASSIGN_OR_RETURN(shares[i], ChosenShare(program.instructions[i],
                                                      buffers, sizes, *device));
        return absl::OkStatus();
      }));
  std::vector<double> times;
  if (settings.profile) {
    GRAFT_ASSIGN_OR_RETURN(times, step.plan->Profile(sizes));
  }
  times.resize(program.instructions.size());
  for (size_t i = 0; i < times.size(); ++i) {
    if (program.instructions[i].IsCollective()) continue;
    const std::string name = KernelOf(program.instructions[i]);
    auto kernel = std::ranges::find(result.kernels, name, &KernelProfile::name);
    if (kernel == result.kernels.end())
      kernel = result.kernels.insert(kernel, {name});
    const int64_t bytes = std::llround(
        shares[i] * static_cast<double>(
                        BytesOf(program.instructions[i], step) +
                        PagedBytesOf(program.instructions[i], result.context) *
                            options.batch));
    ++kernel->launches;
    kernel->time += times[i];
    kernel->bytes += bytes;
    result.bytes += bytes;
  }
  GRAFT_ASSIGN_OR_RETURN(result.bytes_per_us, harness.ReadRate(result.bytes));
  return result;
}

}  // namespace graft::bench

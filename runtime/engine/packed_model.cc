#include "graft/runtime/engine/packed_model.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/first_call.h"
#include "graft/runtime/decode/part_limit.h"

namespace graft::engine {
namespace {

// The most rows that a GPU's projections take, with one kernel for any number.
constexpr int64_t kProjectedRows = 128;

absl::Status CheckProved(const DecoderModel& model, int64_t capacity) {
  const Invariance& proved = model.invariance;
  for (const Doubt& doubt : {proved.straight, proved.parts}) {
    if (doubt) return absl::UnimplementedError(*doubt);
  }
  if (model.keys.divides()) return Unimplemented("the ranks split its keys");
  if (model.encoder) return Unimplemented("it has an encoder");
  if (model.bound.state.empty()) return Unimplemented("it keeps no cache");
  for (const auto& [name, form] : model.bound.state) {
    if (form.kind == StateKind::kFixed)
      return Unimplemented("its cache {} has a fixed size",
                           QuoteIfNeeded(name));
  }
  for (const LengthUse& use : proved.length_uses) {
    if (!use.IsSteady({1, capacity}))
      return Unimplemented(
          "{} reads the length, within a capacity of {} tokens", use.node(),
          capacity);
  }
  return absl::OkStatus();
}

// Adds where the tokens come from, and the pick.
absl::StatusOr<PlacedGraph> Place(const PackedGraph& packed, const Type& logits,
                                  bool may_overflow) {
  ParcelBuilder b;
  const Region& body = packed.graph.body;
  std::map<std::string, int> buffers;
  int next = kFirstPoolBuffer;
  for (const Pool& pool : packed.pools) {
    buffers[pool.name] = next++;
    buffers[fmt::format("{}.{}", kStateFrom, pool.name)] = next++;
  }
  std::vector<Value> arguments;
  for (const Value parameter : body.parameters()) {
    const std::string& name = body.node(parameter).name;
    const Type& type = body.type(parameter);
    Value& given = arguments.emplace_back(
        buffers.contains(name) ? b.PlacedInput(name, type, {buffers[name]})
                               : b.Field(name, type));
    if (name != kPackedTokens) continue;
    const Value picked = b.PlacedInput(
        "picked", {DType::kI64, {logits.shape[0]}}, {kPickedBuffer});
    const Value row = b.Apply(
        Fn::kMax, b.Apply(Fn::kSub, {b.Scalar(type.dtype, -1), given}), 0);
    // A pick that failed has left a negative number.
    const Value unread = b.Apply(
        Fn::kMax, b.CastTo(b.Add(Gather{0}, {picked, row}), type.dtype), 0);
    given = b.Apply(Fn::kSelect, {b.Apply(Fn::kLt, given, 0), unread, given});
  }
  const std::vector<Value> results = b.Inline(body, arguments);
  GRAFT_RETURN_IF_ERROR(b.status());
  // The buffer is dense in any shape, and a reshape would be a copy to it.
  Value dense = results[0];
  while (b.region().node(dense).Is<Reshape>())
    dense = b.region().node(dense).operands[0];
  b.PlacedOutput(std::string(kLogits), dense, {kLogitsBuffer});
  for (size_t i = 1; i < results.size(); ++i) {
    const std::string& name = packed.graph.result_names[i];
    b.PlacedOutput(name, results[i], {buffers.at(name)});
  }
  b.PlacedOutput("next_tokens", b.Pick({0, may_overflow}, results[0]),
                 {kNextPickedBuffer});
  return b.FinishPlaced(packed.graph.symbols);
}

class ModelPacker {
 public:
  ModelPacker(const DecoderModel& model, const EngineOptions& options,
              const DeviceInfo& device)
      : model_(model),
        options_(options),
        device_(device),
        on_gpu_(device.backend == Backend::kCuda),
        plain_{.capacity = options.capacity,
               .page_tokens = options.page_tokens,
               .fp8_cache = options.fp8_cache,
               .tokens_apart = options.batch_invariant} {}

  absl::StatusOr<PackedModel> Run(int64_t state_bytes) {
    GRAFT_RETURN_IF_ERROR(CheckProved(model_, options_.capacity));
    if (options_.arm.policy == ArmPolicy::kDecomposed)
      return Unimplemented("arm 0 is the model as it was exported");
    GRAFT_ASSIGN_OR_RETURN(
        const StepGraph step,
        MakeStepGraph(model_.bound, {.may_overflow = model_.may_overflow}));
    GRAFT_ASSIGN_OR_RETURN(step_, TokenStep(step.graph));
    if (model_.first) GRAFT_RETURN_IF_ERROR(ProveFirstCallNeedless(step));
    out_.logits = step.buffers[StepGraph::kLogits];
    GRAFT_RETURN_IF_ERROR(SetLimits(state_bytes));
    ListSteps();
    for (PackedStep& each : out_.steps) GRAFT_RETURN_IF_ERROR(Build(each));
    return std::move(out_);
  }

 private:
  absl::Status ProveFirstCallNeedless(const StepGraph& step) const {
    GRAFT_ASSIGN_OR_RETURN(
        const StepGraph opening,
        MakeStepGraph(*model_.first,
                      {.may_overflow = model_.may_overflow, .later = &step}));
    GRAFT_ASSIGN_OR_RETURN(const Graph first, TokenStep(opening.graph));
    return ProveSameFirstToken(first, step_);
  }

  bool recurs() const { return out_.BytesOfEach(std::nullopt) > 0; }

  PackOptions ForPieces() const {
    PackOptions options = plain_;
    options.most_queries = options.most_tokens = out_.limits.tokens;
    options.recurrent = RecurrentTokens::kOneRequest;
    options.narrow = on_gpu_;
    return options;
  }

  absl::Status SetLimits(int64_t state_bytes) {
    PackOptions trial = plain_;
    trial.most_tokens = options_.step_tokens;
    trial.picks_all = true;
    GRAFT_ASSIGN_OR_RETURN(const PackedGraph packed, PackTokens(step_, trial));
    out_.windows = packed.windows;
    out_.pools = packed.pools;
    BatchLimits& limits = out_.limits;
    limits.guesses = options_.draft_tokens;
    limits.tokens = std::max(
        std::min({options_.step_tokens,
                  MostTokensOfPart(packed.graph, DecoderOptionsFor(options_),
                                   device_),
                  on_gpu_ && options_.batch_invariant ? kProjectedRows
                                                      : kMaxSymbolValue}),
        1 + limits.guesses);
    limits.requests =
        std::min(options_.max_requests, limits.tokens / (1 + limits.guesses));
    if (!recurs()) return absl::OkStatus();
    limits.requests = std::clamp<int64_t>(
        state_bytes / out_.BytesOfEach(std::nullopt), 1, limits.requests);
    limits.pieces_alone = true;
    // The op for many tokens rounds in its own way.
    if (options_.batch_invariant || !PackTokens(step_, ForPieces()).ok())
      limits.piece_tokens = 1;
    return absl::OkStatus();
  }

  // Kernels for few rows are best at a fixed number of them.
  static std::vector<Bucket> BucketsUpTo(int64_t most, int64_t least,
                                         const char* name, int64_t granule) {
    std::vector<Bucket> buckets;
    int64_t before = 0;
    for (int64_t size = least; before < most;
         size = std::max(2 * size, int64_t{4})) {
      const bool fixed = size <= kProjectedRows;
      const int64_t tokens = fixed ? std::min(size, most) : most;
      buckets.push_back(
          {{fmt::format("{}-{}", name, tokens),
            {{kNewSymbol, {fixed ? tokens : before + 1, tokens}}}},
           fixed ? tokens : granule});
      before = tokens;
    }
    return buckets;
  }

  void ListSteps() {
    const BatchLimits& limits = out_.limits;
    const int64_t rows = limits.requests * (1 + limits.guesses);
    PackOptions mixed = plain_;
    mixed.most_tokens = recurs() ? limits.requests : limits.tokens;
    mixed.most_queries = recurs() ? 1 : limits.tokens;
    if (!on_gpu_ || options_.batch_invariant) {
      out_.steps.push_back(
          {.options = mixed,
           .buckets = {{{"step", {{kNewSymbol, {1, mixed.most_tokens}}}},
                        on_gpu_ ? 8 : 1}}});
    } else {
      PackOptions decode = plain_;
      decode.most_tokens = rows;
      decode.most_queries = 1 + limits.guesses;
      decode.picks_all = true;
      out_.steps.push_back({.options = decode,
                            .buckets = BucketsUpTo(rows, 1, kDecodePhase, 32)});
      if (!recurs())
        out_.steps.push_back({.options = mixed,
                              .buckets = BucketsUpTo(
                                  limits.tokens, kProjectedRows, "mixed", 64)});
    }
    if (recurs() && limits.piece_tokens > 1)
      out_.steps.push_back(
          {.options = ForPieces(),
           .buckets = {{{kPromptPhase, {{kNewSymbol, {1, limits.tokens}}}}}}});
    out_.logits.shape[0] = rows;
  }

  void BoundSizes(const PackOptions& options, Bucket& bucket,
                  int64_t padding_tokens) const {
    SymbolRanges& ranges = bucket.phase.ranges;
    const Range tokens = ranges.at(kNewSymbol);
    const int64_t requests =
        out_.limits.requests + CeilDiv(bucket.granule - 1, padding_tokens);
    ranges[kPicksSymbol] = {
        1, std::min(tokens.max, out_.logits.shape[0].offset())};
    ranges[kRequestsSymbol] = options.picks_all || options.tokens_apart
                                  ? tokens
                                  : Range{1, std::min(tokens.max, requests)};
    if (options.recurrent == RecurrentTokens::kOneRequest)
      ranges[kPicksSymbol] = ranges[kRequestsSymbol] = {1, 1};
  }

  absl::Status Build(PackedStep& step) {
    GRAFT_ASSIGN_OR_RETURN(PackedGraph packed, PackTokens(step_, step.options));
    SymbolRanges& symbols = packed.graph.symbols;
    symbols[kWidthSymbol] = {1, CeilDiv(plain_.capacity, plain_.page_tokens)};
    for (size_t group = 0; group < packed.windows.size(); ++group)
      symbols[PagesSymbol(group)] = {1, kMaxSymbolValue / plain_.page_tokens};
    if (options_.observer) options_.observer(kPackTokensPass, "", packed.graph);
    GRAFT_ASSIGN_OR_RETURN(step.placed,
                           Place(packed, out_.logits, model_.may_overflow));
    FuseOptions fuse{.arm = options_.arm, .fusions = options_.fusions};
    // Arm 0 of the packed op copies a request's keys for each of its tokens.
    if (!packed.windows.empty())
      fuse.arm.pins.insert(fuse.arm.pins.begin(), {"*", ArmPolicy::kFused});
    for (Bucket& bucket : step.buckets) {
      BoundSizes(step.options, bucket, step.padding_tokens());
      fuse.phases.push_back(bucket.phase);
    }
    step.pipeline = PipelineFor(device_, std::move(fuse), options_.observer);
    GRAFT_ASSIGN_OR_RETURN(const std::vector<Remark> remarks,
                           step.pipeline.Optimise(step.placed.graph));
    return Note(remarks);
  }

  absl::Status Note(const std::vector<Remark>& remarks) {
    for (const Remark& remark : remarks) {
      for (const PhaseOutcome& outcome : remark.phases) {
        if (outcome.arm == 0 && remark.kind == "softmax" &&
            !remark.description.empty())
          return Unimplemented("%{} runs no kernel for pages: {}", remark.node,
                               outcome.decision.admitted()
                                   ? "it is pinned to arm 0"
                                   : outcome.decision.text);
      }
      const auto known =
          std::ranges::find(out_.remarks, remark.node, &Remark::node);
      if (known == out_.remarks.end()) {
        out_.remarks.push_back(remark);
      } else {
        known->phases.insert(known->phases.end(), remark.phases.begin(),
                             remark.phases.end());
      }
    }
    return absl::OkStatus();
  }

  const DecoderModel& model_;
  const EngineOptions& options_;
  const DeviceInfo& device_;
  const bool on_gpu_;
  const PackOptions plain_;
  Graph step_;
  PackedModel out_;
};

}  // namespace

int64_t PackedStep::padding_tokens() const {
  return std::min(
      {options.most_queries, options.page_tokens, options.capacity});
}

absl::StatusOr<PackedModel> PackedModel::From(const DecoderModel& model,
                                              const EngineOptions& options,
                                              const DeviceInfo& device,
                                              int64_t state_bytes) {
  return ModelPacker(model, options, device).Run(state_bytes);
}

int64_t PackedModel::ScratchPages() const {
  int64_t pages = 0;
  for (const PackedStep& step : steps) {
    for (const Bucket& bucket : step.buckets)
      pages =
          std::max(pages, CeilDiv(bucket.granule - 1, step.padding_tokens()));
  }
  return pages;
}

int64_t PackedModel::BytesOfEach(std::optional<size_t> group) const {
  int64_t bytes = 0;
  for (const Pool& pool : pools) {
    const Shape each(pool.type.shape.begin() + 1, pool.type.shape.end());
    if (pool.group == group)
      bytes += ElementCount(each).offset() * SizeOf(pool.type.dtype);
  }
  return bytes;
}

DecoderOptions DecoderOptionsFor(const EngineOptions& options) {
  DecoderOptions decoder{.arm = options.arm,
                         .capacity = options.capacity,
                         .fusions = options.fusions,
                         .observer = options.observer};
  if (options.step_tokens > 0)
    decoder.prompt_chunk = std::min(decoder.prompt_chunk, options.step_tokens);
  return decoder;
}

EngineOptions Settled(EngineOptions options, const DecoderModel& model,
                      Backend backend) {
  options.capacity =
      std::min({options.capacity, model.capacity(),
                model.invariance.positions.value_or(options.capacity)});
  if (options.page_tokens == 0)
    options.page_tokens = backend == Backend::kCuda ? 64 : 16;
  if (options.step_tokens == 0)
    options.step_tokens = backend == Backend::kCuda ? 8192 : 512;
  options.step_tokens =
      std::min(options.step_tokens, options.max_requests * options.capacity);
  return options;
}

}  // namespace graft::engine

#include "graft/runtime/decode/step_runner.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <bit>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/part_limit.h"

namespace graft {
namespace {

constexpr int64_t kTokenBytes = sizeof(int64_t);

}  // namespace

int64_t Longest(std::span<const Tokens> sequences) {
  return std::ssize(*std::ranges::max_element(sequences, {}, &Tokens::size));
}

absl::StatusOr<std::unique_ptr<StepRunner>> StepRunner::Create(
    const DecoderModel& model, std::shared_ptr<Device> device,
    const DecoderOptions& options) {
  std::unique_ptr<StepRunner> runner(
      new StepRunner(model, std::move(device), options));
  GRAFT_RETURN_IF_ERROR(runner->Prepare());
  return runner;
}

absl::Status StepRunner::Prepare() {
  GRAFT_ASSIGN_OR_RETURN(
      step_,
      MakeStepGraph(model_.bound, model_.StepFor(options_, RowLayout::kEqual)));
  GRAFT_RETURN_IF_ERROR(AllocateBuffers(step_));
  if (model_.encoder) {
    std::map<std::string, Buffer> outputs;
    for (const auto& [name, i] : step_.encoded) outputs[name] = buffers_[i];
    GRAFT_ASSIGN_OR_RETURN(
        encoder_, In("encoder", Encoder::Create(*model_.encoder, outputs,
                                                options_, *device_)));
  }
  GRAFT_RETURN_IF_ERROR(PlanForParts(
      std::min(options_.prompt_chunk,
               MostTokensOfPart(step_.graph, options_, device_->info()))));
  GRAFT_RETURN_IF_ERROR(PlanOpening(RowLayout::kEqual, options_.prompt_chunk));
  if (std::optional<StepGraph> prompt = Unrolled(step_))
    GRAFT_RETURN_IF_ERROR(PlanUnrolled(*std::move(prompt), unpadded_));
  // Both sets of plans are made now, so that no later call compiles.
  if (options_.batch > 1) GRAFT_RETURN_IF_ERROR(PreparePadded());
  GRAFT_ASSIGN_OR_RETURN(keeper_,
                         StateKeeper::Create(step_, buffers_, *device_));
  GRAFT_ASSIGN_OR_RETURN(picker_, Picker::Create(step_, buffers_, *device_));
  for (std::unique_ptr<Marker>& marker : markers_) {
    // The host waits within each such step, so none can run ahead.
    if (unpadded_.decode->in_stages()) break;
    GRAFT_ASSIGN_OR_RETURN(marker, device_->NewMarker());
  }
  options_.observer = nullptr;
  return absl::OkStatus();
}

absl::Status StepRunner::PreparePadded() {
  no_padding_ = model_.keys.divides() ? "the ranks split the keys"
                                      : model_.invariance.padding;
  if (no_padding_) return absl::OkStatus();
  StepOptions options = model_.StepFor(options_, RowLayout::kPadded);
  const int64_t most = step_.graph.symbols.at(kNewSymbol).max;
  std::optional<StepGraph> prompt;
  if (most < unpadded_.chunk) {
    options.padding = PaddingTokens::kMarked;
    if (const auto marked = MakeStepGraph(model_.bound, options); marked.ok())
      prompt = Unrolled(*marked);
    options.padding = prompt ? PaddingTokens::kAbsent : PaddingTokens::kUndone;
  }
  absl::StatusOr<StepGraph> step = MakeStepGraph(model_.bound, options);
  if (!step.ok()) {
    no_padding_ = Message(step.status());
    return absl::OkStatus();
  }
  if (step->windows != step_.windows) {
    no_padding_ = "a window is not proved beside the mask of padding";
    return absl::OkStatus();
  }
  GRAFT_RETURN_IF_ERROR(AllocateBuffers(*step));
  step_.buffers = step->buffers;
  GRAFT_ASSIGN_OR_RETURN(
      padded_, MakeStepPlans(*std::move(step), std::min(most, unpadded_.chunk),
                             options_, buffers_, *device_));
  steps_take_padding_ = !prompt;
  if (prompt) return PlanUnrolled(*std::move(prompt), padded_);
  return PlanOpening(RowLayout::kPadded, options_.prompt_chunk);
}

absl::Status StepRunner::PlanForParts(int64_t chunk) {
  chunk = std::min(chunk, step_.graph.symbols[kNewSymbol].max);
  if (chunk == unpadded_.chunk && unpadded_.decode != nullptr)
    return absl::OkStatus();
  GRAFT_ASSIGN_OR_RETURN(
      unpadded_, MakeStepPlans(step_, chunk, options_, buffers_, *device_));
  return absl::OkStatus();
}

// Arm 0 of the whole model is the step as it was exported.
std::optional<StepGraph> StepRunner::Unrolled(const StepGraph& step) {
  const int64_t most = std::min(options_.prompt_chunk, capacity());
  if (model_.bound.graph.symbols.at(kNewSymbol).max > 1 || most == 1 ||
      model_.first || !model_.bound.Has(StateKind::kRecurrent) ||
      options_.arm.policy == ArmPolicy::kDecomposed)
    return std::nullopt;
  if (!options_.arm.pins.empty() || !options_.arm.kernel.empty()) {
    token_by_token_ = "the request names sites or kernels of the step";
    return std::nullopt;
  }
  absl::StatusOr<StepGraph> unrolled =
      model_.keys.divides() ? UnrolledAndDivided(most)
                            : UnrollStep(step, most, device_->info().backend);
  if (unrolled.ok()) return *std::move(unrolled);
  token_by_token_ =
      (&step == &step_ ? "" : "beside padding, ") + Message(unrolled.status());
  return std::nullopt;
}

absl::StatusOr<StepGraph> StepRunner::UnrolledAndDivided(int64_t tokens) const {
  StepOptions options = model_.StepFor(options_, RowLayout::kEqual);
  options.keys = {};
  GRAFT_ASSIGN_OR_RETURN(StepGraph step, MakeStepGraph(model_.bound, options));
  GRAFT_ASSIGN_OR_RETURN(
      step, UnrollStep(std::move(step), tokens, device_->info().backend));
  GRAFT_RETURN_IF_ERROR(DivideKeys(step, model_.bound, model_.keys));
  if (step.divided == step_.divided) return step;
  return Unimplemented("the keys are split only for one token");
}

absl::Status StepRunner::PlanUnrolled(StepGraph step, StepPlans& plans) {
  const int64_t chunk =
      std::min(step.graph.symbols.at(kNewSymbol).max,
               MostTokensOfPart(step.graph, options_, device_->info()));
  return AddPromptPlan(std::move(step), chunk, options_, buffers_, *device_,
                       plans);
}

absl::Status StepRunner::PlanOpening(RowLayout rows, int64_t columns) {
  if (!model_.first) return absl::OkStatus();
  StepPlans& plans = rows == RowLayout::kPadded ? padded_ : unpadded_;
  columns =
      std::min(columns, model_.first->graph.symbols.at(kPastSymbol).max + 1);
  if (columns <= plans.opening_columns) return absl::OkStatus();
  StepOptions options = model_.StepFor(options_, rows);
  options.later = &step_;
  GRAFT_ASSIGN_OR_RETURN(StepGraph step, MakeStepGraph(*model_.first, options));
  GRAFT_RETURN_IF_ERROR(AllocateBuffers(step));
  GRAFT_ASSIGN_OR_RETURN(
      plans.opening,
      MakeOpeningPlan(std::move(step), columns, options_, buffers_, *device_));
  plans.opening_columns = columns;
  return absl::OkStatus();
}

absl::Status StepRunner::AllocateBuffers(const StepGraph& step) {
  buffers_.resize(step.buffers.size());
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i] != nullptr ||
        (i < StepGraph::kFirstNamed && step.buffers[i].rank() == 0))
      continue;
    GRAFT_ASSIGN_OR_RETURN(buffers_[i],
                           In("KV cache", AllocateFor(*device_, step.buffers[i],
                                                      step.graph.symbols)));
  }
  buffers_[StepGraph::kNextTokens] = buffers_[StepGraph::kTokens];
  return absl::OkStatus();
}

absl::Status StepRunner::Encode(const Request& request) {
  Forget(0);
  for (const auto& [name, size] : request.sizes) sizes_[name] = size;
  return In("encoder", encoder_->Run(request));
}

void* StepRunner::ColumnAt(int64_t column) const {
  return static_cast<int64_t*>(buffers_[StepGraph::kTokens].get()) +
         column * options_.batch;
}

// There is no way back into a prompt that cannot be split.
void StepRunner::Forget(int64_t first_column) {
  if (first_column >= cached_) return;
  const bool splits = model_.invariance.parts && first_column < prompt_;
  cached_ = keeper_->Rewind(splits ? 0 : first_column);
  sound_ = std::min(sound_, cached_);
  has_logits_ = false;
}

void StepRunner::Cut(int64_t row, int64_t length) {
  Forget(padding(row) + length);
}

// Rows cannot move in the cache, so a change of padding starts them over.
absl::Status StepRunner::Align(std::span<const Tokens> sequences) {
  const int64_t width = Longest(sequences);
  const auto shortest = std::ranges::min_element(sequences, {}, &Tokens::size);
  const bool padded = std::ssize(*shortest) < width;
  if (padded && padded_.decode == nullptr)
    return Internal("sequences of different lengths have no plan");
  bool moved = false;
  std::vector<int64_t> paddings;
  for (const Tokens& sequence : sequences) {
    moved |= padding(std::ssize(paddings)) != width - std::ssize(sequence);
    paddings.push_back(width - std::ssize(sequence));
  }
  if (!moved) return absl::OkStatus();
  Forget(0);
  plans_ = padded ? &padded_ : &unpadded_;
  GRAFT_RETURN_IF_ERROR(picker_->SetPaddings(paddings));
  return padded ? WriteMask() : absl::OkStatus();
}

// The cache stays only if the new prompt would fill it with the same.
absl::Status StepRunner::SetPrompt(int64_t prompt) {
  if (prompt != prompt_ &&
      !model_.IsSteady({std::min(prompt, prompt_), std::max(prompt, prompt_)}))
    Forget(0);
  prompt_ = prompt;
  // What an opening leaves of a prompt may have to follow token by token.
  const bool whole =
      model_.invariance.parts ||
      (model_.first &&
       plans_->chunk < std::min(options_.prompt_chunk, capacity()));
  if (!whole || prompt <= std::max(plans_->chunk, plans_->opening_columns))
    return absl::OkStatus();
  // Powers of two, so that a growing conversation is seldom planned again.
  const auto columns =
      static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(prompt)));
  const RowLayout rows =
      plans_ == &padded_ ? RowLayout::kPadded : RowLayout::kEqual;
  return In(fmt::format("a prompt of {} tokens in one part", prompt),
            model_.first ? PlanOpening(rows, columns) : PlanForParts(columns));
}

absl::Status StepRunner::WriteMask() const {
  if (buffers_[StepGraph::kMask] == nullptr) return absl::OkStatus();
  std::vector<uint8_t> mask(options_.batch * capacity(), 1);
  for (int64_t row = 0; row < options_.batch; ++row)
    std::fill_n(mask.begin() + row * capacity(), padding(row), 0);
  return device_->Write(buffers_[StepGraph::kMask].get(), mask.data(),
                        std::ssize(mask));
}

absl::Status StepRunner::WriteColumns(std::span<const Tokens> sequences,
                                      int64_t first, int64_t end) const {
  Tokens columns;
  for (int64_t column = first; column < end; ++column) {
    for (size_t row = 0; row < sequences.size(); ++row) {
      columns.push_back(
          column < padding(row) ? 0 : sequences[row][column - padding(row)]);
    }
  }
  return device_->Write(ColumnAt(first), columns.data(),
                        std::ssize(columns) * kTokenBytes);
}

absl::Status StepRunner::Launch(PlacedPlan& plan, int64_t past, int64_t added,
                                bool last) {
  sizes_[kPastSymbol] = past;
  sizes_[kNewSymbol] = added;
  sizes_[kLastSymbol] = last ? 1 : 0;
  if (model_.keys.divides()) model_.keys.SetSizes(past, sizes_);
  if (!model_.invariance.length_uses.empty()) {
    sizes_[kLaterSymbol] = model_.invariance.parts
                               ? 0
                               : std::max<int64_t>(prompt_ - past - added, 0);
  }
  cached_ = past + added;
  has_logits_ = last;
  const bool opens = &plan == plans_->opening.get();
  positions_ += opens || step_.state.empty() ? cached_ : added;
  int64_t intact = 0;
  absl::Cleanup undo = [&] { Forget(intact); };
  GRAFT_RETURN_IF_ERROR(keeper_->Prepare(opens ? 0 : past, added, sizes_));
  if (!opens) intact = past;
  GRAFT_RETURN_IF_ERROR(plan.Launch(sizes_));
  std::move(undo).Cancel();
  return absl::OkStatus();
}

absl::Status StepRunner::Wait() {
  absl::Status status;
  for (PlacedPlan* plan :
       {plans_->opening.get(), plans_->prompt.get(), plans_->decode.get()}) {
    if (plan != nullptr) status.Update(plan->Wait());
  }
  if (!status.ok()) Forget(sound_);
  sound_ = cached_;
  return status;
}

absl::Status StepRunner::QueuePrompt(std::span<const Tokens> sequences) {
  const int64_t width = Longest(sequences);
  if (step_.state.empty()) {
    GRAFT_RETURN_IF_ERROR(WriteColumns(sequences, cached_, width));
    return Launch(*plans_->decode, width - 1, 1, true);
  }
  if (cached_ == 0 && plans_->opening != nullptr) {
    const int64_t end =
        std::clamp<int64_t>(prompt_, 1, plans_->opening_columns);
    GRAFT_RETURN_IF_ERROR(WriteColumns(sequences, 0, end));
    GRAFT_RETURN_IF_ERROR(Launch(*plans_->opening, end - 1, 1, end == width));
  }
  const int64_t unsplit = model_.invariance.parts ? prompt_ : 0;
  const int64_t mark =
      keeper_->ExpectPrompt(std::max(cached_, unsplit), width).value_or(0);
  int64_t first_step = 0;
  for (int64_t row = 0; !steps_take_padding_ && row < options_.batch; ++row)
    first_step = std::max(first_step, padding(row));
  while (cached_ < width) {
    int64_t end = std::clamp(prompt_, cached_ + 1, cached_ + plans_->chunk);
    if (cached_ < mark) end = std::min(end, mark);
    if (model_.keys.divides())
      end = std::min(end, model_.keys.EndOfBlock(cached_));
    // A decode step writes the column after its own, so none is written early.
    GRAFT_RETURN_IF_ERROR(WriteColumns(sequences, cached_, end));
    // The plan of a step takes its token to be the last so far.
    const bool single =
        end - cached_ == 1 && cached_ >= first_step &&
        (end >= prompt_ || model_.invariance.length_uses.empty());
    GRAFT_RETURN_IF_ERROR(Launch(single ? *plans_->decode : *plans_->prompt,
                                 cached_, end - cached_,
                                 single || end == width));
  }
  return absl::OkStatus();
}

absl::Status StepRunner::CatchUp(std::span<const Tokens> sequences,
                                 int64_t prompt) {
  GRAFT_RETURN_IF_ERROR(Align(sequences));
  GRAFT_RETURN_IF_ERROR(SetPrompt(prompt));
  const int64_t width = Longest(sequences);
  if (cached_ == width && has_logits_) return absl::OkStatus();
  Forget(width - 1);
  absl::Status status = QueuePrompt(sequences);
  status.Update(Wait());
  return status;
}

absl::StatusOr<SymbolValues> StepRunner::PrepareLastStep(
    std::span<const Tokens> sequences) {
  GRAFT_RETURN_IF_ERROR(CatchUp(sequences, Longest(sequences)));
  const int64_t past = cached_ - 1;
  Forget(0);
  SymbolValues sizes = {{kPastSymbol, past}, {kNewSymbol, 1}, {kLastSymbol, 1}};
  for (const auto& [name, held] : step_.windows)
    sizes[held.rows] = std::min(past, held.reach);
  if (model_.keys.divides()) model_.keys.SetSizes(past, sizes);
  return sizes;
}

absl::StatusOr<Tensor> StepRunner::ReadLogits() const {
  Tensor logits(step_.buffers[StepGraph::kLogits].dtype,
                {options_.batch, vocabulary()});
  GRAFT_RETURN_IF_ERROR(device_->Read(logits.mutable_data(),
                                      buffers_[StepGraph::kLogits].get(),
                                      logits.byte_size()));
  return logits.Cast(DType::kF32);
}

absl::Status StepRunner::Begin(std::span<const Tokens> sequences,
                               int64_t prompt, const Sampling& sampling,
                               std::span<const size_t> seeds) {
  GRAFT_RETURN_IF_ERROR(Align(sequences));
  GRAFT_RETURN_IF_ERROR(SetPrompt(prompt));
  GRAFT_RETURN_IF_ERROR(picker_->Begin(sequences, sampling, seeds));
  const int64_t width = Longest(sequences);
  if (!has_logits_) Forget(width - 1);
  const bool steps = cached_ == width - 1 && (cached_ > 0 || !model_.first);
  return steps ? WriteColumns(sequences, cached_, width)
               : CatchUp(sequences, prompt);
}

absl::Status StepRunner::Queue(int64_t column) {
  GRAFT_RETURN_IF_ERROR(cached_ < column
                            ? Launch(*plans_->decode, column - 1, 1, true)
                            : picker_->Pick(column));
  return picker_->Revise(column);
}

int64_t StepRunner::lookahead() const {
  if (!runs_behind()) return 0;
  // The first step ahead reads a wanted token, so it never has to be undone.
  return keeper_->TakesBack(kLookahead) ? kLookahead : 1;
}

absl::Status StepRunner::Mark(int64_t column) {
  return runs_behind() ? markers_[column % kLookahead]->Set() : Wait();
}

absl::Status StepRunner::Await(int64_t column, std::span<int64_t> tokens) {
  return runs_behind()
             ? markers_[column % kLookahead]->Read(
                   tokens.data(), ColumnAt(column), tokens.size_bytes())
             : device_->Read(tokens.data(), ColumnAt(column),
                             tokens.size_bytes());
}

absl::StatusOr<Tokens> StepRunner::ReadAll(int64_t first, int64_t end) const {
  Tokens tokens((end - first) * options_.batch);
  GRAFT_RETURN_IF_ERROR(device_->Read(tokens.data(), ColumnAt(first),
                                      std::ssize(tokens) * kTokenBytes));
  return tokens;
}

absl::Status StepRunner::Fault() {
  absl::Status status = Wait();
  status.Update(Internal("a step's fault was lost"));
  return status;
}

absl::Status StepRunner::End(std::span<const Tokens> sequences) {
  int64_t kept = capacity() + 1;
  for (size_t row = 0; row < sequences.size(); ++row)
    kept = std::min(kept, padding(row) + std::ssize(sequences[row]));
  // The step that picked the last kept column was sound, as were those before.
  // Later ones are dropped, as if they had not been queued, where that is free.
  if (cached_ > sound_) {
    sound_ = std::max(sound_, std::min(kept - 1, cached_));
    if (keeper_->TakesBack(kLookahead)) Forget(sound_);
  }
  Forget(kept);
  absl::Status status = Wait();
  return absl::IsInvalidArgument(status) || absl::IsOutOfRange(status)
             ? absl::OkStatus()
             : status;
}

DecoderStats StepRunner::stats() const {
  const PlacedPlan& decode = *plans_->decode;
  const PlacedPlan* prompt =
      (plans_->opening ? plans_->opening : plans_->prompt).get();
  return {
      .capacity = capacity(),
      .vocabulary = vocabulary(),
      .prompt_fused_sites =
          (prompt != nullptr ? *prompt : decode).fused_sites(),
      .decode_fused_sites = decode.fused_sites(),
      .positions = positions_,
      .recordings = unpadded_.decode->plan().recordings() +
                    (padded_.decode ? padded_.decode->plan().recordings() : 0),
      .encoder_fused_sites = encoder_ ? encoder_->fused_sites() : 0};
}

}  // namespace graft

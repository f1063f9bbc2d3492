#include "graft/runtime/engine/sampler.h"

#include <algorithm>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/engine/sampler_graphs.h"

namespace graft::engine {

PickReader::PickReader(const StepOutputs& outputs, Device& device)
    : outputs_(outputs), courier_(device) {
  parcel_.Add(kPickedBuffer, kChosenRows,
              {DType::kI64, {Dim::Symbol(kChosenRows)}});
}

absl::Status PickReader::Prepare() {
  return courier_.Reserve(
      parcel_, {{kChosenRows, {1, outputs_.type.shape[0].offset()}}});
}

absl::Status PickReader::Queue(const Batch& batch) {
  int64_t rows = 1;
  for (const Piece& piece : batch)
    rows = std::max(rows, piece.row + piece.picks);
  GRAFT_ASSIGN_OR_RETURN(const Parcel::Fields fields,
                         courier_.Open(parcel_, {{kChosenRows, rows}}));
  tokens_ = fields.Find<int64_t>(kChosenRows);
  return courier_.Fetch(outputs_.picked.get());
}

absl::Status Sampler::Stage::Prepare(const absl::StatusOr<PlacedGraph>& placed,
                                     const StepOutputs& outputs,
                                     Device& device) {
  GRAFT_RETURN_IF_ERROR(placed.status());
  parcel = placed->parcel;
  GRAFT_RETURN_IF_ERROR(courier.Reserve(parcel, placed->graph.symbols));
  GRAFT_ASSIGN_OR_RETURN(
      const Specialised planned,
      PipelineFor(device.info()).Specialise(placed->graph, {}));
  std::vector<Buffer> buffers(kPickedBuffer + 1);
  buffers[kLogitsBuffer] = outputs.logits;
  buffers[kPickedBuffer] = outputs.picked;
  GRAFT_ASSIGN_OR_RETURN(
      plan, Plan::Create(planned, placed->layout, std::move(buffers), device));
  return absl::OkStatus();
}

absl::Status Sampler::Stage::Launch(const SymbolValues& sizes) {
  GRAFT_RETURN_IF_ERROR(courier.Send());
  plan->Rebind(kParcelBuffer, courier.on_device());
  return plan->Launch(sizes);
}

Sampler::Sampler(const Runner& runner, const GenerationConfig& config,
                 Device& device)
    : runner_(runner),
      config_(config),
      vocabulary_(runner.outputs().vocabulary()),
      words_(CeilDiv(vocabulary_, 32)),
      reader_(runner.outputs(), device),
      picking_(device),
      scoring_(device),
      scores_courier_(device) {}

absl::StatusOr<std::unique_ptr<Sampler>> Sampler::Create(
    const Runner& runner, const GenerationConfig& config, Device& device) {
  std::unique_ptr<Sampler> sampler(new Sampler(runner, config, device));
  const StepOutputs& outputs = runner.outputs();
  GRAFT_RETURN_IF_ERROR(sampler->picking_.Prepare(
      MakeAdjustedPick(outputs.type), outputs, device));
  GRAFT_RETURN_IF_ERROR(sampler->scoring_.Prepare(
      MakeScoring(outputs.type, sampler->scores_parcel_), outputs, device));
  GRAFT_RETURN_IF_ERROR(sampler->scores_courier_.Reserve(
      sampler->scores_parcel_, sampler->scoring_.plan->program().symbols));
  GRAFT_RETURN_IF_ERROR(sampler->reader_.Prepare());
  return sampler;
}

void Sampler::Adjust(const Piece& piece, int64_t pick) {
  const Sequence& sequence = *piece.sequence;
  const int64_t position = std::ssize(sequence.tokens) + pick;
  Adjusted& all = adjusted_;
  const size_t edits = all.edits.size();
  const std::optional<int64_t> forced = ForcedAt(sequence, position, config_);
  const TokenMask& allowed = sequence.options.allowed;
  const bool masks = forced || !allowed.empty();
  if (!forced)
    ListEdits(sequence, std::span(piece.guesses).first(pick), all.edits);
  if (runner_.picks() && !masks && all.edits.size() == edits) return;
  for (LogitEdit& edit : std::span(all.edits).subspan(edits))
    edit.token += std::ssize(all.rows) * vocabulary_;
  all.rows.push_back(static_cast<int32_t>(piece.row + pick));
  all.settings.push_back(SettingsFor(sequence, position));
  const int64_t first = std::ssize(all.masks);
  all.mask_of.push_back(static_cast<int32_t>(masks ? first / words_ : 0));
  if (!masks) return;
  all.masks.resize(first + words_);
  if (forced) {
    all.masks[first + *forced / 32] = 1U << *forced % 32;
  } else {
    std::copy_n(allowed.begin(), std::min(std::ssize(allowed), words_),
                all.masks.begin() + first);
  }
}

absl::Status Sampler::PickAgain(const Batch& batch) {
  Adjusted& all = adjusted_;
  all.rows.clear();
  all.settings.clear();
  all.edits.clear();
  all.mask_of.clear();
  all.masks.resize(words_, ~0U);
  for (const Piece& piece : batch) {
    for (int64_t pick = 0; pick < piece.picks && !piece.sequence->ended; ++pick)
      Adjust(piece, pick);
  }
  if (all.rows.empty()) return absl::OkStatus();
  if (all.edits.empty()) all.edits.emplace_back();
  const SymbolValues sizes = {{kChosenRows, std::ssize(all.rows)},
                              {kEditsSymbol, std::ssize(all.edits)},
                              {kMasksSymbol, std::ssize(all.masks) / words_}};
  GRAFT_ASSIGN_OR_RETURN(const Parcel::Fields fields,
                         picking_.courier.Open(picking_.parcel, sizes));
  std::ranges::copy(all.rows, fields.Find<int32_t>(kChosenRows));
  std::ranges::copy(all.settings,
                    fields.Find<sampling::Settings>(kSettingsField));
  std::ranges::copy(all.masks, fields.Find<uint32_t>(kMasksField));
  std::ranges::copy(all.mask_of, fields.Find<int32_t>(kMaskOfField));
  std::ranges::transform(all.edits, fields.Find<int64_t>(kPlacesField),
                         &LogitEdit::token);
  std::ranges::transform(all.edits, fields.Find<float>(kPenaltiesField),
                         &LogitEdit::penalty);
  std::ranges::transform(all.edits, fields.Find<float>(kAddendsField),
                         &LogitEdit::addend);
  return picking_.Launch(sizes);
}

absl::Status Sampler::QueueScores(const Batch& batch) {
  scored_rows_.clear();
  top_ = 1;
  for (const Piece& piece : batch) {
    const std::optional<int64_t>& wanted = piece.sequence->options.logprobs;
    for (int64_t pick = 0; wanted && pick < piece.picks; ++pick) {
      scored_rows_.push_back(static_cast<int32_t>(piece.row + pick));
      top_ = std::max(top_, *wanted);
    }
  }
  if (scored_rows_.empty()) return absl::OkStatus();
  const SymbolValues sizes = {{kChosenRows, std::ssize(scored_rows_)},
                              {kTopSymbol, top_}};
  GRAFT_ASSIGN_OR_RETURN(const Parcel::Fields fields,
                         scoring_.courier.Open(scoring_.parcel, sizes));
  std::ranges::copy(scored_rows_, fields.Find<int32_t>(kChosenRows));
  GRAFT_ASSIGN_OR_RETURN(scores_, scores_courier_.Open(scores_parcel_, sizes));
  scoring_.plan->Rebind(kScoresBuffer, scores_courier_.on_device());
  GRAFT_RETURN_IF_ERROR(scoring_.Launch(sizes));
  return scores_courier_.Fetch(scores_courier_.on_device());
}

absl::Status Sampler::Queue(const Batch& batch) {
  GRAFT_RETURN_IF_ERROR(PickAgain(batch));
  GRAFT_RETURN_IF_ERROR(QueueScores(batch));
  return reader_.Queue(batch);
}

// The tokens are the last to be fetched.
absl::Status Sampler::Wait() { return reader_.Wait(); }

void Sampler::Score(int64_t row, int64_t top, Event& event) const {
  const int64_t at =
      std::ranges::lower_bound(scored_rows_, row) - scored_rows_.begin();
  event.logprob = scores_.Find<float>(kLogprobsField)[at];
  const int64_t* tokens = scores_.Find<int64_t>(kTopField) + at * top_;
  const float* logprobs = scores_.Find<float>(kTopLogprobsField) + at * top_;
  for (int64_t i = 0; i < top; ++i)
    event.top.push_back({tokens[i], logprobs[i]});
}

double Sampler::waited_seconds() const {
  return reader_.waited_seconds() + picking_.courier.waited_seconds() +
         scoring_.courier.waited_seconds() + scores_courier_.waited_seconds();
}

}  // namespace graft::engine

#include "graft/runtime/decode/picker.h"

#include <algorithm>
#include <limits>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/pick_graph.h"

namespace graft {
namespace {

float Saturated(double setting) {
  return static_cast<float>(
      std::min<double>(setting, std::numeric_limits<float>::max()));
}

SymbolValues SizesBefore(int64_t column) {
  return {{kPastSymbol, column - 1}, {kNewSymbol, 1}};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Picker>> Picker::Create(
    const StepGraph& step, const std::vector<Buffer>& buffers, Device& device) {
  std::unique_ptr<Picker> picker(new Picker(step, buffers, device));
  picker->settings_.resize(step.batch());
  GRAFT_ASSIGN_OR_RETURN(const StepGraph pick, MakePickGraph(step));
  GRAFT_ASSIGN_OR_RETURN(picker->pick_, MakePickPlan(pick, buffers, device));
  return picker;
}

absl::Status Picker::SetPaddings(std::span<const int64_t> paddings) {
  for (size_t row = 0; row < settings_.size(); ++row)
    settings_[row].draw = -paddings[row];
  return Write(buffers_[StepGraph::kSettings], settings_);
}

absl::Status Picker::Begin(std::span<const Tokens> sequences,
                           const Sampling& sampling,
                           std::span<const size_t> seeds) {
  auto seed = seeds.begin();
  for (sampling::Settings& row : settings_) {
    row = {.temperature = Saturated(sampling.temperature),
           .top_p = static_cast<float>(sampling.top_p),
           .top_k = sampling.top_k,
           .seed = static_cast<int64_t>(sampling.seed + *seed++),
           .draw = row.draw,
           .min_p = static_cast<float>(sampling.min_p.value_or(0))};
  }
  const double penalty = sampling.repetition_penalty.value_or(1);
  penalises_ = penalty != 1;
  if (penalises_) {
    GRAFT_RETURN_IF_ERROR(BeginPenalty(sequences, penalty));
    // The first pick then only tells whether the step was sound.
    for (sampling::Settings& row : settings_) row.temperature = 0;
  }
  return Write(buffers_[StepGraph::kSettings], settings_);
}

absl::Status Picker::PreparePenalty() {
  GRAFT_ASSIGN_OR_RETURN(const StepGraph pick, MakePenalisedPickGraph(step_));
  std::vector<Buffer> buffers = buffers_;
  for (const int own :
       {StepGraph::kSettings, StepGraph::kSeen, StepGraph::kPenalty}) {
    GRAFT_ASSIGN_OR_RETURN(buffers[own],
                           AllocateFor(device_, pick.buffers[own], {}));
  }
  GRAFT_ASSIGN_OR_RETURN(penalised_pick_, MakePickPlan(pick, buffers, device_));
  penalty_buffers_ = std::move(buffers);
  return absl::OkStatus();
}

absl::Status Picker::BeginPenalty(std::span<const Tokens> sequences,
                                  double penalty) {
  if (penalised_pick_ == nullptr)
    GRAFT_RETURN_IF_ERROR(In("repetition penalty", PreparePenalty()));
  std::vector<uint8_t> seen(sequences.size() * step_.vocabulary());
  for (size_t row = 0; row < sequences.size(); ++row) {
    for (const int64_t token : sequences[row]) {
      // A row that nobody hears may hold the mark of a failed pick.
      if (token >= 0) seen[row * step_.vocabulary() + token] = 1;
    }
  }
  GRAFT_RETURN_IF_ERROR(Write(penalty_buffers_[StepGraph::kSeen], seen));
  GRAFT_RETURN_IF_ERROR(
      Write(penalty_buffers_[StepGraph::kPenalty],
            std::vector{std::max(Saturated(penalty),
                                 std::numeric_limits<float>::min())}));
  return Write(penalty_buffers_[StepGraph::kSettings], settings_);
}

absl::Status Picker::SetBars(std::vector<std::vector<Bar>> rows) {
  for (size_t row = 0; row < rows.size(); ++row) {
    for (Bar& bar : rows[row]) bar.until += padding(row);
  }
  if (buffers_[StepGraph::kBars] == nullptr || rows == bars_)
    return absl::OkStatus();
  std::vector<int32_t> columns(rows.size() * step_.vocabulary());
  for (size_t row = 0; row < rows.size(); ++row) {
    for (const Bar& bar : rows[row]) {
      int32_t& first = columns[row * step_.vocabulary() + bar.token];
      first = std::max(first, static_cast<int32_t>(bar.until));
    }
  }
  bars_.clear();
  GRAFT_RETURN_IF_ERROR(Write(buffers_[StepGraph::kBars], columns));
  bars_ = std::move(rows);
  return absl::OkStatus();
}

absl::Status Picker::Pick(int64_t column) {
  return pick_->Launch(SizesBefore(column));
}

absl::Status Picker::Revise(int64_t column) {
  return penalises_ ? penalised_pick_->Launch(SizesBefore(column))
                    : absl::OkStatus();
}

}  // namespace graft

#include "graft/runtime/decode/scheduler.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

void CutRow(Table& table, size_t row, int64_t length) {
  if (length >= std::ssize(table.rows[row])) return;
  table.rows[row].resize(length);
  table.runner->Cut(static_cast<int64_t>(row), length);
}

// The runner keeps what it has of the tokens that stay.
void Fill(Table& table, size_t row, const History& history, size_t source) {
  const Tokens& wanted = history.sequences[source];
  Tokens& held = table.rows[row];
  CutRow(table, row, std::ranges::mismatch(held, wanted).in1 - held.begin());
  held.insert(held.end(), wanted.begin() + std::ssize(held), wanted.end());
  table.sources[row] = source;
}

}  // namespace

Scheduler::Scheduler(DecoderModel model, std::shared_ptr<Device> device,
                     DecoderOptions options)
    : model_(std::move(model)),
      device_(std::move(device)),
      options_(std::move(options)) {}

absl::StatusOr<std::unique_ptr<Scheduler>> Scheduler::Create(
    DecoderModel model, std::shared_ptr<Device> device,
    const DecoderOptions& options) {
  std::unique_ptr<Scheduler> scheduler(
      new Scheduler(std::move(model), std::move(device), options));
  Doubt& rows = scheduler->model_.invariance.rows;
  if (scheduler->model_.bound.rows() == 1) rows = "input_ids has one row";
  if (options.batch > 1 && rows) {
    GRAFT_RETURN_IF_ERROR(scheduler->MakeOwnTables());
  } else {
    GRAFT_ASSIGN_OR_RETURN(scheduler->shared_,
                           scheduler->NewTable(options.batch));
  }
  // What it refers to need not outlive this call.
  scheduler->options_.observer = nullptr;
  KeepVocabulary(scheduler->model_.config, scheduler->vocabulary());
  scheduler->ListPrecautions();
  return scheduler;
}

absl::StatusOr<Table> Scheduler::NewTable(int64_t rows) const {
  DecoderOptions options = options_;
  options.batch = rows;
  Table table{.rows = std::vector<Tokens>(rows),
              .sources = std::vector<size_t>(rows),
              .repeats = std::vector<bool>(rows)};
  GRAFT_ASSIGN_OR_RETURN(table.runner,
                         StepRunner::Create(model_, device_, options));
  return table;
}

// A model that takes no batch of 1 gets the sequence in every row.
absl::Status Scheduler::MakeOwnTables() {
  const int64_t rows = std::max<int64_t>(
      model_.bound.rows().Bounds(model_.bound.graph.symbols).min, 1);
  while (std::ssize(own_) < options_.batch) {
    GRAFT_ASSIGN_OR_RETURN(Table table, NewTable(rows));
    std::fill(table.repeats.begin() + 1, table.repeats.end(), true);
    own_.push_back(std::move(table));
  }
  return absl::OkStatus();
}

absl::Status Scheduler::EncodeAt(Table& table, const History& history) const {
  if (table.request == history.request) return absl::OkStatus();
  table.request = nullptr;
  for (Tokens& row : table.rows) row.clear();
  const Request& all = *history.request;
  GRAFT_RETURN_IF_ERROR(
      table.runner->Encode(shared_ && &table == &*shared_
                               ? all
                               : all.Row(*model_.encoder, &table - own_.data(),
                                         std::ssize(table.rows))));
  table.request = history.request;
  return absl::OkStatus();
}

absl::Status Scheduler::Encode(const History& history) {
  if (shared_) return EncodeAt(*shared_, history);
  for (Table& table : own_) GRAFT_RETURN_IF_ERROR(EncodeAt(table, history));
  return absl::OkStatus();
}

void Scheduler::ListPrecautions() {
  using enum Precaution::Kind;
  const auto note = [&](Precaution::Kind kind, std::string_view way,
                        const Doubt& doubt) {
    if (doubt)
      precautions_.push_back({kind, fmt::format("{}: {}", way, *doubt)});
  };
  const Invariance& proved = model_.invariance;
  note(kStages, "each step waits for the host, and copies the cache",
       proved.straight);
  note(kWholePrompt,
       model_.FeedsBySteps()
           ? "the first prompt runs in one part, and later ones token by token"
           : "a prompt runs from its start, in one part",
       proved.parts);
  note(kTokenByToken, "a prompt runs token by token",
       first().runner->token_by_token());
  if (!shared_) {
    note(kRowsApart, "each sequence runs on its own", proved.rows);
  } else {
    note(kNoPadding, "sequences of different lengths run on their own",
         shared_->runner->no_padding());
  }
  // Each layer may read the length in the same way.
  for (const bool switches : {true, false}) {
    const auto use =
        std::ranges::find_if(proved.length_uses, [&](const LengthUse& each) {
          return each.IsSwitch() == switches &&
                 !each.IsSteady({1, model_.capacity()});
        });
    if (use == proved.length_uses.end() || (!switches && proved.parts))
      continue;
    note(kRecompute,
         switches ? "the cache is computed again when a sequence passes a limit"
                  : "feeding a long sequence computes its cache again",
         use->node() + " reads the length");
  }
}

// What was fed, or all up to the last length at which the model switched. If it
// changes nothing, the whole sequence counts as a prompt.
int64_t Scheduler::PromptOf(const History& history, size_t sequence) const {
  const int64_t length = std::ssize(history.sequences[sequence]);
  const int64_t fed =
      (model_.FeedsBySteps() ? history.opened : history.fed)[sequence];
  const auto starts =
      std::views::iota(static_cast<int>(fed), static_cast<int>(length + 1));
  const int64_t prompt = *std::ranges::partition_point(
      starts, [&](int64_t start) { return model_.Switches({start, length}); });
  return model_.IsSteady({prompt, length}) ? length : prompt;
}

absl::StatusOr<std::vector<Table*>> Scheduler::Seat(
    const History& history, std::span<const size_t> wanted) {
  Range all;
  bool alike = true;
  for (const size_t i : wanted) {
    const int64_t length = std::ssize(history.sequences[i]);
    GRAFT_RETURN_IF_ERROR(model_.CheckPositions(length));
    const Range own{PromptOf(history, i), length};
    if (i == wanted[0]) all = own;
    alike &= own == all;
    all = {std::min(all.min, own.min), std::max(all.max, own.max)};
  }
  apart_ = !shared_ ||
           (!alike && (shared_->runner->no_padding() || !model_.IsSteady(all)));
  if (!apart_) {
    Table& table = *shared_;
    GRAFT_RETURN_IF_ERROR(EncodeAt(table, history));
    for (size_t row = 0; row < table.rows.size(); ++row) {
      table.repeats[row] = !std::ranges::binary_search(wanted, row);
      Fill(table, row, history, table.repeats[row] ? wanted[0] : row);
    }
    table.prompt = alike ? all.min : all.max;
    table.ragged_from = alike ? std::nullopt : std::optional(all.min);
    return std::vector{&table};
  }
  GRAFT_RETURN_IF_ERROR(In("to run each sequence on its own", MakeOwnTables()));
  std::vector<Table*> tables;
  for (const size_t i : wanted) {
    Table& table = *tables.emplace_back(&own_[i]);
    GRAFT_RETURN_IF_ERROR(EncodeAt(table, history));
    for (size_t row = 0; row < table.rows.size(); ++row)
      Fill(table, row, history, i);
    table.prompt = PromptOf(history, i);
  }
  return tables;
}

int64_t Scheduler::Reach(const Table& table, int64_t count) const {
  const int64_t width = Longest(table.rows);
  const auto holds = [&](int64_t steps) {
    const int64_t length = width + steps;
    return model_.CheckPositions(length).ok() &&
           (table.ragged_from ? model_.IsSteady({*table.ragged_from, length})
                              : !model_.Switches({table.prompt, length}));
  };
  const auto steps = std::views::iota(1, static_cast<int>(count));
  return 1 + (std::ranges::partition_point(steps, holds) - steps.begin());
}

absl::Status Scheduler::CatchUp(const History& history) {
  std::vector<size_t> all(history.sequences.size());
  std::iota(all.begin(), all.end(), 0);
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Table*> tables, Seat(history, all));
  for (Table* table : tables)
    GRAFT_RETURN_IF_ERROR(table->runner->CatchUp(table->rows, table->prompt));
  return absl::OkStatus();
}

absl::StatusOr<Tensor> Scheduler::ReadLogits() const {
  const int64_t width = vocabulary();
  Tensor all(DType::kF32, {options_.batch, width});
  for (const Table& table :
       apart_ ? std::span(own_) : std::span(&*shared_, 1)) {
    GRAFT_ASSIGN_OR_RETURN(const Tensor logits, table.runner->ReadLogits());
    for (size_t row = 0; row < table.rows.size(); ++row) {
      if (table.repeats[row]) continue;
      const std::span own(
          static_cast<const float*>(logits.data()) + row * width, width);
      const size_t source = table.sources[row];
      std::ranges::copy(
          own, static_cast<float*>(all.mutable_data()) + source * width);
    }
  }
  return all;
}

void Scheduler::Cut(size_t sequence, int64_t length) {
  if (shared_) CutRow(*shared_, sequence, length);
  if (sequence >= own_.size()) return;
  for (size_t row = 0; row < own_[sequence].rows.size(); ++row)
    CutRow(own_[sequence], row, length);
}

absl::StatusOr<LastStep> Scheduler::PrepareLastStep(const History& history) {
  if (!shared_) return Unimplemented("each sequence runs on its own");
  GRAFT_ASSIGN_OR_RETURN(SymbolValues sizes,
                         shared_->runner->PrepareLastStep(history.sequences));
  return LastStep{&shared_->runner->decode_plan(), std::move(sizes),
                  StepGraph::kFirstNamed};
}

DecoderStats Scheduler::stats() const {
  DecoderStats stats = first().runner->stats();
  for (const Table& table : own_ | std::views::drop(shared_ ? 0 : 1)) {
    const DecoderStats own = table.runner->stats();
    stats.positions += own.positions;
    stats.recordings += own.recordings;
  }
  stats.ran_apart = apart_;
  return stats;
}

}  // namespace graft

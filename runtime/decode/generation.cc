// The loop that picks the tokens of rows in dense tables.
#include <absl/cleanup/cleanup.h>

#include <algorithm>
#include <numeric>

#include "graft/ir/support/status.h"
#include "graft/runtime/decode/scheduler.h"

namespace graft {
namespace {

bool MayEndEarly(const GenerateOptions& options) {
  return options.on_token || !options.stop.empty();
}

// What the tables of one call share.
struct Call {
  const DecoderModel& model;
  const GenerateOptions& options;
  const std::vector<int64_t>& fed;
  std::vector<Tokens>& sequences;
  std::vector<bool> ended;

  bool Stops(int64_t token) const {
    return std::ranges::count(options.stop, token) > 0;
  }

  void Deliver(size_t sequence, int64_t token) {
    sequences[sequence].push_back(token);
    const bool wanted = !options.on_token ||
                        options.on_token(static_cast<int64_t>(sequence), token);
    ended[sequence] = !wanted || Stops(token);
  }
};

// Steps of one table, which the device runs one after another. A row that has
// ended runs on with the others, unheard, until they are seated again.
class Stretch {
 public:
  Stretch(Call& call, Table& table, int64_t count)
      : call_(call),
        table_(table),
        runner_(*table.runner),
        first_(Longest(table.rows)),
        end_(first_ + count) {}

  absl::Status Run() {
    absl::Cleanup settle = [&] { runner_.End(table_.rows).IgnoreError(); };
    GRAFT_RETURN_IF_ERROR(runner_.Begin(
        table_.rows, table_.prompt, call_.options.sampling, table_.sources));
    std::vector<std::vector<Bar>> bars;
    bars.reserve(table_.sources.size());
    for (const size_t source : table_.sources)
      bars.push_back(BarsAfter(call_.model.config, call_.fed[source]));
    GRAFT_RETURN_IF_ERROR(runner_.SetBars(std::move(bars)));
    GRAFT_RETURN_IF_ERROR(MayEndEarly(call_.options) || !runner_.runs_behind()
                              ? Stream()
                              : RunThrough());
    std::move(settle).Cancel();
    return runner_.End(table_.rows);
  }

 private:
  // The host hears nothing until the last step is done.
  absl::Status RunThrough() {
    while (queued_ < end_) GRAFT_RETURN_IF_ERROR(runner_.Queue(queued_++));
    GRAFT_ASSIGN_OR_RETURN(const Tokens tokens, runner_.ReadAll(first_, end_));
    const size_t rows = table_.rows.size();
    for (size_t at = 0; at < tokens.size(); at += rows) {
      const auto column = std::span(tokens).subspan(at, rows);
      GRAFT_RETURN_IF_ERROR(Take(column));
      Deliver(column);
    }
    return absl::OkStatus();
  }

  absl::Status Stream() {
    Tokens tokens(table_.rows.size());
    bool more = true;
    for (int64_t column = first_; column < end_ && more; ++column) {
      GRAFT_RETURN_IF_ERROR(QueueThrough(column));
      GRAFT_RETURN_IF_ERROR(runner_.Await(column, tokens));
      GRAFT_RETURN_IF_ERROR(Take(tokens));
      if (AnyHeard([&](size_t row) { return !call_.Stops(tokens[row]); }))
        GRAFT_RETURN_IF_ERROR(QueueThrough(column + runner_.lookahead()));
      Deliver(tokens);
      more = AnyHeard([](size_t) { return true; });
    }
    return absl::OkStatus();
  }

  absl::Status QueueThrough(int64_t column) {
    for (; queued_ <= column && queued_ < end_; ++queued_) {
      GRAFT_RETURN_IF_ERROR(runner_.Queue(queued_));
      GRAFT_RETURN_IF_ERROR(runner_.Mark(queued_));
    }
    return absl::OkStatus();
  }

  // Adds a column to the table, whole or not at all.
  absl::Status Take(std::span<const int64_t> column) {
    for (size_t row = 0; row < column.size(); ++row) {
      if (!IsHeard(row)) continue;
      if (column[row] == sampling::kAfterFault) return runner_.Fault();
      if (column[row] == sampling::kNoToken)
        return BadLogits(static_cast<int64_t>(table_.sources[row]),
                         table_.rows[row].size(), call_.model.may_overflow);
    }
    for (size_t row = 0; row < column.size(); ++row) {
      if (!call_.ended[table_.sources[row]])
        table_.rows[row].push_back(column[row]);
    }
    return absl::OkStatus();
  }

  void Deliver(std::span<const int64_t> column) {
    for (size_t row = 0; row < column.size(); ++row) {
      if (IsHeard(row)) call_.Deliver(table_.sources[row], column[row]);
    }
  }

  bool IsHeard(size_t row) const {
    return !table_.repeats[row] && !call_.ended[table_.sources[row]];
  }

  template <class Test>
  bool AnyHeard(Test test) const {
    for (size_t row = 0; row < table_.rows.size(); ++row) {
      if (IsHeard(row) && test(row)) return true;
    }
    return false;
  }

  Call& call_;
  Table& table_;
  StepRunner& runner_;
  const int64_t first_;
  const int64_t end_;
  int64_t queued_ = first_;
};

// Picks tokens until each sequence has ended, or has the length in `ends`.
absl::Status PickTokens(Scheduler& scheduler, History& history, Call& call,
                        const std::vector<int64_t>& ends) {
  const auto left = [&](size_t i) {
    return call.ended[i] ? 0 : ends[i] - std::ssize(history.sequences[i]);
  };
  const auto is_done = [&](size_t i) { return left(i) == 0; };
  std::vector<size_t> live(ends.size());
  std::iota(live.begin(), live.end(), 0);
  std::erase_if(live, is_done);
  while (!live.empty()) {
    int64_t steps = left(std::ranges::min(live, {}, left));
    GRAFT_ASSIGN_OR_RETURN(const std::vector<Table*> tables,
                           scheduler.Seat(history, live));
    // The callback hears the sequences in turn, however they are seated.
    if (tables.size() > 1 && call.options.on_token) steps = 1;
    for (const Table* table : tables) steps = scheduler.Reach(*table, steps);
    absl::Status status;
    for (size_t i = 0; i < tables.size() && status.ok(); ++i)
      status = Stretch(call, *tables[i], steps).Run();
    const bool fewer =
        std::ranges::any_of(live, [&](size_t i) { return call.ended[i]; });
    std::erase_if(live, is_done);
    // A bad index may be that of a row that has ended. If not, it comes again.
    const bool retry =
        fewer && tables.size() == 1 &&
        (absl::IsInvalidArgument(status) || absl::IsOutOfRange(status));
    if (!retry) GRAFT_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

}  // namespace

GenerateOptions GenerateOptions::Under(const GenerationConfig& config) const {
  GenerateOptions all = *this;
  all.stop.insert(all.stop.end(), config.stop.begin(), config.stop.end());
  all.sampling.min_p = sampling.min_p.value_or(config.min_p);
  all.sampling.repetition_penalty =
      sampling.repetition_penalty.value_or(config.repetition_penalty);
  return all;
}

absl::Status Scheduler::Generate(History& history, int64_t count,
                                 const GenerateOptions& options) {
  const GenerationConfig& config = model_.config;
  std::vector<Tokens>& sequences = history.sequences;
  const int64_t picked = config.forced_last ? count - 1 : count;
  Call call{model_, options, history.fed, sequences,
            std::vector<bool>(sequences.size())};
  std::vector<int64_t> ends;
  for (size_t i = 0; i < sequences.size(); ++i) {
    ends.push_back(std::ssize(sequences[i]) + picked);
    if (config.forced_first && sequences[i].size() == 1 && picked > 0)
      call.Deliver(i, *config.forced_first);
  }
  GRAFT_RETURN_IF_ERROR(PickTokens(*this, history, call, ends));
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (config.forced_last && !call.ended[i])
      call.Deliver(i, *config.forced_last);
  }
  return absl::OkStatus();
}

}  // namespace graft

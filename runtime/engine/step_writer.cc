#include "graft/runtime/engine/step_writer.h"

#include <algorithm>

#include "graft/ir/support/arithmetic.h"
#include "graft/runtime/engine/adjustments.h"

namespace graft::engine {
namespace {

// Writes a field from its start on, or nothing if the graph lacks it.
template <class T>
class Column {
 public:
  Column(const Parcel::Fields& fields, const std::string& name)
      : next_(fields.Find<T>(name)) {}

  template <class From>
  void Add(const From& value) {
    if (next_ != nullptr) *next_++ = static_cast<T>(value);
  }
  void AddRow(std::span<const T> values, int64_t width, T filler) {
    next_ = std::ranges::copy(values, next_).out;
    next_ = std::fill_n(next_, width - std::ssize(values), filler);
  }

 private:
  T* next_;
};

class StepWriter {
 public:
  explicit StepWriter(const StepInputs& inputs)
      : in_(inputs), options_(inputs.step.options) {
    query_starts_.Add(0);
    for (size_t group = 0; group < in_.windows.size(); ++group) {
      groups_.push_back({{in_.fields, OfGroup(kKeyStarts, group)},
                         {in_.fields, OfGroup(kPageTable, group)},
                         {in_.fields, OfGroup(kCacheRows, group)}});
      groups_.back().key_starts.Add(0);
    }
  }

  void Add(Piece& piece) {
    const Sequence& sequence = *piece.sequence;
    for (int64_t at = piece.first; at < piece.end(); ++at) {
      tokens_.Add(std::min(piece.TokenAt(at), in_.vocabulary - 1));
      const bool picked = at >= piece.end() - piece.picks;
      if (at == piece.end() - piece.picks) piece.row = rows_;
      if (picked || options_.picks_all)
        AddRow(written_ + at - piece.first,
               picked ? SettingsFor(sequence, at + 1) : sampling::Settings{});
    }
    state_from_.Add(piece.state_from);
    state_to_.Add(piece.state_to);
    AddTokens(piece.first, piece.count, [&](size_t group) -> const auto& {
      return sequence.holdings.tables[in_.first_group + group];
    });
  }

  void Pad() {
    const int64_t tokens = in_.sizes.at(kNewSymbol);
    Holdings::Table scratch{.pages = {0}};
    const auto table = [&](size_t) -> const auto& { return scratch; };
    for (; written_ < tokens; ++scratch.pages[0]) {
      const int64_t count =
          std::min(tokens - written_, in_.step.padding_tokens());
      for (int64_t i = 0; i < count; ++i) tokens_.Add(0);
      state_from_.Add(kZeroSlot);
      state_to_.Add(kScratchSlot);
      AddTokens(0, count, table);
    }
    while (requests_ < in_.sizes.at(kRequestsSymbol)) AddRequest(0, 0, table);
    while (rows_ < (options_.picks_all ? tokens : in_.sizes.at(kPicksSymbol)))
      AddRow(0, {});
  }

 private:
  struct Group {
    Column<int32_t> key_starts;
    Column<Page> table;
    Column<int32_t> cache_rows;
    int64_t keys = 0;
  };

  void AddRow(int64_t token, const sampling::Settings& settings) {
    picks_.Add(token);
    settings_.Add(settings);
    ++rows_;
  }

  template <class TableOf>
  void AddTokens(int64_t first, int64_t count, const TableOf& table_of) {
    for (int64_t at = first; at < first + count; ++at) {
      positions_.Add(at);
      if (!options_.tokens_apart) continue;
      const int64_t size = options_.page_tokens;
      for (size_t group = 0; group < groups_.size(); ++group) {
        const Holdings::Table& table = table_of(group);
        groups_[group].cache_rows.Add(
            table.pages[at / size - table.dropped] * size + at % size);
      }
      AddRequest(1, at + 1, table_of);
    }
    if (!options_.tokens_apart) AddRequest(count, first + count, table_of);
  }

  template <class TableOf>
  void AddRequest(int64_t queries, int64_t length, const TableOf& table_of) {
    const int64_t size = options_.page_tokens;
    query_starts_.Add(written_ += queries);
    for (size_t i = 0; i < groups_.size(); ++i) {
      const Holdings::Table& table = table_of(i);
      // The bits of a token's attention depend on where its keys start.
      const int64_t first = options_.tokens_apart
                                ? FirstPageFor(in_.windows[i], length - 1, size)
                                : table.dropped;
      const int64_t keys = std::max<int64_t>(length - first * size, 0);
      Group& group = groups_[i];
      group.key_starts.Add(group.keys += keys);
      group.table.AddRow(
          std::span(table.pages)
              .subspan(first - table.dropped, CeilDiv(keys, size)),
          width_, kNoPage);
    }
    ++requests_;
  }

  const StepInputs& in_;
  const PackOptions& options_;
  const int64_t width_ = in_.sizes.at(kWidthSymbol);
  Column<int64_t> tokens_{in_.fields, kPackedTokens};
  Column<int32_t> positions_{in_.fields, kPackedPositions};
  Column<int32_t> picks_{in_.fields, kPackedPicks};
  Column<int32_t> query_starts_{in_.fields, kQueryStarts};
  Column<Page> state_from_{in_.fields, kStateFrom};
  Column<Page> state_to_{in_.fields, kStateTo};
  Column<sampling::Settings> settings_{in_.fields, kSettingsField};
  std::vector<Group> groups_;
  int64_t written_ = 0;  // Tokens.
  int64_t requests_ = 0;
  int64_t rows_ = 0;
};

}  // namespace

void WriteStep(const StepInputs& inputs, Batch& batch) {
  StepWriter writer(inputs);
  for (Piece& piece : batch) writer.Add(piece);
  writer.Pad();
}

}  // namespace graft::engine

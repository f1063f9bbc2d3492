#include "graft/passes/decoder/binding.h"

#include <algorithm>

#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/verifier.h"
#include "graft/passes/decoder/cache_writes.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/offsets.h"

namespace graft {
namespace {

bool ScattersOrCutsATable(const Region& region) {
  return std::ranges::any_of(region.nodes, [&](const Node& node) {
    return node.Is<Scatter>() ||
           (node.Is<Gather>() && region.node(node.operands[0]).Is<Slice>());
  });
}

// The sizes of inputs come first. What the graph does with them then tells how
// a cache that does not grow is written, and so how many tokens it holds.
class Binder {
 public:
  Binder(const Graph& model, StateForms forms, int64_t capacity,
         std::set<std::string> encoded)
      : forms_(std::move(forms)),
        model_(model),
        caches_(FindCachePairs(model_)),
        capacity_(capacity),
        encoded_(std::move(encoded)) {}

  absl::StatusOr<BoundDecoder> Run() {
    GRAFT_RETURN_IF_ERROR(BindInputs());
    GRAFT_RETURN_IF_ERROR(Substitute(model_));
    GRAFT_RETURN_IF_ERROR(SettleOffsets());
    if (!fixed_.empty()) {
      GRAFT_RETURN_IF_ERROR(SettleFixedCaches());
      bindings_ = {{kNewSymbol, new_}};
      BindRows(graph_, kAttentionMask, AnyGrows() ? past_ + new_ : capacity_);
      GRAFT_RETURN_IF_ERROR(Substitute(Graph(graph_)));
    } else if (!encoded_.empty() || ScattersOrCutsATable(graph_.body)) {
      GRAFT_ASSIGN_OR_RETURN(graph_, SimplifyWrites(graph_, added()));
    }
    Limit(graph_.symbols, capacity_);
    return BoundDecoder{std::move(graph_), forms_, capacity_, encoded_};
  }

 private:
  static void Limit(SymbolRanges& ranges, int64_t room) {
    ranges[kPastSymbol].max = std::min(ranges[kPastSymbol].max, room - 1);
    ranges[kNewSymbol].max = std::min(ranges[kNewSymbol].max, room);
  }

  bool AnyGrows() const {
    return std::ranges::any_of(forms_, [](const auto& entry) {
      return entry.second.kind == StateKind::kGrowing ||
             entry.second.kind == StateKind::kWindowed;
    });
  }

  Dim added() const { return ranges_.at(kNewSymbol).max == 1 ? 1 : new_; }

  absl::Status Substitute(const Graph& graph) {
    GRAFT_ASSIGN_OR_RETURN(graph_, SubstituteSymbols(graph, bindings_));
    graph_.symbols = ranges_;
    for (const auto& [name, range] : graph.symbols) {
      if (!bindings_.contains(name)) graph_.symbols.try_emplace(name, range);
    }
    return absl::OkStatus();
  }

  void Bind(const Dim& dim, const Dim& value) {
    const std::string* name = dim.AsSymbol();
    if (name == nullptr || !bindings_.try_emplace(*name, value).second) return;
    // What the model allows of its size limits ours.
    const Range allowed = dim.Bounds(model_.symbols);
    if (const std::string* ours = value.AsSymbol()) {
      Range& range = ranges_[*ours];
      range = {std::max(range.min, allowed.min),
               std::min(range.max, allowed.max)};
    } else if (!value.is_constant()) {
      capacity_ = std::min(capacity_, allowed.max);
    }
  }

  void BindRows(const Graph& graph, std::string_view input,
                const Dim& columns) {
    const Value value = graph.FindParameter(input);
    if (!value.valid() || graph.body.type(value).rank() != 2) return;
    const Shape& shape = graph.body.type(value).shape;
    Bind(shape[0], batch_);
    Bind(shape[1], columns);
  }

  absl::Status BindInputs() {
    const Value ids = model_.FindParameter(kInputIds);
    if (!ids.valid() || model_.body.type(ids).rank() != 2 ||
        !model_.FindResult(kLogits).valid()) {
      return InvalidArgument(
          "not a decoder: it needs an input {} of rank 2 and an output {}",
          kInputIds, kLogits);
    }
    const Shape& shape = model_.body.type(ids).shape;
    if (shape[0].is_constant()) batch_ = shape[0];
    ranges_[kBatchSymbol].min = 1;
    ranges_[kNewSymbol].min = 1;
    ranges_.try_emplace(kPastSymbol);
    if (shape[1] == 1 || caches_.empty()) ranges_[kNewSymbol].max = 1;
    if (shape[1] == 1 && !caches_.empty()) new_ = 1;
    const Dim tokens = caches_.empty() ? past_ + new_ : new_;
    BindRows(model_, kInputIds, tokens);
    for (const CachePair& cache : caches_) BindCache(cache);
    if (fixed_.empty()) BindRows(model_, kAttentionMask, past_ + new_);
    BindRows(model_, kPositionIds, tokens);
    offset_ = FindOffset();
    for (const std::string_view name : {kCachePosition, {offset_}}) {
      const Value input = model_.FindParameter(name);
      if (!input.valid() || model_.body.type(input).rank() == 0) continue;
      const Dim& count = model_.body.type(input).shape.back();
      Bind(count, tokens);
      if (count == 1 && name != offset_ && !caches_.empty())
        ranges_[kNewSymbol].max = 1;
    }
    return absl::OkStatus();
  }

  void BindCache(const CachePair& cache) {
    const Type& past = model_.body.type(cache.past);
    const StateForm& form = forms_.at(cache.past_name);
    if (form.kind == StateKind::kRecurrent) {
      for (const Dim& extent : past.shape) Bind(extent, batch_);
      return;
    }
    if (form.kind != StateKind::kFixed) Bind(past.shape[form.axis], past_);
    if (past.rank() >= 3 || form.axis > 0) Bind(past.shape[0], batch_);
    if (form.kind != StateKind::kFixed) return;
    fixed_.push_back(cache);
    for (const Dim& extent : past.shape) {
      const bool sole = ElementCount({past.shape.begin() + 1, past.shape.end()})
                            .Symbols()
                            .size() == 1;
      if (past.rank() > 1 && (sole || &extent == &past.shape.end()[-2]))
        Bind(extent, capacity_);
    }
  }

  // Beside a cache of fixed size, integers that have no other meaning may be an
  // offset of any name.
  std::string FindOffset() const {
    std::vector<std::string> others;
    for (const Value input : model_.body.parameters()) {
      const std::string& name = model_.body.node(input).name;
      const Type& type = model_.body.type(input);
      const bool supplied = name == kInputIds || name == kAttentionMask ||
                            name == kPositionIds || encoded_.contains(name) ||
                            name.starts_with(kPastPrefix) ||
                            (name == kCachePosition && type.rank() > 0);
      if (supplied || !IsInteger(type.dtype) || caches_.empty()) continue;
      if (IsPositionInput(name)) return name;
      others.push_back(name);
    }
    return others.size() == 1 && !fixed_.empty() && !HasPositions() ? others[0]
                                                                    : "";
  }

  bool HasPositions() const {
    return std::ranges::any_of(model_.body.parameters(), [&](Value input) {
      return IsPositionInput(model_.body.node(input).name);
    });
  }

  absl::Status SettleOffsets() {
    if (!offset_.empty()) {
      GRAFT_ASSIGN_OR_RETURN(graph_, WithColumnsFor(graph_, offset_, new_));
    }
    if (IsStraight(graph_.body)) return absl::OkStatus();
    std::set<std::string> kept = SymbolsOfInputs(
        graph_, [](const std::string& name) { return name != kAttentionMask; });
    kept.insert({kBatchSymbol, kPastSymbol, kNewSymbol});
    GRAFT_ASSIGN_OR_RETURN(graph_, SettleMeasures(graph_, kept));
    return absl::OkStatus();
  }

  std::vector<CachePair> FixedOf(const Graph& graph) const {
    std::vector<CachePair> caches = FindCachePairs(graph);
    std::erase_if(caches, [&](const CachePair& cache) {
      return forms_.at(cache.past_name).kind != StateKind::kFixed;
    });
    return caches;
  }

  // The graph for caches of `room` tokens, if each is written as one.
  std::optional<Graph> WrittenWithin(Graph graph, int64_t room) const {
    Limit(graph.symbols, room);
    absl::StatusOr<Graph> simpler = WithoutClamps(graph, room);
    if (simpler.ok()) simpler = SimplifyWrites(*simpler, added());
    if (!simpler.ok()) return std::nullopt;
    for (const CachePair& cache : FixedOf(*simpler)) {
      const std::optional<int64_t> axis = WrittenAxis(*simpler, cache, added());
      if (!axis || simpler->body.type(cache.past).shape[*axis] != room)
        return std::nullopt;
    }
    return *std::move(simpler);
  }

  absl::Status SettleFixedCaches() {
    const bool plain =
        offset_.empty() && IsStraight(model_.body) &&
        std::ranges::all_of(fixed_, [&](const CachePair& cache) {
          const Node& present = model_.body.node(cache.present);
          return present.Is<Scatter>() && present.operands[0] == cache.past;
        });
    const Shape rooms =
        graph_.body.type(graph_.FindParameter(fixed_[0].past_name)).shape;
    GRAFT_ASSIGN_OR_RETURN(const Graph original, WithoutArms(graph_));
    for (const Dim& room : rooms) {
      if (plain || !room.is_constant() || room == 0) continue;
      if (std::optional<Graph> written =
              WrittenWithin(original, room.offset())) {
        graph_ = *std::move(written);
        return GrowIfReadLive(room.offset());
      }
    }
    std::optional<int64_t> least;
    for (const CachePair& cache : fixed_) {
      GRAFT_ASSIGN_OR_RETURN(
          const int64_t room,
          In("input " + Quote(cache.past_name), RoomOf(cache)));
      least = std::min(room, least.value_or(room));
    }
    capacity_ = *least;
    return absl::OkStatus();
  }

  absl::Status GrowIfReadLive(int64_t room) {
    capacity_ = room;
    // A mask as wide as the cache belongs with all of it.
    if (const Value mask = graph_.FindParameter(kAttentionMask);
        mask.valid() && graph_.body.type(mask).rank() > 0 &&
        graph_.body.type(mask).shape.back().is_constant())
      return absl::OkStatus();
    const std::vector<CachePair> caches = FixedOf(graph_);
    GRAFT_ASSIGN_OR_RETURN(std::optional<Graph> grown,
                           WithGrowingCaches(graph_, caches, added()));
    if (!grown) return absl::OkStatus();
    for (const CachePair& cache : caches) {
      forms_[cache.past_name] = {
          StateKind::kGrowing,
          static_cast<int>(
              graph_.body.node(cache.present).As<Scatter>()->axis)};
    }
    graph_ = *std::move(grown);
    return absl::OkStatus();
  }

  // Of a cache whose writes are not understood.
  absl::StatusOr<int64_t> RoomOf(const CachePair& cache) const {
    const Type& past = model_.body.type(cache.past);
    const Type& present = model_.body.type(cache.present);
    if (past != present || past.rank() < 2) {
      return Unimplemented(
          "{} becomes {}; a cache must grow by the new tokens or keep its size",
          past.ToString(), present.ToString());
    }
    // A cache that is written by index may take that index from the mask.
    const bool by_mask = model_.body.node(cache.present).Is<Scatter>() &&
                         model_.FindParameter(kAttentionMask).valid();
    if (!by_mask && !HasPositions()) {
      return InvalidArgument("a cache of fixed size needs an input {} or {}",
                             kPositionIds, kCachePosition);
    }
    const Dim& tokens = past.shape.end()[-2];
    if (tokens == 0)
      return InvalidArgument("{} has no room for a token", past.ToString());
    return tokens.is_constant() ? tokens.offset() : capacity_;
  }

  StateForms forms_;
  const Graph& model_;
  const std::vector<CachePair> caches_;
  std::vector<CachePair> fixed_;  // Those of that kind.
  int64_t capacity_;
  const std::set<std::string> encoded_;
  std::string offset_;  // The input that stands for the past length, if any.
  Dim batch_ = Dim::Symbol(kBatchSymbol);
  const Dim past_ = Dim::Symbol(kPastSymbol);
  Dim new_ = Dim::Symbol(kNewSymbol);
  std::map<std::string, Dim> bindings_;
  SymbolRanges ranges_;
  Graph graph_;
};

bool HasF16Results(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node& node) {
    return std::ranges::any_of(node.regions, HasF16Results) ||
           (!node.operands.empty() &&
            std::ranges::count(node.types, DType::kF16, &Type::dtype) > 0);
  });
}

}  // namespace

bool BoundDecoder::Has(StateKind kind) const {
  return std::ranges::any_of(
      state, [&](const auto& entry) { return entry.second.kind == kind; });
}

const Dim& BoundDecoder::rows() const {
  return graph.body.type(graph.FindParameter(kInputIds)).shape[0];
}

const Dim& BoundDecoder::tokens() const {
  return graph.body.type(graph.FindParameter(kInputIds)).shape[1];
}

absl::Status BoundDecoder::TakeOneToken() {
  GRAFT_ASSIGN_OR_RETURN(graph, SubstituteSymbols(graph, {{kNewSymbol, 1}}));
  graph.symbols[kNewSymbol] = {1, 1};
  return absl::OkStatus();
}

bool ComputesInF16(const Graph& graph) { return HasF16Results(graph.body); }

bool IsStepSymbol(const std::string& name) {
  return name == kBatchSymbol || name == kPastSymbol || name == kNewSymbol ||
         name == kLaterSymbol || name == kLastSymbol ||
         name.starts_with(kHeldPrefix);
}

bool IsPositionInput(const std::string& name) {
  return name == kPositionIds || name == kCachePosition || name == "offset" ||
         name == "input_pos" || name == "start_pos";
}

absl::StatusOr<BoundDecoder> BindDecoder(const Graph& model, int64_t capacity,
                                         std::set<std::string> encoded) {
  GRAFT_RETURN_IF_ERROR(Verify(model));
  GRAFT_ASSIGN_OR_RETURN(Graph narrow, WithNarrowState(model));
  StateForms forms = FindStateForms(narrow);
  GRAFT_ASSIGN_OR_RETURN(const Graph whole,
                         WithAllRows(std::move(narrow), forms));
  return Binder(whole, std::move(forms), capacity, std::move(encoded)).Run();
}

}  // namespace graft

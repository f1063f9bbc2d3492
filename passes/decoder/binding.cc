#include "graft/passes/decoder/binding.h"

#include <algorithm>

#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

class Binder {
 public:
  Binder(const Graph& model, int64_t capacity)
      : model_(model),
        caches_(FindCachePairs(model)),
        cache_(caches_.empty() ? CacheKind::kAbsent : CacheKind::kGrowing),
        capacity_(capacity) {}

  absl::StatusOr<BoundDecoder> Run() {
    GRAFT_RETURN_IF_ERROR(BindSymbols());
    GRAFT_ASSIGN_OR_RETURN(Graph graph, SubstituteSymbols(model_, bindings_));
    graph.symbols = ranges_;
    for (const auto& [name, range] : model_.symbols) {
      if (!bindings_.contains(name)) graph.symbols.try_emplace(name, range);
    }
    return BoundDecoder{std::move(graph), cache_, capacity_};
  }

 private:
  bool fixed() const { return cache_ == CacheKind::kFixed; }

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

  void BindRows(std::string_view input, const Dim& columns) {
    const Value value = model_.FindParameter(input);
    if (!value.valid() || model_.body.type(value).rank() != 2) return;
    Bind(model_.body.type(value).shape[0], batch_);
    Bind(model_.body.type(value).shape[1], columns);
  }

  absl::Status BindSymbols() {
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
    if (shape[1] == 1 || caches_.empty()) ranges_[kNewSymbol].max = 1;
    const Dim tokens = caches_.empty() ? past_ + new_ : new_;
    BindRows(kInputIds, tokens);
    for (const CachePair& cache : caches_)
      GRAFT_RETURN_IF_ERROR(
          In("input " + Quote(cache.past_name), BindCache(cache, shape[1])));
    BindRows(kAttentionMask, fixed() ? capacity_ : past_ + new_);
    BindRows(kPositionIds, tokens);
    if (const Value position = model_.FindParameter(kCachePosition);
        position.valid() && model_.body.type(position).rank() == 1) {
      const Dim& count = model_.body.type(position).shape[0];
      Bind(count, tokens);
      if (count == 1 && !caches_.empty()) ranges_[kNewSymbol].max = 1;
    }
    ranges_[kPastSymbol].max =
        std::min(ranges_[kPastSymbol].max, capacity_ - 1);
    ranges_[kNewSymbol].max = std::min(ranges_[kNewSymbol].max, capacity_);
    return absl::OkStatus();
  }

  absl::Status BindCache(const CachePair& cache, const Dim& added) {
    const Type& past = model_.body.type(cache.past);
    const Type& present = model_.body.type(cache.present);
    if (past.rank() >= 3) Bind(past.shape[0], batch_);
    for (int axis = 0; axis < past.rank(); ++axis) {
      Type grown = past;
      grown.shape[axis] = past.shape[axis] + added;
      if (grown != present || past.shape[axis].AsSymbol() == nullptr) continue;
      Bind(past.shape[axis], past_);
      return absl::OkStatus();
    }
    if (past != present || past.rank() < 2) {
      return Unimplemented(
          "{} becomes {}; a cache must grow by the new tokens or keep its size",
          past.ToString(), present.ToString());
    }
    // A cache that is written by index may take that index from the mask.
    const bool by_mask = model_.body.node(cache.present).Is<Scatter>() &&
                         model_.FindParameter(kAttentionMask).valid();
    if (!by_mask && !model_.FindParameter(kPositionIds).valid() &&
        !model_.FindParameter(kCachePosition).valid()) {
      return InvalidArgument("a cache of fixed size needs an input {} or {}",
                             kPositionIds, kCachePosition);
    }
    const Dim& tokens = past.shape.end()[-2];
    if (tokens == 0)
      return InvalidArgument("{} has no room for a token", past.ToString());
    if (tokens.is_constant())
      capacity_ =
          fixed() ? std::min(capacity_, tokens.offset()) : tokens.offset();
    Bind(tokens, capacity_);
    cache_ = CacheKind::kFixed;
    return absl::OkStatus();
  }

  const Graph& model_;
  const std::vector<CachePair> caches_;
  CacheKind cache_;
  int64_t capacity_;
  Dim batch_ = Dim::Symbol(kBatchSymbol);
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  std::map<std::string, Dim> bindings_;
  SymbolRanges ranges_;
};

bool HasF16Results(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node& node) {
    return std::ranges::any_of(node.regions, HasF16Results) ||
           (!node.operands.empty() &&
            std::ranges::count(node.types, DType::kF16, &Type::dtype) > 0);
  });
}

}  // namespace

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
         name == kLaterSymbol || name == kLastSymbol;
}

bool IsPositionInput(const std::string& name) {
  return name == kPositionIds || name == kCachePosition;
}

absl::StatusOr<BoundDecoder> BindDecoder(const Graph& model, int64_t capacity) {
  GRAFT_RETURN_IF_ERROR(Verify(model));
  return Binder(model, capacity).Run();
}

}  // namespace graft

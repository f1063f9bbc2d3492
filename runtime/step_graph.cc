#include "graft/runtime/step_graph.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/verifier.h"

namespace graft {
namespace {

constexpr std::string_view kCachePosition = "cache_position";

class StepBuilder {
 public:
  StepBuilder(const Graph& model, int64_t capacity)
      : model_(model), caches_(FindCachePairs(model)) {
    step_.capacity = capacity;
    step_.has_cache = !caches_.empty();
  }

  absl::StatusOr<StepGraph> Build() {
    GRAFT_RETURN_IF_ERROR(BindSymbols());
    GRAFT_ASSIGN_OR_RETURN(const Graph model,
                           SubstituteSymbols(model_, bindings_));
    step_.buffers = {{DType::kI64, {step_.capacity + 1}}, {}};
    std::vector<Value> arguments;
    for (const Value parameter : model.body.parameters()) {
      const Node& node = model.body.node(parameter);
      GRAFT_ASSIGN_OR_RETURN(
          arguments.emplace_back(),
          In("input " + Quote(node.name), Supply(node.name, node.types[0])));
    }
    const std::vector<Value> results = b_.Inline(model.body, arguments);
    GRAFT_RETURN_IF_ERROR(b_.status());
    const auto result = [&](std::string_view name) {
      return results[std::find(model.result_names.begin(),
                               model.result_names.end(), name) -
                     model.result_names.begin()];
    };
    GRAFT_RETURN_IF_ERROR(AddPrediction(result(kLogits)));
    for (const CachePair& cache : caches_)
      AddOutput(cache.present_name, result(cache.present_name),
                cache_places_[cache.past_name]);
    GRAFT_ASSIGN_OR_RETURN(step_.graph, b_.Finish(outputs_, ranges_));
    // What the model derives from its mask is now known.
    GRAFT_ASSIGN_OR_RETURN(step_.graph, Simplify(step_.graph));
    return std::move(step_);
  }

 private:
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
      step_.capacity = std::min(step_.capacity, allowed.max);
    }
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
    ranges_[kNewSymbol].min = 1;
    if (shape[1] == 1 && step_.has_cache) ranges_[kNewSymbol].max = 1;
    Bind(shape[0], 1);
    Bind(shape[1], step_.has_cache ? new_ : past_ + new_);
    for (const CachePair& cache : caches_)
      GRAFT_RETURN_IF_ERROR(
          In("input " + Quote(cache.past_name), BindCache(cache, shape[1])));
    if (const Value mask = model_.FindParameter(kAttentionMask);
        mask.valid() && model_.body.type(mask).rank() == 2) {
      Bind(model_.body.type(mask).shape[0], 1);
      Bind(model_.body.type(mask).shape[1],
           fixed_ ? step_.capacity : past_ + new_);
    }
    if (const Value positions = model_.FindParameter(kPositionIds);
        positions.valid() && model_.body.type(positions).rank() == 2) {
      Bind(model_.body.type(positions).shape[0], 1);
      Bind(model_.body.type(positions).shape[1],
           step_.has_cache ? new_ : past_ + new_);
    }
    ranges_[kPastSymbol].max =
        std::min(ranges_[kPastSymbol].max, step_.capacity - 1);
    ranges_[kNewSymbol].max = std::min(ranges_[kNewSymbol].max, step_.capacity);
    return absl::OkStatus();
  }

  absl::Status BindCache(const CachePair& cache, const Dim& added) {
    const Type& past = model_.body.type(cache.past);
    const Type& present = model_.body.type(cache.present);
    if (past.rank() >= 3) Bind(past.shape[0], 1);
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
      step_.capacity =
          fixed_ ? std::min(step_.capacity, tokens.offset()) : tokens.offset();
    Bind(tokens, step_.capacity);
    fixed_ = true;
    return absl::OkStatus();
  }

  Value AddInput(const std::string& name, const Type& type,
                 const Placement& placement) {
    step_.layout.inputs.push_back(placement);
    return b_.Input(name, type);
  }

  void AddOutput(const std::string& name, Value value,
                 const Placement& placement) {
    step_.layout.outputs.push_back(placement);
    outputs_.emplace_back(name, value);
  }

  // The value for one of the model's inputs.
  absl::StatusOr<Value> Supply(const std::string& name, const Type& type) {
    for (const std::string& symbol : ElementCount(type.shape).Symbols()) {
      if (!ranges_.contains(symbol))
        return InvalidArgument("nothing gives its size {}",
                               QuoteIfNeeded(symbol));
    }
    if (std::any_of(
            caches_.begin(), caches_.end(),
            [&](const CachePair& cache) { return cache.past_name == name; })) {
      Type& room = step_.buffers.emplace_back(type);
      for (Dim& extent : room.shape)
        extent = extent.Substitute({{kPastSymbol, step_.capacity}});
      return AddInput(
          name, type,
          cache_places_[name] = {static_cast<int>(step_.buffers.size() - 1), 0,
                                 DenseStrides(room.shape)});
    }
    const Dim first = step_.has_cache ? past_ : 0;
    const Dim count = step_.has_cache ? (ranges_[kNewSymbol].max == 1 &&
                                                 ConstantExtents(type.shape)
                                             ? 1
                                             : new_)
                                      : past_ + new_;
    const auto as_declared = [&](Value value) -> absl::StatusOr<Value> {
      if (type.rank() == 0 ||
          ElementCount(type.shape) != ElementCount(b_.type(value).shape)) {
        return Unimplemented(
            "{} does not fit one sequence of any length; export with dynamic "
            "sizes",
            type.ToString());
      }
      return b_.ReshapeTo(b_.CastTo(value, type.dtype), type.shape);
    };
    if (name == kInputIds)
      return as_declared(
          AddInput(name, {DType::kI64, {count}}, {StepGraph::kTokens, first}));
    if (name == kPositionIds || name == kCachePosition) {
      return as_declared(
          b_.Apply(Fn::kAdd, {b_.Add(Iota{count}), b_.Add(Size{first})}));
    }
    if (name == kAttentionMask && type.rank() == 2) {
      if (!fixed_)
        return b_.Add(Broadcast{type.shape}, {b_.Scalar(type.dtype, 1)});
      return as_declared(b_.Apply(
          Fn::kLt, {b_.Add(Iota{type.shape[1]}), b_.Add(Size{past_ + new_})}));
    }
    return Unimplemented(
        "the decode loop has no value for {}; it gives {}, {}, {}, {} and "
        "past_key_values.* that have a present.*",
        type.ToString(), kInputIds, kAttentionMask, kPositionIds,
        kCachePosition);
  }

  absl::Status AddPrediction(Value logits) {
    const Type type = b_.type(logits);
    if (type.rank() < 2 || !type.shape.back().is_constant() ||
        type.shape.back() == 0) {
      return InvalidArgument("{} is {}, not [batch, tokens, vocabulary]",
                             kLogits, type.ToString());
    }
    const int64_t axis = type.rank() - 2;
    const Value last =
        b_.ReshapeTo(b_.Add(Slice{axis, type.shape[axis] - 1, 1}, {logits}),
                     {type.shape.back()});
    const Value wide = b_.CastTo(last, DType::kF32);
    step_.buffers[StepGraph::kLogits] = b_.type(wide);
    AddOutput("last_logits", wide, {StepGraph::kLogits});
    AddOutput("next_token", b_.Add(Reduce{Reduction::kArgMax, 0}, {wide}),
              {StepGraph::kTokens, past_ + new_});
    return absl::OkStatus();
  }

  const Graph& model_;
  const std::vector<CachePair> caches_;
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  std::map<std::string, Dim> bindings_;
  SymbolRanges ranges_;
  bool fixed_ = false;
  Builder b_;
  std::map<std::string, Placement> cache_places_;
  std::vector<std::pair<std::string, Value>> outputs_;
  StepGraph step_;
};

}  // namespace

absl::StatusOr<StepGraph> MakeStepGraph(const Graph& model, int64_t capacity) {
  GRAFT_RETURN_IF_ERROR(Verify(model));
  return StepBuilder(model, capacity).Build();
}

}  // namespace graft

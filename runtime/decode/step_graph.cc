#include "graft/runtime/decode/step_graph.h"

#include <algorithm>
#include <limits>

#include "graft/backends/calls/sample_rules.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

using sampling::Settings;

// Builds a graph along with the places of its inputs and outputs.
class PlacingBuilder : public Builder {
 public:
  explicit PlacingBuilder(StepGraph& step) : step_(step) {}

  Value PlacedInput(const std::string& name, const Type& type,
                    const Placement& placement) {
    step_.layout.inputs.push_back(placement);
    return Input(name, type);
  }

  void PlacedOutput(const std::string& name, Value value,
                    const Placement& placement) {
    step_.layout.outputs.push_back(placement);
    outputs_.emplace_back(name, value);
  }

  // A member of each row's Settings.
  Value Setting(const std::string& name, DType dtype, size_t byte_offset) {
    const auto elements = [&](size_t bytes) {
      return static_cast<int64_t>(bytes) / SizeOf(dtype);
    };
    return PlacedInput(name, {dtype, {batch()}},
                       {StepGraph::kSettings,
                        elements(byte_offset),
                        {elements(sizeof(Settings))}});
  }

  // Copies the step's graph, and returns its results.
  std::vector<Value> Resume() {
    const Graph& graph = step_.graph;
    std::vector<Value> inputs;
    for (const Value parameter : graph.body.parameters()) {
      inputs.push_back(
          Input(graph.body.node(parameter).name, graph.body.type(parameter)));
    }
    std::vector<Value> results = Inline(graph.body, inputs);
    for (size_t i = 0; i < results.size(); ++i)
      outputs_.emplace_back(graph.result_names[i], results[i]);
    return results;
  }

  void Pick(Value logits) {
    const Dim column = Dim::Symbol(kPastSymbol) + Dim::Symbol(kNewSymbol);
    const Value tokens = Add(
        Sample{column, step_.may_overflow},
        {Barred(ReshapeTo(logits, step_.buffers[StepGraph::kLogits].shape),
                column),
         Setting("temperature", DType::kF32, offsetof(Settings, temperature)),
         Setting("top_p", DType::kF32, offsetof(Settings, top_p)),
         Setting("top_k", DType::kI64, offsetof(Settings, top_k)),
         Setting("seed", DType::kI64, offsetof(Settings, seed)),
         Setting("draw", DType::kI64, offsetof(Settings, draw))},
        "next_tokens");
    PlacedOutput("next_tokens", tokens,
                 {StepGraph::kNextTokens, column * batch()});
  }

  absl::Status FinishStep(SymbolRanges symbols) {
    GRAFT_ASSIGN_OR_RETURN(step_.graph, Finish(outputs_, std::move(symbols)));
    return absl::OkStatus();
  }

 private:
  Dim batch() const { return step_.buffers[StepGraph::kTokens].shape[1]; }

  Value Barred(Value logits, const Dim& column) {
    const Type& bars = step_.buffers[StepGraph::kBars];
    if (bars.rank() == 0) return logits;
    const Value allowed =
        Apply(Fn::kLe, {PlacedInput("bars", bars, {StepGraph::kBars}),
                        CastTo(Add(Size{column}), bars.dtype)});
    return Apply(
        Fn::kSelect,
        {allowed, logits,
         Scalar(type(logits).dtype, -std::numeric_limits<double>::infinity())});
  }

  StepGraph& step_;
  std::vector<std::pair<std::string, Value>> outputs_;
};

class StepBuilder {
 public:
  StepBuilder(const BoundDecoder& model, const StepOptions& options)
      : model_(model.graph),
        options_(options),
        caches_(FindCachePairs(model_)),
        capacity_(model.capacity),
        batch_(options.batch),
        padded_(options.rows == RowLayout::kPadded),
        ranges_(model_.symbols) {
    step_.cache = model.cache;
    step_.may_overflow = options.may_overflow;
    ranges_.erase(kBatchSymbol);
  }

  absl::StatusOr<StepGraph> Build() {
    GRAFT_ASSIGN_OR_RETURN(const Graph model,
                           SubstituteSymbols(model_, {{kBatchSymbol, batch_}}));
    AddBuffers();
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
    GRAFT_RETURN_IF_ERROR(AddLastLogits(result(kLogits)));
    for (const auto& [name, placement] : step_.caches) {
      const std::string present = PresentName(name);
      if (!model.FindResult(present).valid())
        return InvalidArgument("the first call gives no {}", Quote(present));
      GRAFT_RETURN_IF_ERROR(AddCache(present, result(present), placement));
    }
    ranges_[kLastSymbol] = {0, 1};
    GRAFT_RETURN_IF_ERROR(b_.FinishStep(ranges_));
    // What the model derives from its mask is now known.
    GRAFT_ASSIGN_OR_RETURN(step_.graph, Simplify(step_.graph));
    return std::move(step_);
  }

 private:
  bool fixed() const { return step_.cache == CacheKind::kFixed; }

  void AddBuffers() {
    if (options_.later != nullptr) {
      step_.buffers = options_.later->buffers;
      step_.encoded = options_.later->encoded;
      step_.caches = options_.later->caches;
      return;
    }
    step_.buffers.resize(StepGraph::kFirstNamed);
    step_.buffers[StepGraph::kTokens] = {DType::kI64, {capacity_ + 1, batch_}};
    step_.buffers[StepGraph::kSettings] = {DType::kI8,
                                           {batch_, sizeof(Settings)}};
    for (const auto& [name, type] : options_.encoded) {
      step_.encoded[name] = static_cast<int>(step_.buffers.size());
      for (Dim& extent : step_.buffers.emplace_back(type).shape)
        extent = extent.Substitute({{kBatchSymbol, batch_}});
    }
  }

  absl::Status AddCache(const std::string& name, Value present,
                        const Placement& placement) {
    const Type& room = step_.buffers[placement.buffer];
    Shape full = b_.type(present).shape;
    for (Dim& extent : full)
      extent =
          extent.Substitute({{kPastSymbol, capacity_ - 1}, {kNewSymbol, 1}});
    if (options_.later != nullptr && full != room.shape) {
      return InvalidArgument("the first call gives {} as {}, for a cache of {}",
                             Quote(name), b_.type(present).ToString(),
                             room.ToString());
    }
    b_.PlacedOutput(name, b_.CastTo(present, room.dtype), placement);
    return absl::OkStatus();
  }

  // The value for one of the model's inputs.
  absl::StatusOr<Value> Supply(const std::string& name, const Type& type) {
    if (step_.encoded.contains(name))
      return b_.PlacedInput(name, type, {step_.encoded[name]});
    for (const std::string& symbol : ElementCount(type.shape).Symbols()) {
      if (!IsStepSymbol(symbol))
        return InvalidArgument("nothing gives its size {}",
                               QuoteIfNeeded(symbol));
    }
    if (std::any_of(
            caches_.begin(), caches_.end(),
            [&](const CachePair& cache) { return cache.past_name == name; })) {
      Type& room = step_.buffers.emplace_back(type);
      for (Dim& extent : room.shape)
        extent = extent.Substitute({{kPastSymbol, capacity_}});
      return b_.PlacedInput(
          name, type,
          step_.caches[name] = {static_cast<int>(step_.buffers.size() - 1), 0,
                                DenseStrides(room.shape)});
    }
    const Dim first = caches_.empty() ? 0 : past_;
    const bool single =
        ranges_[kNewSymbol].max == 1 && ConstantExtents(type.shape);
    const Dim count = caches_.empty() ? past_ + new_ : single ? 1 : new_;
    if (name == kInputIds) {
      return AsDeclared(
          b_.PlacedInput(name, {DType::kI64, {batch_, count}},
                         {StepGraph::kTokens, first * batch_, {1, batch_}}),
          type);
    }
    if (name == kPositionIds || name == kCachePosition) {
      const Value columns =
          b_.Apply(Fn::kAdd, {b_.Add(Iota{count}), b_.Add(Size{first})});
      const bool by_row = name == kPositionIds && padded_ && type.rank() == 2 &&
                          type.shape[0] == batch_;
      return AsDeclared(by_row ? OwnPositions(columns) : columns, type);
    }
    if (name == kAttentionMask && type.rank() == 2) return Mask(type);
    return Unimplemented(
        "the decode loop has no value for {}; it gives {}, {}, {}, {} and "
        "past_key_values.* that have a present.*",
        type.ToString(), kInputIds, kAttentionMask, kPositionIds,
        kCachePosition);
  }

  // A vector serves every row.
  absl::StatusOr<Value> AsDeclared(Value value, const Type& type) {
    const Shape shape = b_.type(value).shape;
    value = b_.CastTo(value, type.dtype);
    if (type.rank() > 0 && ElementCount(type.shape) == ElementCount(shape))
      return b_.ReshapeTo(value, type.shape);
    if (type.shape == Shape{batch_, ElementCount(shape)})
      return b_.Add(Broadcast{type.shape}, {value});
    return Unimplemented(
        "{} does not fit a batch of {} of any length; export with dynamic "
        "sizes",
        type.ToString(), batch_);
  }

  // Padding has position 0.
  Value OwnPositions(Value columns) {
    const Value shift =
        b_.ReshapeTo(b_.Setting("shift", DType::kI64, offsetof(Settings, draw)),
                     {batch_, 1});
    return b_.Apply(Fn::kMax, b_.Apply(Fn::kAdd, {columns, shift}), 0);
  }

  absl::StatusOr<Value> Mask(const Type& type) {
    if (!fixed() && !padded_)
      return b_.Add(Broadcast{type.shape}, {b_.Scalar(type.dtype, 1)});
    const Dim& columns = type.shape[1];
    const auto live = [&] {
      return b_.Apply(Fn::kLt,
                      {b_.Add(Iota{columns}), b_.Add(Size{past_ + new_})});
    };
    if (!padded_) return AsDeclared(live(), type);
    if (fixed() ? columns != capacity_
                : columns != past_ + new_ && columns != past_ + 1) {
      return Unimplemented("{} does not fit a cache of {} tokens",
                           type.ToString(), capacity_);
    }
    step_.buffers[StepGraph::kMask] = {DType::kBool, {batch_, capacity_}};
    const Value unpadded = b_.PlacedInput(
        std::string(kAttentionMask), {DType::kBool, {batch_, columns}},
        {StepGraph::kMask, 0, {capacity_, 1}});
    return AsDeclared(
        fixed() ? b_.Apply(Fn::kAnd, {unpadded, live()}) : unpadded, type);
  }

  absl::Status AddLastLogits(Value logits) {
    Shape shape = b_.type(logits).shape;
    if (shape.size() == 2 && shape[0] == batch_)
      shape.insert(shape.begin() + 1, 1);
    if (shape.size() < 2 || !shape.back().is_constant() || shape.back() == 0 ||
        ElementCount({shape.begin(), shape.end() - 2}) != batch_) {
      return InvalidArgument("{} is {}, not [batch, tokens, vocabulary]",
                             kLogits, b_.type(logits).ToString());
    }
    // Widening changes no value, so the logits are read before it.
    const Node& node = b_.region().node(logits);
    if (node.Is<Cast>() &&
        node.types[0].dtype == AtLeastF32(node.types[0].dtype) &&
        IsHalf(b_.type(node.operands[0]).dtype))
      logits = node.operands[0];
    const DType dtype =
        IsHalf(b_.type(logits).dtype) ? b_.type(logits).dtype : DType::kF32;
    Type& held = step_.buffers[StepGraph::kLogits];
    if (options_.later == nullptr) held = {dtype, {batch_, shape.back()}};
    if (held.shape[1] != shape.back()) {
      return InvalidArgument("the first call has a vocabulary of {}, not {}",
                             shape.back().ToString(), held.shape[1].ToString());
    }
    if (options_.bars_tokens)
      step_.buffers[StepGraph::kBars] = {DType::kI32, held.shape};
    const int64_t axis = std::ssize(shape) - 2;
    const Dim last = Dim::Symbol(kLastSymbol);
    b_.PlacedOutput(
        "last_logits",
        b_.Add(Slice{axis, shape[axis] - last, last},
               {b_.ReshapeTo(b_.CastTo(logits, held.dtype), shape)}),
        {StepGraph::kLogits});
    return absl::OkStatus();
  }

  const Graph& model_;
  const StepOptions& options_;
  const std::vector<CachePair> caches_;
  const int64_t capacity_;
  const int64_t batch_;
  const bool padded_;
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  SymbolRanges ranges_;
  StepGraph step_;
  PlacingBuilder b_{step_};
};

}  // namespace

absl::StatusOr<StepGraph> MakeStepGraph(const BoundDecoder& model,
                                        const StepOptions& options) {
  return StepBuilder(model, options).Build();
}

void DropLogitsReshapes(StepGraph& step) {
  Region& body = step.graph.body;
  while (body.node(body.results[0]).Is<Reshape>())
    body.results[0] = body.node(body.results[0]).operands[0];
  body = RemoveDeadNodes(std::move(body));
}

absl::Status AddPick(StepGraph& step) {
  PlacingBuilder b(step);
  b.Pick(b.Resume()[0]);
  return b.FinishStep(step.graph.symbols);
}

absl::StatusOr<StepGraph> MakePickGraph(const StepGraph& step) {
  StepGraph pick{.buffers = step.buffers, .may_overflow = step.may_overflow};
  PlacingBuilder b(pick);
  b.Pick(b.PlacedInput("last_logits", step.buffers[StepGraph::kLogits],
                       {StepGraph::kLogits}));
  GRAFT_RETURN_IF_ERROR(b.FinishStep(step.graph.symbols));
  return pick;
}

}  // namespace graft

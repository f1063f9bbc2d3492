#include "graft/runtime/decode/step_graph.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/unroll_tokens.h"
#include "graft/runtime/decode/placing_builder.h"
#include "graft/runtime/plan.h"

namespace graft {
namespace {

using sampling::Settings;

// Leaves a cache room for so many rows.
void Narrow(StepGraph& step, const std::string& name, int axis, int64_t rows) {
  Placement& cache = step.caches[name];
  Shape& room = step.buffers[cache.buffer].shape;
  room[axis] = rows;
  cache.strides = DenseStrides(room);
  for (auto* placements : {&step.layout.inputs, &step.layout.outputs}) {
    for (Placement& each : *placements) {
      if (each.buffer == cache.buffer) each = cache;
    }
  }
}

class StepBuilder {
 public:
  StepBuilder(const BoundDecoder& model, const StepOptions& options)
      : model_(model.graph),
        options_(options),
        forms_(model.state),
        caches_(FindCachePairs(model_)),
        capacity_(model.capacity),
        batch_(options.batch),
        fixed_(model.Has(StateKind::kFixed)),
        recurs_(model.Has(StateKind::kRecurrent)),
        padded_(options.rows == RowLayout::kPadded),
        ranges_(model_.symbols) {
    step_.may_overflow = options.may_overflow;
    ranges_.erase(kBatchSymbol);
  }

  absl::StatusOr<StepGraph> Build() {
    GRAFT_ASSIGN_OR_RETURN(const Graph model,
                           SubstituteSymbols(model_, {{kBatchSymbol, batch_}}));
    AddBuffers();
    const Value real =
        options_.padding == PaddingTokens::kMarked ? RealTokens() : Value{};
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
      GRAFT_RETURN_IF_ERROR(AddCache(name, result(present), placement));
    }
    if (real.valid()) b_.PlacedOutput(kRealTokens, real, {});
    ranges_[kLastSymbol] = {0, 1};
    GRAFT_RETURN_IF_ERROR(b_.FinishStep(ranges_));
    // What the model derives from its mask is now known.
    GRAFT_ASSIGN_OR_RETURN(step_.graph, Simplify(step_.graph));
    GRAFT_RETURN_IF_ERROR(ListState());
    return std::move(step_);
  }

 private:
  // The calls of such a model take each column of padding on its own.
  bool StepsThroughPadding() const {
    return padded_ && options_.padding == PaddingTokens::kUndone &&
           !forms_.empty() && ranges_.at(kNewSymbol).max == 1;
  }

  absl::Status ListState() {
    GRAFT_ASSIGN_OR_RETURN(step_.windows,
                           HoldWindows(step_.graph, forms_, options_.windows));
    for (const CachePair& cache : caches_) {
      const StateForm& form = forms_.at(cache.past_name);
      StateTensor tensor{cache.past_name, form.kind};
      if (form.kind == StateKind::kWindowed) tensor.window = form.kept + 1;
      if (const auto held = step_.windows.find(cache.past_name);
          held != step_.windows.end()) {
        tensor.kind = StateKind::kWindowed;
        tensor.window = held->second.reach + 1;
        Narrow(step_, tensor.name, held->second.axis, held->second.room);
      }
      tensor.type = step_.buffers[step_.caches[tensor.name].buffer];
      GRAFT_ASSIGN_OR_RETURN(tensor.bytes,
                             In("KV cache", BytesFor(tensor.type, ranges_)));
      step_.state.push_back(std::move(tensor));
    }
    return absl::OkStatus();
  }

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
                             Quote(PresentName(name)),
                             b_.type(present).ToString(), room.ToString());
    }
    present = b_.CastTo(present, room.dtype);
    if (StepsThroughPadding() && forms_.at(name).kind == StateKind::kRecurrent)
      present = UnlessPadding(present, pasts_.at(name));
    b_.PlacedOutput(PresentName(name), present, placement);
    return absl::OkStatus();
  }

  // A row's state stays as it is until the row's first token.
  Value UnlessPadding(Value present, Value past) {
    Shape rows(b_.type(past).rank(), 1);
    rows.at(0) = batch_;
    return b_.Apply(Fn::kSelect,
                    {b_.ReshapeTo(RealTokens(), rows), present, past});
  }

  Value RealTokens() {
    return b_.Apply(Fn::kGe, b_.Apply(Fn::kAdd, {Shift(), b_.Add(Size{past_})}),
                    0);
  }

  // [batch, 1]: what turns a column into a row's own position.
  Value Shift() {
    if (!shift_.valid()) {
      shift_ = b_.ReshapeTo(
          b_.Setting("shift", DType::kI64, offsetof(Settings, draw)),
          {batch_, 1});
    }
    return shift_;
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
    if (forms_.contains(name)) {
      Type& room = step_.buffers.emplace_back(type);
      for (Dim& extent : room.shape)
        extent = extent.Substitute({{kPastSymbol, capacity_}});
      return pasts_[name] =
                 b_.PlacedInput(name, type,
                                step_.caches[name] = {
                                    static_cast<int>(step_.buffers.size() - 1),
                                    0, DenseStrides(room.shape)});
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
    return b_.Apply(Fn::kMax, b_.Apply(Fn::kAdd, {columns, Shift()}), 0);
  }

  absl::StatusOr<Value> Mask(const Type& type) {
    const Dim& columns = type.shape[1];
    const bool grows = columns == past_ + new_ || columns == past_ + 1;
    const bool has_room = fixed_ && !grows;
    const auto compare = [&](Fn fn, const Dim& column) {
      return b_.Apply(fn, {b_.Add(Iota{columns}), b_.Add(Size{column})});
    };
    if (!padded_ && has_room)
      return AsDeclared(compare(Fn::kLt, past_ + new_), type);
    // A state of so many last tokens fills from its end.
    if (!padded_ && !columns.Uses(kPastSymbol) && columns != new_ &&
        columns != 1 && recurs_)
      return AsDeclared(compare(Fn::kGe, columns - past_ - new_), type);
    if (!padded_)
      return b_.Add(Broadcast{type.shape}, {b_.Scalar(type.dtype, 1)});
    if (!grows && !(has_room && columns == capacity_)) {
      return Unimplemented("{} does not fit a cache of {} tokens",
                           type.ToString(), capacity_);
    }
    step_.buffers[StepGraph::kMask] = {DType::kBool, {batch_, capacity_}};
    Value shown = b_.PlacedInput(std::string(kAttentionMask),
                                 {DType::kBool, {batch_, columns}},
                                 {StepGraph::kMask, 0, {capacity_, 1}});
    // The proof takes a lone token to be live. One that saw no key could leave
    // NaN in the cache.
    if (StepsThroughPadding())
      shown = b_.Apply(Fn::kOr, {shown, compare(Fn::kEq, past_)});
    if (has_room)
      shown = b_.Apply(Fn::kAnd, {shown, compare(Fn::kLt, past_ + new_)});
    return AsDeclared(shown, type);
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
  const StateForms& forms_;
  const std::vector<CachePair> caches_;
  const int64_t capacity_;
  const int64_t batch_;
  const bool fixed_;   // Some cache is.
  const bool recurs_;  // Some state does.
  const bool padded_;
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  SymbolRanges ranges_;
  StepGraph step_;
  PlacingBuilder b_{step_};
  std::map<std::string, Value> pasts_;
  Value shift_;
};

}  // namespace

LiveSymbols StepGraph::Live() const {
  LiveSymbols live;
  if (!state.empty()) live.insert(kPastSymbol);
  for (const auto& [name, held] : windows) live.insert(held.rows);
  if (!divided.empty()) live.insert(kHeldKeysSymbol);
  return live;
}

absl::StatusOr<StepGraph> MakeStepGraph(const BoundDecoder& model,
                                        const StepOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(StepGraph step, StepBuilder(model, options).Build());
  GRAFT_RETURN_IF_ERROR(DivideKeys(step, model, options.keys));
  return step;
}

absl::Status DivideKeys(StepGraph& step, const BoundDecoder& model,
                        const KeySplit& keys) {
  if (!keys.divides()) return absl::OkStatus();
  StateForms forms = model.state;
  for (const auto& [name, held] : step.windows) forms.erase(name);
  GRAFT_ASSIGN_OR_RETURN(step.divided,
                         SplitKeys(step.graph, forms, keys, model.capacity));
  for (StateTensor& tensor : step.state) {
    if (!step.divided.contains(tensor.name)) continue;
    Narrow(step, tensor.name, forms.at(tensor.name).axis,
           keys.RoomFor(model.capacity));
    tensor.type = step.buffers[step.caches[tensor.name].buffer];
    GRAFT_ASSIGN_OR_RETURN(tensor.bytes,
                           BytesFor(tensor.type, step.graph.symbols));
  }
  return absl::OkStatus();
}

absl::StatusOr<StepGraph> UnrollStep(StepGraph step, int64_t tokens,
                                     Backend backend) {
  // Only tensor cores gain from bf16.
  GRAFT_ASSIGN_OR_RETURN(
      step.graph,
      UnrollTokens(step.graph, {tokens, backend == Backend::kCuda}));
  step.layout.outputs.resize(step.graph.body.results.size());
  return step;
}

void DropLogitsReshapes(StepGraph& step) {
  Region& body = step.graph.body;
  while (body.node(body.results[0]).Is<Reshape>())
    body.results[0] = body.node(body.results[0]).operands[0];
  body = RemoveDeadNodes(std::move(body));
}

}  // namespace graft

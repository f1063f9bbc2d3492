#include "graft/passes/decoder/unroller.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/unroll_tokens.h"

namespace graft {
namespace {

bool SamePlaces(View a, const View& b) {
  for (int axis = 0; a.shape == b.shape && axis < a.rank(); ++axis) {
    if (a.shape[axis] == 1) a.strides[axis] = b.strides[axis];
  }
  return a == b;
}

bool MultipliesInBf16(const Region& body) {
  return std::ranges::any_of(body.nodes, [](const Node& node) {
    return node.Is<MatMul>() && node.types[0].dtype == DType::kBF16;
  });
}

}  // namespace

Unroller::Unroller(const Graph& step, bool narrow)
    : step_(step),
      body_(step.body),
      real_(step.FindResult(kRealTokens)),
      b_(step.symbols),
      narrow_(narrow && MultipliesInBf16(body_)) {}

void Unroller::VisitNodes() {
  std::vector<int> waiting;
  for (int id = 0; id < std::ssize(body_.nodes) && b_.status().ok(); ++id) {
    if (body_.nodes[id].Is<Parameter>() || id == body_.results[0].node)
      continue;
    waiting.push_back(id);
    do {
      std::erase_if(waiting, [&](int next) { return Visit(next); });
    } while (OpenShiftRegister());
  }
  if (!waiting.empty()) Refuse(body_.nodes[waiting[0]]);
  const Node& logits = body_.node(body_.results[0]);
  if (!logits.Is<Slice>() || of_[logits.operands[0]].kind != Kind::kEach)
    Refuse(logits);
}

Value Unroller::PresentOf(Value input) const {
  const std::string& name = body_.node(input).name;
  return name.starts_with(kPastPrefix) ? step_.FindResult(PresentName(name))
                                       : Value{};
}

void Unroller::AddState(Value input, Value before) {
  const Shape& shape = body_.type(input).shape;
  if (const auto shift = FindShiftRegister(body_, input, PresentOf(input))) {
    registers_[input] = {*shift, before};
  } else {
    of_[input] = {Kind::kFirst,
                  before,
                  {},
                  {input.node, DType::kF32, 0, shape, DenseStrides(shape)}};
  }
}

Value Unroller::StateAfter(Value input) {
  if (registers_.contains(input)) return registers_.at(input).after;
  const Value result = PresentOf(input);
  const Node& node = body_.node(result);
  const Unrolled& own = of_[result];
  const bool goes_on = own.kind == Kind::kHistory
                           ? node.Is<Concat>() && node.operands[0] == input
                       : own.kind == Kind::kLast
                           ? SamePlaces(own.state, of_[input].state)
                           : result == input;
  return goes_on ? own.value : Refuse(node);
}

// Later tokens see this one's entry only if it is the one that is kept.
HistoryStride Unroller::StrideOfAppend(int id, const Operands& parts) const {
  const Node& node = body_.nodes[id];
  const auto* op = node.As<Concat>();
  if (op == nullptr || parts.size() != 2 || parts[0].kind != Kind::kPast ||
      parts[1].kind != Kind::kEach || PresentOf(node.operands[0]) != Value{id})
    return std::nullopt;
  return StrideOfAxis(node.types[0].shape, op->axis);
}

HistoryStride Unroller::StrideOnHistory(int id,
                                        const Operands& operands) const {
  std::vector<HistoryStride> strides(operands.size());
  std::ranges::transform(operands, strides.begin(), &Unrolled::stride);
  return StrideOfResult(body_, body_.nodes[id], strides);
}

std::optional<Value> Unroller::OnEach(int, Node node,
                                      const std::vector<bool>& differ) {
  return axis_.Apply(std::move(node), differ);
}

Value Unroller::Refuse(const Node& node) {
  b_.Fail(Unimplemented("{} may need the tokens one after another",
                        node.ToString()));
  return {};
}

Value Unroller::OfRealTokens(Value x, const Node& node) {
  if (!real_.valid() || !b_.status().ok()) return x;
  const Type type = b_.type(x);
  const Dim& rows = body_.type(real_).shape[0];
  if (type.rank() < 2 || (type.shape[1] != rows && type.shape[1] != 1) ||
      of_[real_].kind != Kind::kEach)
    return Refuse(node);
  Shape shape = {new_, rows};
  shape.resize(type.rank(), 1);
  return b_.Apply(Fn::kSelect, {b_.ReshapeTo(of_[real_].value, shape), x,
                                b_.Scalar(type.dtype, 0)});
}

// Once its input is known for all tokens, so is what it holds at each.
bool Unroller::OpenShiftRegister() {
  for (auto& [input, held] : registers_) {
    const int64_t axis = held.shift.axis;
    if (held.after.valid() || of_[held.shift.input].kind != Kind::kEach)
      continue;
    const int64_t length = body_.type(input).shape[axis].offset();
    const Value added =
        OfRealTokens(of_[held.shift.input].value, body_.node(input));
    const Value all =
        b_.Add(Concat{0}, {axis_.Move(held.before, axis, 0),
                           axis_.Move(axis_.Into(added, axis), axis, 0)});
    std::vector<Value> taps;
    taps.reserve(length);
    for (int64_t tap = 0; tap < length; ++tap) {
      taps.push_back(axis_.OutOf(
          axis_.Move(b_.Add(Slice{0, tap, new_}, {all}), 0, axis), axis));
    }
    of_[input] = {Kind::kEach, b_.Add(Concat{axis + 1}, taps)};
    held.after = axis_.Move(b_.Add(Slice{0, new_, length}, {all}), 0, axis);
    return b_.status().ok();
  }
  return false;
}

// False if it has to wait.
bool Unroller::Visit(int id) {
  Node node = body_.nodes[id];
  Operands operands;
  for (Value& operand : node.operands)
    operand = operands.emplace_back(of_[operand]).value;
  const auto count = [&](Kind kind) {
    return std::ranges::count(operands, kind, &Unrolled::kind);
  };
  if (count(Kind::kWaiting) > 0) return false;
  b_.set_default_name(node.name);
  const auto varying = std::ssize(operands) - count(Kind::kSame);
  const bool grows = SymbolsOf(node).contains(kPastSymbol);
  Unrolled& result = of_[{id}];
  if (!node.regions.empty() || node.Is<Opaque>()) {
    Refuse(node);
  } else if (node.Is<Attention>() && varying > 0) {
    result = {Kind::kEach, Attend(body_.nodes[id], operands)};
  } else if (node.Is<LinearAttention>() && varying > 0) {
    Recur(id, operands);
  } else if (count(Kind::kFirst) + count(Kind::kLast) > 0) {
    result = LayOutState(node, operands[0]);
  } else if (count(Kind::kPast) > 0) {
    result = Append(id, operands);
  } else if (node.Is<Size>() && grows) {
    result = {Kind::kEach, Positions(node.As<Size>()->value)};
  } else if (TakesOwnEntry(body_.nodes[id])) {
    result = {Kind::kEach, OwnEntries(operands[0], node.As<Slice>()->axis)};
  } else if (grows || count(Kind::kHistory) > 0) {
    result = count(Kind::kEach) > 0 ? Unrolled{Kind::kHistory, Refuse(node)}
                                    : OnHistory(id, node, operands);
  } else if (varying > 0) {
    std::vector<bool> differ;
    differ.reserve(operands.size());
    for (const Unrolled& x : operands) differ.push_back(x.kind == Kind::kEach);
    const std::optional<Value> each = OnEach(id, node, differ);
    result = {Kind::kEach, each ? *each : Refuse(node)};
  } else {
    for (const Value same : b_.AddNode(std::move(node)))
      of_[{id, same.index}] = {Kind::kSame, same};
  }
  return true;
}

// Of a table by position, or of a history.
bool Unroller::TakesOwnEntry(const Node& node) {
  const auto* op = node.As<Slice>();
  if (op == nullptr || op->start != past_ || op->length != 1) return false;
  const Unrolled& from = of_[node.operands[0]];
  return from.kind == Kind::kSame ||
         (from.kind == Kind::kHistory &&
          from.stride ==
              StrideOfAxis(body_.type(node.operands[0]).shape, op->axis));
}

Unroller::Unrolled Unroller::LayOutState(const Node& node, Unrolled state) {
  std::optional<View> view;
  if (node.Is<Cast>() && IsFloat(node.types[0].dtype)) view = state.state;
  if (node.Is<Reshape>() || node.Is<Transpose>())
    view = state.state.After(node);
  state.value = view ? b_.Add(node.op, node.operands) : Refuse(node);
  state.state = view.value_or(View{});
  return state;
}

bool Unroller::HasRowsFirst(const View& state) const {
  return state.shape[0] == body_.type(real_).shape[0] &&
         state.shape[0] * state.strides[0] == ElementCount(state.shape);
}

void Unroller::Recur(int id, const Operands& given) {
  const Node& node = body_.nodes[id];
  const LinearAttention& op = *node.As<LinearAttention>();
  if (!op.is_recurrence() || node.types[0].shape[2] != 1 ||
      given.back().kind != Kind::kFirst ||
      !threaded_.insert(given.back().state.buffer).second ||
      (real_.valid() && !HasRowsFirst(given.back().state))) {
    Refuse(node);
    return;
  }
  std::vector<Value> operands;
  for (size_t i = 0; i < op.state_operand(); ++i) {
    Shape all = body_.type(node.operands[i]).shape;
    all.insert(all.begin(), new_);
    const Value x = given[i].kind == Kind::kEach ? given[i].value
                    : given[i].kind == Kind::kSame
                        ? b_.Add(Broadcast{all}, {given[i].value})
                        : Refuse(node);
    const bool narrows = narrow_ && b_.type(x).dtype == DType::kF32 &&
                         i < LinearAttention::kDecayOperand;
    // A state of zeros stays so without keys and values.
    const Value real = i == 1 || i == 2 ? OfRealTokens(x, node) : x;
    operands.push_back(
        axis_.Into(narrows ? b_.CastTo(real, DType::kBF16) : real, 2));
  }
  operands.push_back(given.back().value);
  std::vector<Value> results = b_.AddNode({op, operands});
  results.resize(2);
  of_[{id}] = {Kind::kEach,
               b_.CastTo(axis_.OutOf(results[0], 2), node.types[0].dtype)};
  of_[{id, 1}] = {Kind::kLast, results[1], {}, given.back().state};
}

absl::StatusOr<Graph> ForOneToken(const Graph& step) {
  GRAFT_ASSIGN_OR_RETURN(Graph graph,
                         SubstituteSymbols(step, {{kNewSymbol, 1}}));
  GRAFT_ASSIGN_OR_RETURN(graph, Simplify(graph));
  return WithAttentionOps(graph, [](const Node&) { return true; });
}

}  // namespace graft

// Linear attention with a state, as ONNX and ONNX Runtime have it, and the
// gates around it.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/regions.h"
#include "graft/ir/decompose.h"

namespace graft::onnx {
namespace {

// Each is [batch, tokens, heads, width], or invalid. A key's heads, and a
// query's if they are fewer, each serve neighbouring heads of the state.
struct StateOperands {
  Formula query;
  Formula key;
  Formula value;
  Formula decay;  // Its logarithm, with a width of 1 or the key's.
  Formula beta;   // It may have one head.
};

struct Scanned {
  Formula output;  // [batch, tokens, heads, dv]
  Formula state;
  Formula states;  // After each token, if they were asked for.
};

// [batch, heads, ...] with each head as often as makes `count`.
Formula Repeated(NodeContext& c, const Formula& x, const Dim& count) {
  return x.Like(ForEachHead(c.builder(), HeadOrder::kGrouped, x, count));
}

// The op's operands but the state. It has a state for each head of its output.
std::vector<Value> OperandsOf(NodeContext& c, const StateOperands& x,
                              const Dim& outputs) {
  const Dim batch = x.query.extent(0);
  const Dim tokens = x.query.extent(1);
  const DType dtype = x.query.dtype();
  const auto by_head = [&](const Formula& part, DType type) {
    return part.Like(c.Fit(c.Fit(part, 0, batch), 1, tokens))
        .As(type)
        .Moved(2, 1);
  };
  const auto gate = [&](const Formula& part) {
    return Repeated(c, by_head(part, AtLeastF32(dtype)), outputs);
  };
  std::vector<Value> operands = {by_head(x.query, dtype), by_head(x.key, dtype),
                                 Repeated(c, by_head(x.value, dtype), outputs)};
  if (x.decay.valid()) operands.push_back(gate(x.decay));
  if (x.beta.valid())
    operands.push_back(gate(x.beta).Reshaped({batch, outputs, tokens}));
  return operands;
}

// The state after each token, as [batch, tokens, heads, dk, dv].
absl::StatusOr<Formula> StatesOf(NodeContext& c, const LinearAttention& op,
                                 const std::vector<Value>& operands) {
  const Dim tokens = c.extent(operands[0], 2);
  const auto body = [&](RegionWriter& writer, const Dim& index,
                        const std::vector<Value>& carried) {
    NodeContext& in = writer.context();
    std::vector<Value> token;
    for (const Value part : std::span(operands).first(op.state_operand()))
      token.push_back(Formula(in, writer.Capture(part)).Part(2, index, 1));
    token.push_back(carried[0]);
    const Value next = in.builder().AddNode({op, token}).back();
    return Yield{{next}, {in.WithAxis(next, 0)}};
  };
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<Value> results,
      AddLoop(c, Formula::OfSize(c, tokens), {}, {operands.back()}, body));
  return Formula(c, c.Fit(results[1], 0, tokens)).Moved(0, 1);
}

absl::Status CheckRule(NodeContext& c, const StateOperands& x) {
  GRAFT_ASSIGN_OR_RETURN(
      const std::string rule,
      c.Choice("update_rule", {"gated_delta", "linear", "gated", "delta"}));
  for (const auto& [name, needed, given] :
       {std::tuple("decay", rule.starts_with("gated"), x.decay.valid()),
        {"beta", rule.ends_with("delta"), x.beta.valid()}}) {
    if (needed != given) {
      return InvalidArgument("update_rule {} {} {}", rule,
                             needed ? "needs a" : "takes no", name);
    }
  }
  return absl::OkStatus();
}

// `past` is [batch, heads, dk, dv], or invalid for zeros.
absl::StatusOr<Scanned> Scan(NodeContext& c, const StateOperands& x, Value past,
                             bool keeps_states) {
  GRAFT_RETURN_IF_ERROR(CheckRule(c, x));
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const Dim heads = x.value.extent(2);
  const Shape shape = {x.query.extent(0), heads, x.key.extent(3),
                       x.value.extent(3)};
  if (!ConstantExtents({heads, shape[2], x.query.extent(2), x.key.extent(2)}))
    return Unimplemented("the heads and their width must be constant");
  const int64_t outputs = std::max(heads.offset(), x.query.extent(2).offset());
  for (const auto& [part, count] :
       {std::pair(&x.query, outputs), {&x.key, heads.offset()}}) {
    const int64_t own = part->extent(2).offset();
    if (own < 1 || heads == 0 || count % own != 0 ||
        outputs % heads.offset() != 0)
      return InvalidArgument("{} heads do not share out {}", own,
                             heads.offset());
  }
  const double stated = c.Float("scale", 0);
  const LinearAttention op{
      .update_rule = RuleWith(x.decay.valid(), x.beta.valid()),
      .scale = stated != 0 ? stated : 1 / std::sqrt(shape[2].offset())};
  const Formula state(c, past.valid() ? c.Expect(past, shape, "the past state")
                                      : c.Filled({DType::kF32, shape}, 0));
  std::vector<Value> operands = OperandsOf(c, x, outputs);
  operands.push_back(Repeated(c, state.As(DType::kF32), outputs));
  const std::vector<Value> results = c.builder().AddNode({op, operands});
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  const auto distinct = [&](Value copies, int64_t axis) {
    return state.Like(c.builder().Add(
        Slice{axis, 0, heads, outputs / heads.offset()}, {copies}));
  };
  Scanned scanned{state.Like(results[0]).Moved(1, 2), distinct(results[1], 1),
                  state.Like(Value{})};
  if (keeps_states) {
    GRAFT_ASSIGN_OR_RETURN(const Formula states, StatesOf(c, op, operands));
    scanned.states = distinct(states, 2);
  }
  return scanned;
}

Result LinearAttentionOp(NodeContext& c) {
  enum : uint8_t { kPast = 3, kDecay, kBeta, kInputs };
  GRAFT_RETURN_IF_ERROR(
      c.AllowOnly({"chunk_size", "kv_num_heads", "q_num_heads", "scale",
                   "state_window", "update_rule", "v_num_heads"},
                  kInputs));
  if (c.Flag("state_window"))
    return Unimplemented("state_window is not supported");
  const int64_t queries = c.Int("q_num_heads", 0);
  const int64_t heads =
      c.Int(c.Flag("v_num_heads") ? "v_num_heads" : "kv_num_heads", 0);
  for (const int64_t count : {queries, heads}) {
    if (!Range{1, kMaxSymbolValue}.Contains(count))
      return InvalidArgument("{} is no number of heads", count);
  }
  const auto split = [&](size_t input, const Dim& count) {
    const Formula x = Formula::Input(c, input);
    if (!x.valid()) return x;
    return x.Reshaped({x.extent(0), x.extent(1), count,
                       FloorDiv(x.extent(2), Max(count, 1))});
  };
  const Formula query = split(0, queries);
  const Dim keys = FloorDiv(c.extent(c.input(1), 2), Max(query.extent(3), 1));
  const bool shares_beta = c.has(kBeta) && c.extent(c.input(kBeta), 2) == 1;
  const StateOperands x{query, split(1, keys), split(2, heads),
                        split(kDecay, heads),
                        split(kBeta, shares_beta ? 1 : heads)};
  if (x.beta.valid() && x.beta.extent(3) != 1)
    return InvalidArgument("beta has more than one number for a head");
  GRAFT_ASSIGN_OR_RETURN(const Scanned y,
                         Scan(c, x, c.input(kPast), c.wants(2)));
  const DType kept = c.dtype(c.input(c.has(kPast) ? kPast : 0));
  c.further_outputs() = {y.state.As(kept)};
  if (c.wants(2)) c.further_outputs().push_back(y.states.As(kept));
  return Value(y.output.As(c.dtype(c.input(0)))
                   .Reshaped({query.extent(0), query.extent(1),
                              y.output.extent(2) * y.output.extent(3)}));
}

Formula Softplus(NodeContext& c, const Formula& x) {
  return x.Like(LowerWith(c, "Softplus", {x}, {}));
}

// Its state is transposed, and it may work out its own gates.
Result GatedDeltaNet(NodeContext& c) {
  enum : uint8_t {
    kStarts = 3,
    kDecay,
    kBeta,
    kPast,
    kLogRate,
    kBias,
    kInputs
  };
  GRAFT_RETURN_IF_ERROR(c.AllowOnly(
      {"beta_activation", "chunk_size", "gate_activation", "gate_lower_bound",
       "qk_l2_norm", "scale", "state_update_capacity", "update_rule"},
      kInputs));
  if (c.has(kStarts) || c.Flag("state_update_capacity") || !c.has(1) ||
      !c.has(2)) {
    return Unimplemented(
        "cu_seqlens, state updates, and keys that are packed with the queries "
        "are not supported");
  }
  GRAFT_ASSIGN_OR_RETURN(
      const std::string gate,
      c.Choice("gate_activation",
               {"none", "softplus", "qwen", "sigmoid", "kda"}));
  GRAFT_ASSIGN_OR_RETURN(const std::string rate,
                         c.Choice("beta_activation", {"none", "sigmoid"}));
  const bool flat = c.rank(c.input(0)) == 3;
  if (flat && !c.has(kPast))
    return InvalidArgument("packed tokens need an initial_state");
  const Dim batch = c.extent(c.input(flat ? kPast : 0), 0);
  const Dim tokens = flat ? FloorDiv(c.extent(c.input(0), 0), Max(batch, 1))
                          : c.extent(c.input(0), 1);
  const auto by_head = [&](size_t input) {
    const Formula x = Formula::Input(c, input);
    if (!x.valid()) return x;
    const int64_t axis = flat ? 1 : 2;
    return x.As(input < kDecay ? x.dtype() : DType::kF32)
        .Reshaped({batch, tokens, x.extent(axis), x.extent(axis + 1)});
  };
  StateOperands x{by_head(0), by_head(1), by_head(2), by_head(kDecay),
                  by_head(kBeta)};
  const bool bounded = gate == "sigmoid" || gate == "kda";
  const double epsilon = bounded ? 1e-6 : 1e-12;
  for (Formula* part : {&x.query, &x.key}) {
    if (!c.Flag("qk_l2_norm")) break;
    const Formula wide = part->As(DType::kF32);
    const Formula squares(c, c.Reduced(wide * wide, Reduction::kSum, {3}));
    *part = (wide / (squares + epsilon).Apply(Fn::kSqrt)).As(part->dtype());
  }
  if (rate == "sigmoid" && x.beta.valid()) x.beta = x.beta.Apply(Fn::kSigmoid);
  if (gate != "none" && x.decay.valid()) {
    if (!c.has(kLogRate) || !c.has(kBias))
      return InvalidArgument("gate_activation {} needs a_log and dt_bias",
                             gate);
    const auto of_heads = [&](size_t input) {
      const Formula numbers = Formula::Input(c, input);
      const Dim heads = x.value.extent(2);
      return numbers.Reshaped(
          {heads, FloorDiv(ElementCount(numbers.shape()), Max(heads, 1))});
    };
    const Formula speed = of_heads(kLogRate).Apply(Fn::kExp);
    const Formula raw = x.decay + of_heads(kBias);
    x.decay = bounded ? c.Float("gate_lower_bound", -5) *
                            (speed * raw).Apply(Fn::kSigmoid)
                      : 0 - speed * Softplus(c, raw);
  }
  const Value past = c.has(kPast) ? c.MoveAxis(c.input(kPast), 3, 2) : Value{};
  GRAFT_ASSIGN_OR_RETURN(const Scanned y, Scan(c, x, past, false));
  c.further_outputs() = {y.state.Moved(3, 2)};
  if (c.wants(2))
    c.further_outputs().push_back(c.Filled({DType::kF32, {batch, 0}}, 0));
  return Value(y.output.As(c.dtype(c.input(0))).Reshaped(c.shape(c.input(2))));
}

Result LinearAttentionGate(NodeContext& c) {
  const DType dtype = c.dtype(c.input(0));
  if (c.wants(1)) {
    if (!c.has(3)) return InvalidArgument("input 3 is missing");
    c.further_outputs() = {Formula::Input(c, 3).Apply(Fn::kSigmoid)};
  }
  return Value((Softplus(c, Formula::WideInput(c, 0) + c.input(1)) * c.input(2))
                   .As(dtype));
}

Result GatedRmsNorm(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const std::string activation,
                         c.Choice("activation", {"silu", "swish", "sigmoid"}));
  const Formula gain = Formula::WideInput(c, 1);
  const Shape shape = c.shape(c.input(0));
  if (shape.empty()) return InvalidArgument("input 0 is a scalar");
  Shape rows = shape;
  rows.back() = FloorDiv(shape.back(), Max(gain.extent(0), 1));
  rows.push_back(gain.extent(0));
  const Formula x = Formula::WideInput(c, 0).Reshaped(rows);
  const Formula mean(c,
                     c.Reduced(x * x, Reduction::kMean, {std::ssize(shape)}));
  const Formula normed =
      x / (mean + c.Float("epsilon", 1e-5)).Apply(Fn::kSqrt) * gain;
  const Formula z = Formula::WideInput(c, 2);
  const Formula share = z.Apply(Fn::kSigmoid);
  return Value(
      (normed.Reshaped(shape) * (activation == "sigmoid" ? share : z * share))
          .As(c.dtype(c.input(0))));
}

}  // namespace

Lowerings LinearAttentionLowerings() {
  return {{"LinearAttention", {3, LinearAttentionOp}},
          {"com.microsoft.GatedDeltaNet", {1, GatedDeltaNet}},
          {"com.microsoft.GatedRMSNorm", {3, GatedRmsNorm}},
          {"com.microsoft.LinearAttention", {3, LinearAttentionOp}},
          {"com.microsoft.LinearAttentionGate", {3, LinearAttentionGate}}};
}

}  // namespace graft::onnx

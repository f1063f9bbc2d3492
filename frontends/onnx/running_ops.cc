#include "graft/frontends/onnx/running_ops.h"

#include "graft/frontends/onnx/formula.h"

namespace graft::onnx {
namespace {

// Each round doubles the number of elements that an entry covers.
template <class Join>
Value Running(NodeContext& c, Value given, int64_t axis, Join join) {
  Formula x(c, c.Widened(given));
  const Dim extent = x.extent(axis);
  const int64_t longest =
      std::min(extent.Bounds(c.solver().ranges()).max, int64_t{1} << 40);
  for (int64_t covered = 1; covered < longest; covered *= 2) {
    const Formula before =
        (Formula::Count(c, extent) - Dim(covered)).Apply(Fn::kMax, 0);
    x = join(x.At(axis, before), x)
            .If(Formula::Along(c, x.shape(), axis) >= Dim(covered), x);
  }
  return x.As(c.dtype(given));
}

Result LogCumSumExp(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("axis", 0), c.rank(c.input(0))));
  return Running(c, c.input(0), axis, [&](Formula x, Formula y) {
    const Formula most = x.Apply(Fn::kMax, y);
    // Equal infinities have no difference.
    const Formula gap =
        (x.Apply(Fn::kMin, y) - most).If(x.Apply(Fn::kNe, y), 0);
    return most + c.Log1p(gap.Apply(Fn::kExp));
  });
}

template <Fn kFn>
Value CumulateAlong(NodeContext& c, Value x, int64_t axis) {
  Builder& b = c.builder();
  const auto turn = [&](Value value) {
    return c.Flag("reverse") ? c.Reversed(value, axis) : value;
  };
  Value totals = kFn == Fn::kAdd ? b.Add(CumSum{axis}, {turn(x)})
                                 : RunningProduct(c, turn(x), axis);
  if (c.Flag("exclusive")) {
    const Value identity = b.Scalar(c.dtype(x), kFn == Fn::kAdd ? 0 : 1);
    totals = c.Part(c.Padded(totals, axis, 1, 0, identity), axis, 0,
                    c.extent(x, axis));
  }
  return turn(totals);
}

// An axis that comes from data picks among the results for all axes.
template <Fn kFn>
Result Cumulate(NodeContext& c) {
  Builder& b = c.builder();
  const Value x = c.input(0);
  if (const std::optional<Dim> given = c.AsSize(c.input(1));
      given && given->is_constant()) {
    GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                           ToAxis(given->offset(), c.rank(x)));
    return CumulateAlong<kFn>(c, x, axis);
  }
  std::vector<Value> all;
  for (const int64_t axis : AxesFrom(0, c.rank(x)))
    all.push_back(c.WithAxis(CumulateAlong<kFn>(c, x, axis), 0));
  return b.Add(Gather{0, true},
               {b.Add(Concat{0}, all), b.ReshapeTo(c.input(1), {})});
}

}  // namespace

Value RunningProduct(NodeContext& c, Value x, int64_t axis) {
  return Running(c, x, axis, [](Formula a, Formula b) { return a * b; });
}

Lowerings RunningLowerings() {
  return {
      {"CumProd", {2, Cumulate<Fn::kMul>}},
      {"CumSum", {2, Cumulate<Fn::kAdd>}},
      {"LogCumSumExp", {1, LogCumSumExp}},
  };
}

}  // namespace graft::onnx

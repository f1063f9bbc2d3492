#include "graft/tests/support/every_op.h"

#include "graft/ir/builder.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

Graph EveryFunction(DType dtype) {
  Builder b;
  const Shape shape = {Dim::Symbol("rows"), 37};
  const std::vector<Value> inputs = {b.Input("c", {DType::kBool, shape}),
                                     b.Input("x", {dtype, shape}),
                                     b.Input("y", {dtype, {37}})};
  std::vector<std::pair<std::string, Value>> outputs;
  for (const char* name : EnumNames(Fn{})) {
    const Fn fn = EnumFromName<Fn>(name).value_or(Fn{});
    const auto first = inputs.begin() + (fn == Fn::kSelect ? 0 : 1);
    const std::vector<Value> operands(first, first + Arity(fn));
    if (InferTypes(Elementwise{fn}, b.region().types(operands)).ok())
      outputs.emplace_back(name, b.Apply(fn, operands));
  }
  return Must(b.Finish(outputs));
}

Graph EveryCast(DType dtype) {
  Builder b;
  const Value x = b.Input("x", {dtype, {Dim::Symbol("rows"), 37}});
  std::vector<std::pair<std::string, Value>> outputs;
  for (const char* name : EnumNames(DType{}))
    outputs.emplace_back(
        name, b.CastTo(x, EnumFromName<DType>(name).value_or(dtype)));
  return Must(b.Finish(outputs));
}

Graph EveryStructuralOp(DType dtype) {
  const std::string softmax = IsFloat(dtype) ? "softmax" : "cumsum";
  return ParseGraph(Replaced(Replaced(R"(
    symbol rows in [2, 1000]
    graph(%x: T[rows,6,40], %w: T[40,24], %long: T[2,5000], %i: i32[rows,1], %j: i64[3]) {
      %turned = transpose(%x) {order=[2,0,1]}
      %flat = reshape(%turned) {shape=[8,30*rows]}
      %tail = slice(%x) {axis=0, start=rows - 2, length=2}
      %back = slice(%x) {axis=2, start=38, length=13, step=-3}
      %wide = broadcast(%w) {shape=[rows,40,24]}
      %joined = concat(%x, %tail, %x) {axis=0}
      %count = size() {value=floordiv(rows, 2) + min(rows, 4)}
      %steps = iota() {length=2*rows + 1}
      %taken = gather(%x, %j) {axis=2, wrap=true}
      %picked = gather(%w, %i, %j) {axis=0, wrap=true}
      %best = topk(%x) {axis=1, count=4}
      %few = topk(%long) {axis=1, count=3}
      %some = slice(%x) {axis=1, start=1, length=4}
      %put = scatter(%x, %best, %some) {axis=1}
      %same = reshape(%i) {shape=[rows,1,1]}
      %spread = broadcast(%same) {shape=[rows,6,40]}
      %piled = scatter(%x, %spread, %x) {axis=2, kind=max}
      %raised = scatter(%x, %best, %some) {axis=1, kind=add}
      %sum = reduce(%x) {kind=sum, axis=1}
      %mean = reduce(%x) {kind=mean, axis=2}
      %most = reduce(%long) {kind=max, axis=1}
      %least = reduce(%x) {kind=min, axis=0}
      %where = reduce(%long) {kind=argmax, axis=1}
      %running = cumsum(%x) {axis=2}
      %soft = SOFTMAX(%x) {axis=1}
      %tall = matmul(%x, %w)
      %xt = transpose(%x) {order=[0,2,1]}
      %batched = matmul(%xt, %x)
      %outer = reshape(%x) {shape=[rows,1,6,40]}
      %crossed = matmul(%outer, %xt)
      %odd = slice(%w) {axis=0, start=1, length=13, step=2}
      %strided = matmul(%back, %odd)
      %row = slice(%w) {axis=0, start=5, length=1}
      %wt = transpose(%w) {order=[1,0]}
      %vector = matmul(%row, %wt)
      return %flat, %tail, %back, %wide, %joined, %count, %steps, %taken, %picked,
          %best, %few, %put, %piled, %raised, %sum, %mean, %most, %least,
          %where, %running, %soft, %tall, %batched, %crossed, %strided, %vector, %x, %sum as again
    })",
                                      "T[", std::string(Name(dtype)) + "["),
                             "SOFTMAX", softmax));
}

}  // namespace graft::test

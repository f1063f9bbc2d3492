#include "graft/tests/support/random_control.h"

#include "graft/ir/builder.h"

namespace graft::test {
namespace {

constexpr int64_t kWidth = 8;
constexpr int64_t kDice = 4;
constexpr int kDeepest = 3;

class ControlWriter {
 public:
  ControlWriter(Random& random, int& symbols, const Dim& rows, int depth)
      : random_(random), symbols_(symbols), depth_(depth) {
    made_ = {b_.Input("x", Rows(rows))};
    dice_ = b_.Input("dice", {DType::kI64, {kDice}});
  }

  // The last of a few more values.
  Value Write() {
    for (int64_t i = random_.Int(1, depth_ == 0 ? 5 : 2); i > 0; --i)
      made_.push_back(Next());
    return made_.back();
  }

  Value Any() { return made_[random_.Int(0, std::ssize(made_) - 1)]; }

  // From 0 to 9.
  Value Roll() {
    const Value die = b_.Add(Slice{0, random_.Int(0, kDice - 1), 1}, {dice_});
    return b_.Apply(Fn::kAbs, {b_.ReshapeTo(die, {})});
  }

  Builder& builder() { return b_; }

 private:
  static Type Rows(const Dim& rows) { return {DType::kF32, {rows, kWidth}}; }
  Dim Fresh() { return Dim::Symbol(fmt::format("s{}", symbols_++)); }
  Dim RowsOf(Value x) const { return b_.type(x).shape[0]; }

  Value Next() {
    const Value x = made_.back();
    switch (random_.Int(0, depth_ == kDeepest ? 3 : 5)) {
      case 0:
        return b_.Apply(Fn::kSin, {b_.Apply(Fn::kAdd, x, 0.5)});
      case 1:
        return Front(b_.Add(Concat{0}, {Any(), x}));
      case 2:
        return Front(x);
      case 3:
        return Attend(x, Any());
      case 4:
        return Choose(x);
      default:
        return Repeat(x);
    }
  }

  Value Front(Value x) {
    const Dim count = Fresh();
    b_.Add(Measure{count},
           {b_.Apply(Fn::kMin, {Roll(), b_.Add(Size{RowsOf(x)})})});
    return b_.Add(Slice{0, 0, count}, {x});
  }

  Value Attend(Value queries, Value others) {
    const Value keys = b_.Add(Concat{0}, {others, queries});
    const Value scores = b_.Add(MatMul{}, {queries, b_.Permute(keys, {1, 0})});
    return b_.Add(MatMul{}, {b_.Add(Softmax{1}, {scores}), keys});
  }

  Value Choose(Value x) {
    Node node{If{{Rows(Fresh())}}, {b_.Apply(Fn::kLt, Roll(), 5), x, dice_}};
    for (int branch = 0; branch < 2; ++branch) {
      ControlWriter inner(random_, symbols_, RowsOf(x), depth_ + 1);
      node.regions.push_back(Must(inner.b_.FinishRegion({inner.Write()})));
    }
    return b_.AddNode(std::move(node))[0];
  }

  Value Repeat(Value x) {
    const Dim index = Fresh();
    ControlWriter inner(random_, symbols_, Fresh(), depth_ + 1);
    Builder& body = inner.b_;
    const Value next = inner.Write();
    const Value goes_on =
        random_.OneIn(2)
            ? body.Scalar(DType::kBool, 1)
            : body.Apply(Fn::kLt, {body.Add(Size{index * 4}), inner.Roll()});
    const std::vector<Value> results =
        b_.AddNode({Loop{index, 1, {Rows(Fresh()), Rows(Fresh())}},
                    {b_.Apply(Fn::kDiv, Roll(), 3),
                     b_.Apply(Fn::kGt, Roll(), 0), x, dice_},
                    "",
                    {Must(body.FinishRegion({goes_on, next, inner.Any()}))}});
    made_.push_back(results[0]);
    return results.at(random_.Int(0, 1));
  }

  Random& random_;
  int& symbols_;
  int depth_;
  Builder b_;
  std::vector<Value> made_;
  Value dice_;
};

}  // namespace

Graph RandomControlGraph(Random& random) {
  int symbols = 0;
  ControlWriter writer(random, symbols, Dim::Symbol("rows"), 0);
  const Value last = writer.Write();
  return Must(writer.builder().Finish({{"last", last}, {"any", writer.Any()}}));
}

}  // namespace graft::test

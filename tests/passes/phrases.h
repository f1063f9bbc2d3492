// The parts of attention, each in one of several spellings, chosen at random.
#pragma once

#include <numeric>

#include "graft/tests/passes/speller.h"

namespace graft::test {

class Phrases {
 public:
  explicit Phrases(Random& random) : random_(random) {}

 protected:
  static constexpr double kLowest = std::numeric_limits<float>::lowest();
  static constexpr DType kF32 = DType::kF32;

  Spelling Finish(Value output, Value second = {}) {
    std::vector<std::pair<std::string, Value>> outputs = {{"o", output}};
    if (second.valid()) outputs.emplace_back("second", second);
    result_.graph = Must(b_.Finish(outputs));
    result_.sizes = {
        {"b", 2}, {"n", random_.Int(1, 4)}, {"p", random_.Int(0, 3)}};
    result_.causal = result_.causal && !queries_.is_constant();
    if (!result_.causal) result_.window = 0;
    return result_;
  }

  Dim SizeOf(const char* symbol, int64_t least) {
    return random_.OneIn(3) ? random_.Int(least, 3) : Dim::Symbol(symbol);
  }
  Shape PerKey(const Dim& width) const {
    return {batch_, kv_heads_, keys_, width};
  }
  Value Number(double x) { return b_.Scalar(kF32, x); }
  Value Not(Value x) { return b_.Apply(Fn::kNot, {x}); }
  Value Turned(Value x) { return b_.Permute(x, {0, 1, 3, 2}); }
  Value Sum(Value x, int64_t axis) {
    return b_.Add(Reduce{Reduction::kSum, axis}, {x});
  }
  Value Highest(Value x) { return b_.Add(Reduce{Reduction::kMax, 3}, {x}); }
  Value Exp(Value x) { return b_.Apply(Fn::kExp, {x}); }

  // In either order, if that makes no difference.
  Value Apply(Fn fn, Value x, Value y) {
    if (fn != Fn::kSub && fn != Fn::kDiv && random_.OneIn(2)) std::swap(x, y);
    return b_.Apply(fn, {x, y});
  }

  Value Where(Value keep, Value x, Value otherwise) {
    return random_.OneIn(2) ? b_.Apply(Fn::kSelect, {keep, x, otherwise})
                            : b_.Apply(Fn::kSelect, {Not(keep), otherwise, x});
  }

  Value Zeroed(Value x, Value keep) {
    return random_.OneIn(2) ? Where(keep, x, Number(0))
                            : Apply(Fn::kMul, x, b_.CastTo(keep, kF32));
  }

  Value Divided(Value x, Value total) {
    if (random_.OneIn(2)) return Apply(Fn::kDiv, x, total);
    return Apply(Fn::kMul, x, Apply(Fn::kDiv, Number(1), total));
  }

  // An input that is kept with its axes in any order.
  Value Stored(const std::string& name, const Shape& shape,
               DType dtype = kF32) {
    Extents order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_.engine());
    Shape stored(shape.size());
    for (size_t axis = 0; axis < shape.size(); ++axis)
      stored[order[axis]] = shape[axis];
    return b_.Permute(b_.Input(name, {dtype, stored}), order);
  }

  Value Scaled(Value x) {
    return random_.OneIn(2)
               ? x
               : b_.Apply(random_.Pick({Fn::kMul, Fn::kDiv}), x, -1.5);
  }

  Value Repeated(Value x) {
    const Shape from = b_.type(x).shape;
    Extents picks(heads_);
    for (int64_t head = 0; head < heads_; ++head)
      picks[head] = tiled_ ? head % kv_heads_ : head / (heads_ / kv_heads_);
    if (random_.OneIn(4))
      return b_.Add(Gather{1}, {x, b_.Add(Constant{Tensor::FromInts(
                                       DType::kI64, {heads_}, picks)})});
    if (tiled_ && random_.OneIn(3))
      return b_.Add(Concat{1}, std::vector(heads_ / kv_heads_, x));
    if (random_.OneIn(4)) {
      std::vector<Value> parts;
      for (const int64_t head : picks)
        parts.push_back(b_.Add(Slice{1, head, 1}, {x}));
      return b_.Add(Concat{1}, parts);
    }
    Shape split = from;
    const int64_t axis = tiled_ ? 1 : 2;
    split.insert(split.begin() + axis, 1);
    x = b_.ReshapeTo(x, split);
    split[axis] = heads_ / kv_heads_;
    return b_.ReshapeTo(b_.Add(Broadcast{split}, {x}),
                        {from[0], heads_, from[2], from[3]});
  }

  Value Product(Value left, Value right) {
    const Shape l = b_.type(left).shape;
    const Shape r = b_.type(right).shape;
    const Shape shape = {l[0], l[1], l[2], r[3]};
    switch (random_.Int(0, 3)) {
      case 0:
        return b_.Add(MatMul{}, {left, right});
      case 1:
        return Turned(b_.Add(MatMul{}, {Turned(right), Turned(left)}));
      case 2:
        return b_.ReshapeTo(
            b_.Add(MatMul{}, {b_.ReshapeTo(left, {l[0] * l[1], l[2], l[3]}),
                              b_.ReshapeTo(right, {r[0] * r[1], r[2], r[3]})}),
            shape);
      default:
        return b_.ReshapeTo(
            Sum(Apply(Fn::kMul, b_.ReshapeTo(left, {l[0], l[1], l[2], l[3], 1}),
                      b_.ReshapeTo(right, {r[0], r[1], 1, r[2], r[3]})),
                3),
            shape);
    }
  }

  Value Key() { return b_.Add(Iota{keys_}); }

  // Each query's position, plus `shift`.
  Value Position(int64_t shift) {
    const Value positions =
        random_.OneIn(2)
            ? b_.Add(Iota{queries_})
            : b_.Apply(Fn::kSub,
                       b_.Add(CumSum{0}, {b_.Add(Broadcast{{queries_}},
                                                 {b_.Scalar(DType::kI64, 1)})}),
                       1);
    return b_.ReshapeTo(Apply(Fn::kAdd, positions, b_.Add(Size{past_ + shift})),
                        {queries_, 1});
  }

  Value AtMost(Value x, Value y) {
    switch (random_.Int(0, 3)) {
      case 0:
        return b_.Apply(Fn::kLe, {x, y});
      case 1:
        return Not(b_.Apply(Fn::kLt, {y, x}));
      case 2:
        return b_.Apply(Fn::kGt, {b_.Apply(Fn::kAdd, y, 1), x});
      default:
        return b_.Apply(Fn::kGe, b_.CastTo(Apply(Fn::kSub, y, x), DType::kI64),
                        0);
    }
  }

  Value Both(Value x, Value y) {
    if (!x.valid()) return y;
    switch (random_.Int(0, 3)) {
      case 0:
        return Apply(Fn::kAnd, x, y);
      case 1:
        return Not(Apply(Fn::kOr, Not(x), Not(y)));
      case 2:
        return Where(x, y, b_.Scalar(DType::kBool, 0));
      default:
        return b_.CastTo(
            Apply(Fn::kMul, b_.CastTo(x, kF32), b_.CastTo(y, kF32)),
            DType::kBool);
    }
  }

  // A corner of a constant triangle.
  Value SlicedTriangle() {
    constexpr int64_t kSide = 8;
    Tensor triangle(DType::kBool, {kSide, kSide});
    for (int64_t i = 0; i < triangle.size(); ++i)
      triangle.SetInt(i, i % kSide <= i / kSide ? 1 : 0);
    const Value rows =
        b_.Add(Slice{0, past_, queries_}, {b_.Add(Constant{triangle})});
    return b_.Add(Slice{1, 0, keys_}, {rows});
  }

  Value Visible() {
    Value keep;
    result_.causal = random_.Int(0, 2) > 0;
    if (result_.causal)
      keep = random_.OneIn(4) ? SlicedTriangle() : AtMost(Key(), Position(0));
    if (random_.OneIn(3) && windows_.max > 0) {
      result_.window = random_.Int(windows_.min, windows_.max);
      Value near = AtMost(Position(1 - result_.window), Key());
      if (random_.OneIn(3))
        near = Apply(Fn::kOr, near, b_.Apply(Fn::kLt, Key(), 1));
      keep = Both(keep, near);
      // Few keys may all be near, or in the prefix.
      if (past_.is_constant()) result_.window = 0;
    }
    if (random_.OneIn(2))
      keep = Both(keep, Stored("padding", {batch_, 1, 1, keys_}, DType::kBool));
    if (random_.OneIn(6))
      keep = Both(keep,
                  b_.Apply(Fn::kLt, {Key(), Stored("length", {batch_, 1, 1, 1},
                                                   DType::kI64)}));
    return keep;
  }

  Value Modified(Value s) {
    if (random_.OneIn(4)) s = Scaled(b_.Apply(Fn::kTanh, {s}));
    if (random_.OneIn(6))
      s = Apply(Fn::kMul, s, Stored("temperature", {heads_, 1, 1}));
    if (random_.OneIn(4)) {
      Value distance = Apply(Fn::kSub, Key(), Position(random_.Int(0, 1)));
      if (random_.OneIn(2)) distance = b_.Apply(Fn::kAbs, {distance});
      Value penalty = b_.CastTo(distance, kF32);
      if (random_.OneIn(3)) penalty = b_.Apply(Fn::kSin, {penalty});
      const Value slopes =
          b_.Add(Constant{random_.Values(kF32, {heads_, 1, 1})});
      s = Apply(random_.Pick({Fn::kAdd, Fn::kSub}), s,
                Apply(Fn::kMul, slopes, penalty));
    }
    result_.linear_memory = !random_.OneIn(4);
    if (result_.linear_memory) return s;
    Shape shape = {batch_, heads_, queries_, keys_};
    for (Dim& extent : shape) extent = random_.OneIn(3) ? 1 : extent;
    return Apply(Fn::kAdd, s, Stored("bias", shape));
  }

  Value Masked(Value s, Value keep) {
    const double fill =
        random_.Pick({-kInfinity, -kInfinity, kLowest, kLowest, -1e4, -3.0});
    // A bias may be as low as a finite fill.
    if (fill > kLowest || (fill == kLowest && !result_.linear_memory))
      result_.causal = false;
    switch (random_.Int(0, fill == -kInfinity ? 2 : 3)) {
      case 0:
        return Where(keep, s, Number(fill));
      case 1:
        return Apply(Fn::kAdd, s, Where(keep, Number(0), Number(fill)));
      case 2:
        return fill == -kInfinity
                   ? Apply(Fn::kAdd, s,
                           b_.Apply(Fn::kLog, {b_.CastTo(keep, kF32)}))
                   : Apply(Fn::kMax,
                           Apply(Fn::kSub, s,
                                 Where(keep, Number(0), Number(kInfinity))),
                           Number(fill));
      default:
        return Apply(
            Fn::kAdd, s,
            Apply(Fn::kMul, Apply(Fn::kSub, Number(1), b_.CastTo(keep, kF32)),
                  Number(fill)));
    }
  }

  Value Normalised(Value s) {
    const Shape shape = b_.type(s).shape;
    if (random_.OneIn(4)) s = Apply(Fn::kSub, s, Highest(s));
    if (random_.OneIn(3)) return b_.Add(graft::Softmax{3}, {s});
    if (random_.OneIn(2)) return Turned(b_.Add(graft::Softmax{2}, {Turned(s)}));
    const Value rows =
        b_.ReshapeTo(s, {shape[0] * shape[1] * shape[2], shape[3]});
    return b_.ReshapeTo(b_.Add(graft::Softmax{1}, {rows}), shape);
  }

  Value WithSink(Value s) {
    const Value sink = Stored("sink", {heads_, 1, 1});
    if (random_.OneIn(3)) {
      const Value shift = Apply(Fn::kMax, Highest(s), sink);
      const Value e = Exp(Apply(Fn::kSub, s, shift));
      return Divided(
          e, Apply(Fn::kAdd, Sum(e, 3), Exp(Apply(Fn::kSub, sink, shift))));
    }
    const Value column =
        b_.Add(Broadcast{{batch_, heads_, queries_, 1}}, {sink});
    const bool first = random_.OneIn(2);
    const Value all =
        b_.Add(Concat{3}, {first ? column : s, first ? s : column});
    return b_.Add(Slice{3, first ? 1 : 0, keys_}, {Normalised(all)});
  }

  Value Guarded(Value p, Value s) {
    if (random_.OneIn(2))
      return Where(Not(b_.Apply(Fn::kIsNan, {p})), p, Number(0));
    if (random_.OneIn(2))
      return Where(b_.Apply(Fn::kNe, Highest(s), -kInfinity), p, Number(0));
    const Value visible =
        b_.CastTo(b_.Apply(Fn::kNe, s, -kInfinity), DType::kI32);
    return Where(b_.CastTo(Highest(visible), DType::kBool), p, Number(0));
  }

  Value Attended(Value s, Value v) {
    Value p;
    if (random_.OneIn(5)) {
      p = WithSink(s);
    } else if (random_.OneIn(2)) {
      p = random_.OneIn(2) ? Normalised(s) : Guarded(Normalised(s), s);
    } else {
      const Value shifted =
          random_.OneIn(3) ? s : Apply(Fn::kSub, s, Highest(s));
      const Value e = Exp(shifted);
      if (random_.OneIn(3)) return Divided(Product(e, v), Sum(e, 3));
      p = shifted == s || random_.OneIn(2)
              ? Divided(e, Sum(e, 3))
              : Exp(Apply(Fn::kSub, shifted, b_.Apply(Fn::kLog, {Sum(e, 3)})));
    }
    if (random_.OneIn(6))
      p = Apply(Fn::kMul, Scaled(p), Stored("head_mask", {heads_, 1, 1}));
    if (random_.OneIn(8))
      p = Zeroed(p, Stored("late", {batch_, 1, 1, keys_}, DType::kBool));
    return Product(p, v);
  }

  Random& random_;
  Builder b_;
  Spelling result_;
  Dim batch_ = SizeOf("b", 1);
  Dim queries_ = SizeOf("n", 1);
  Dim past_ = SizeOf("p", 0);
  Dim keys_ = past_ + queries_;
  Dim width_ = random_.Int(1, 3);
  int64_t kv_heads_ = random_.Int(1, 3);
  int64_t heads_ = kv_heads_ * random_.Int(1, 2);
  Range windows_ = {1, 2};
  bool tiled_ = random_.OneIn(2);
};

}  // namespace graft::test

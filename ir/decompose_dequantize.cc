// The dequantize op in primitives. All panels of all matrices are one axis.
#include "graft/ir/decompose.h"
#include "graft/ir/support/arithmetic.h"

namespace graft {
namespace {

class Unpacker {
 public:
  Unpacker(Builder& builder, const Dequantize& op,
           std::span<const Value> operands)
      : b_(builder), op_(op), operands_(operands) {
    const Shape& shape = b_.type(operands[0]).shape;
    const auto own = shape.end() - kCodeAxes;
    leading_ = {shape.begin(), own};
    padded_rows_ = own[0] * own[3];
    panels_ = ElementCount(leading_) * own[0];
    chunks_ = own[1];
    bits_ = static_cast<int>(own[2].offset());
    width_ = own[3];
  }

  Value Build() {
    Value x = Values();
    if (op_.zero != 0) x = b_.Apply(Fn::kSub, x, static_cast<double>(op_.zero));
    x = With(x, Fn::kSub, Spread(GroupInput::kZeros));
    x = With(x, Fn::kMul,
             With(Spread(GroupInput::kScales), Fn::kMul,
                  Spread(GroupInput::kOuterScales)));
    x = With(x, Fn::kSub,
             With(Spread(GroupInput::kMinima), Fn::kMul,
                  Spread(GroupInput::kOuterMinima)));
    Shape shape = leading_;
    shape.insert(shape.end(), {padded_rows_, op_.depth});
    return First(b_.ReshapeTo(b_.CastTo(x, op_.to), shape),
                 std::ssize(leading_), op_.rows);
  }

 private:
  Value With(Value a, Fn fn, Value b) {
    return a.valid() && b.valid() ? b_.Apply(fn, {a, b}) : a.valid() ? a : b;
  }

  Value First(Value x, int64_t axis, int64_t count) {
    return !x.valid() || b_.type(x).shape[axis] == count
               ? x
               : b_.Add(Slice{axis, 0, count}, {x});
  }

  // As u8[panels, width, chunks * 32].
  Value Plane(int first_line, int bits) {
    Value x =
        b_.ReshapeTo(operands_[0], {panels_, chunks_, bits_, 1, width_, 4});
    if (bits != bits_) x = b_.Add(Slice{2, first_line, bits}, {x});
    x = b_.Permute(x, {0, 4, 1, 2, 3, 5});
    if (bits < 8) {
      Extents shifts;
      for (int shift = 0; shift < 8; shift += bits) shifts.push_back(shift);
      const Value by =
          b_.Add(Constant{Tensor::FromInts(DType::kU8, {8 / bits, 1}, shifts)});
      x = b_.Apply(Fn::kBitAnd, b_.Apply(Fn::kShr, {x, by}), (1 << bits) - 1);
    }
    return b_.ReshapeTo(x, {panels_, width_, chunks_ * kChunkCodes});
  }

  Value Values() {
    const int low = LowBits(bits_);
    Value codes = Plane(0, low);
    if (low < bits_) {
      codes =
          b_.Apply(Fn::kBitOr,
                   {codes, b_.Apply(Fn::kShl, Plane(low, bits_ - low), low)});
    }
    codes = First(codes, 2, op_.depth);
    if (op_.codebook == Codebook::kInteger)
      return b_.CastTo(codes, DType::kF32);
    Tensor table(DType::kF32, {int64_t{1} << bits_});
    for (int code = 0; code < table.size(); ++code)
      table.SetDouble(code, ValueOfCode(op_.codebook, code));
    return b_.Add(Gather{},
                  {b_.Add(Constant{table}), b_.CastTo(codes, DType::kI32)});
  }

  // With a number for each code; invalid if the op has no such input.
  Value Spread(GroupInput input) {
    const Value* given = op_.Find(input, operands_);
    if (given == nullptr) return {};
    const int64_t span = op_.SpanOf(input);
    const int64_t groups = CeilDiv(op_.depth, span);
    const Value x = b_.Permute(b_.ReshapeTo(b_.CastTo(*given, DType::kF32),
                                            {panels_, groups, width_, 1}),
                               {0, 2, 1, 3});
    if (groups == 1) return b_.ReshapeTo(x, {panels_, width_, 1});
    const Value all = b_.Add(Broadcast{{panels_, width_, groups, span}}, {x});
    return First(b_.ReshapeTo(all, {panels_, width_, groups * span}), 2,
                 op_.depth);
  }

  Builder& b_;
  const Dequantize& op_;
  std::span<const Value> operands_;
  Shape leading_;
  Dim padded_rows_;
  Dim panels_;
  Dim chunks_;
  Dim width_;
  int bits_ = 0;
};

}  // namespace

Value DecomposeDequantize(Builder& builder, const Dequantize& op,
                          std::span<const Value> operands) {
  return Unpacker(builder, op, operands).Build();
}

}  // namespace graft

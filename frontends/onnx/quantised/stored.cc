#include "graft/frontends/onnx/quantised/stored.h"

#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/value_types.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

using quantised::Affine;
using quantised::Field;

std::optional<Tensor> ConstantBehind(const Region& region, Value value) {
  const Node* node = &region.node(value);
  while (node->Is<Reshape>()) node = &region.node(node->operands[0]);
  const auto* constant = node->As<Constant>();
  return constant == nullptr ? std::nullopt : std::optional(constant->value);
}

// Numbers that serve a tensor of this shape.
absl::StatusOr<Field> FieldFor(const Stored& numbers, const Extents& shape,
                               Granularity granularity) {
  Extents grid(shape.size(), 1);
  Extents blocks = grid;
  if (Product(numbers.shape) != 1) {
    GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                           ToAxis(granularity.axis, shape.size()));
    if (granularity.block > 0) grid = shape;
    blocks[axis] = std::clamp<int64_t>(granularity.block, 1, kMaxSymbolValue);
    grid[axis] = CeilDiv(shape[axis], blocks[axis]);
    if (granularity.block > 0 ? numbers.shape != grid
                              : Product(numbers.shape) != shape[axis]) {
      return InvalidArgument("scales or zeros of [{}] do not fit [{}]",
                             Join(numbers.shape, ","), Join(shape, ","));
    }
  }
  return Field::Dense(numbers.data, numbers.type, grid, blocks);
}

// Nothing unless those of the three inputs that are there are constants.
absl::StatusOr<std::optional<Affine>> PackableOf(NodeContext& c, size_t codes,
                                                 std::optional<size_t> scale,
                                                 size_t zero,
                                                 Granularity granularity) {
  GRAFT_ASSIGN_OR_RETURN(const std::optional<Stored> x, StoredInput(c, codes));
  if (!x || x->shape.size() < 2) return std::nullopt;
  Affine affine{x->shape, x->AsField()};
  for (const auto& [input, field] :
       {std::pair(scale, &affine.scales), {zero, &affine.zeros}}) {
    if (!input || !c.has(*input)) continue;
    GRAFT_ASSIGN_OR_RETURN(const std::optional<Stored> numbers,
                           StoredInput(c, *input));
    if (!numbers) return std::nullopt;
    GRAFT_ASSIGN_OR_RETURN(*field, FieldFor(*numbers, x->shape, granularity));
  }
  return affine.IsPackable() ? std::optional(affine) : std::nullopt;
}

}  // namespace

absl::StatusOr<std::optional<Stored>> StoredInput(NodeContext& c,
                                                  size_t input) {
  if (!c.has(input)) return std::nullopt;
  const std::optional<Tensor> data =
      ConstantBehind(c.builder().region(), c.input(input));
  const pb::TypeProto* foreign = c.foreign(input);
  if (foreign == nullptr) {
    const std::optional<Extents> shape =
        ConstantExtents(c.shape(c.input(input)));
    if (!data || !shape || data->quantised() != nullptr) return std::nullopt;
    return Stored{*data, quantised::NumberType::Of(data->dtype()), *shape};
  }
  const auto type = NarrowType(foreign->tensor_type().elem_type());
  if (!data || !type) {
    return Unimplemented(
        "input {} is {}, which is {}", input, DescribeType(*foreign),
        type ? "supported only as an initializer" : "not supported");
  }
  Stored stored{*data, *type};
  Shape extents;
  for (const auto& dim : foreign->tensor_type().shape().dim())
    extents.push_back(stored.shape.emplace_back(dim.dim_value()));
  GRAFT_RETURN_IF_ERROR(
      InferTypes(Parameter{{DType::kF32, extents}}, {}).status());
  if (CeilDiv(Product(stored.shape) * type->bits, 8) <= data->byte_size())
    return stored;
  return InvalidArgument("input {} has only {} bytes for {} numbers of {} bits",
                         input, data->byte_size(), ToString(extents),
                         type->bits);
}

absl::StatusOr<Stored> ConstantInput(NodeContext& c, size_t input) {
  if (!c.has(input)) return InvalidArgument("input {} is missing", input);
  GRAFT_ASSIGN_OR_RETURN(std::optional<Stored> stored, StoredInput(c, input));
  if (!stored) return Unimplemented("input {} must be an initializer", input);
  return *std::move(stored);
}

Result PlainInput(NodeContext& c, size_t input) {
  if (c.foreign(input) == nullptr) return c.input(input);
  GRAFT_ASSIGN_OR_RETURN(const Stored stored, ConstantInput(c, input));
  return c.builder().Add(
      Constant{quantised::Widened(stored.AsField(), stored.shape)});
}

Result WeightsOf(NodeContext& c, const Affine& affine, DType dtype) {
  GRAFT_ASSIGN_OR_RETURN(Tensor weights, quantised::TensorOf(affine, dtype));
  for (const std::optional<Field>& field :
       {std::optional(affine.codes), affine.scales, affine.zeros,
        affine.outer_scales}) {
    if (field) c.tensors().NotePacked(field->data);
  }
  return c.builder().Add(Constant{std::move(weights)});
}

Result Aligned(NodeContext& c, Value numbers, Value x,
               Granularity granularity) {
  const Formula given(c, numbers);
  if (ElementCount(given.shape()) == 1) return Value(given.Reshaped({}));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(granularity.axis, c.rank(x)));
  Shape shape = c.shape(x);
  const Dim extent = shape[axis];
  if (granularity.block <= 0) {
    shape.assign(shape.size(), 1);
    shape[axis] = extent;
    return Value(
        given.Like(c.Expect(numbers, {extent}, "a scale or a zero point"))
            .Reshaped(shape));
  }
  const int64_t block = std::min(granularity.block, kMaxSymbolValue);
  shape[axis] = FloorDiv(extent + block - 1, block);
  return Value(given.Like(c.Expect(numbers, shape, "a scale or a zero point"))
                   .At(axis, Formula::Count(c, extent) / Dim(block)));
}

Result Dequantized(NodeContext& c, size_t codes, size_t scale, size_t zero,
                   Granularity granularity) {
  if (!c.has(codes) || !c.has(scale))
    return InvalidArgument("input {} is missing", c.has(codes) ? scale : codes);
  // Powers of two are the only scales without a type of their own.
  DType dtype =
      c.foreign(scale) != nullptr ? DType::kF32 : c.dtype(c.input(scale));
  if (const int64_t stated = c.Int("output_dtype", 0); stated != 0) {
    GRAFT_ASSIGN_OR_RETURN(dtype, ToDType(stated));
  }
  if (!IsArithmeticFloat(dtype))
    return InvalidArgument("cannot dequantise to {}", Name(dtype));
  GRAFT_ASSIGN_OR_RETURN(const std::optional<Affine> packable,
                         PackableOf(c, codes, scale, zero, granularity));
  if (packable) return WeightsOf(c, *packable, dtype);
  GRAFT_ASSIGN_OR_RETURN(const Value given, PlainInput(c, codes));
  Formula x = Formula(c, given).As(DType::kF32);
  for (const auto& [input, fn] :
       {std::pair(zero, Fn::kSub), {scale, Fn::kMul}}) {
    if (!c.has(input)) continue;
    GRAFT_ASSIGN_OR_RETURN(Value numbers, PlainInput(c, input));
    GRAFT_ASSIGN_OR_RETURN(
        numbers,
        Aligned(c, c.builder().CastTo(numbers, DType::kF32), x, granularity));
    x = x.Apply(fn, numbers);
  }
  return Value(x.As(dtype));
}

// A cast saturates.
Value Quantized(NodeContext& c, Value x, Value zero, DType to) {
  Formula y = Formula(c, IsInteger(to) ? LowerWith(c, "Round", {x}, {}) : x)
                  .As(DType::kF32);
  if (zero.valid()) y = y + y.Like(zero).As(DType::kF32);
  return y.As(to);
}

absl::StatusOr<std::optional<Value>> IntegerWeights(NodeContext& c,
                                                    size_t codes, size_t zero,
                                                    int64_t axis) {
  if (c.rank(c.input(codes)) != 2 || (c.has(zero) && c.rank(c.input(zero)) > 1))
    return std::nullopt;
  GRAFT_ASSIGN_OR_RETURN(const std::optional<Affine> packable,
                         PackableOf(c, codes, std::nullopt, zero, {1 - axis}));
  if (!packable || !packable->codes.type.is_integer() ||
      (packable->zeros && !packable->zeros->type.is_integer()))
    return std::nullopt;
  return WeightsOf(c, *packable, DType::kI32);
}

}  // namespace graft::onnx

// ONNX Runtime's products and lookups of weights that are quantised in blocks.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/quantised/stored.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

using quantised::Affine;
using quantised::Field;
using quantised::NumberType;

absl::StatusOr<int64_t> Positive(const NodeContext& c, const char* name,
                                 int64_t otherwise = 0) {
  const int64_t value = c.Int(name, otherwise);
  if (Range{1, kMaxSymbolValue}.Contains(value)) return value;
  return InvalidArgument("{} is {}, which is not a size", name, value);
}

absl::StatusOr<NumberType> StatedCodes(const NodeContext& c) {
  const int64_t bits = c.Int("bits", 4);
  if (bits == 2 || bits == 4 || bits == 8) return NumberType::Unsigned(bits);
  return Unimplemented("bits is {}, not 2, 4 or 8", bits);
}

// Numbers in row-major order, whose rows start at whole bytes. An input may
// have any shape, but no more or fewer of them.
absl::StatusOr<Field> Exactly(const Stored& stored, NumberType type,
                              const Extents& grid, const Extents& blocks,
                              std::string_view what) {
  const Dim bytes = ElementCount({grid.begin(), grid.end() - 1}) *
                    CeilDiv(grid.back() * type.bits, 8);
  if (bytes == stored.data.byte_size())
    return Field::Dense(stored.data, type, grid, blocks, /*aligned=*/true);
  return InvalidArgument("the {} are {}, not [{}] numbers of {} bits", what,
                         stored.data.type().ToString(), Join(grid, ","),
                         type.bits);
}

absl::StatusOr<Affine> NBitWeights(NodeContext& c, const Stored& codes) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t n, Positive(c, "N"));
  GRAFT_ASSIGN_OR_RETURN(const int64_t k, Positive(c, "K"));
  GRAFT_ASSIGN_OR_RETURN(const int64_t block, Positive(c, "block_size"));
  GRAFT_ASSIGN_OR_RETURN(const NumberType type, StatedCodes(c));
  GRAFT_ASSIGN_OR_RETURN(const Stored scales, ConstantInput(c, 2));
  constexpr int64_t kInt8Accuracy = 4;
  Affine affine{.shape = {n, k},
                .narrows = c.Int("accuracy_level", 0) == kInt8Accuracy};
  const Extents grid = {n, CeilDiv(k, block)};
  GRAFT_ASSIGN_OR_RETURN(
      affine.codes, Exactly(codes, type, {n, grid[1] * block}, {}, "codes"));
  GRAFT_ASSIGN_OR_RETURN(
      affine.scales, Exactly(scales, scales.type, grid, {1, block}, "scales"));
  if (c.has(3)) {
    GRAFT_ASSIGN_OR_RETURN(const Stored zeros, ConstantInput(c, 3));
    GRAFT_ASSIGN_OR_RETURN(
        affine.zeros,
        Exactly(zeros, zeros.type.is_integer() ? type : zeros.type, grid,
                {1, block}, "zero points"));
  } else {
    affine.zero = int64_t{1} << (type.bits - 1);
  }
  if (c.has(4)) {
    GRAFT_ASSIGN_OR_RETURN(const Stored groups, ConstantInput(c, 4));
    affine.groups = groups.data;
  }
  return affine;
}

Result MatMulNBits(NodeContext& c) {
  if (c.Flag("weight_prepacked")) {
    return Unimplemented(
        "weight_prepacked is a layout of one provider's own; export without "
        "it");
  }
  GRAFT_ASSIGN_OR_RETURN(const Stored codes, ConstantInput(c, 1));
  const Formula x = Formula::Input(c, 0);
  Shape shape = x.shape();
  if (shape.empty()) return InvalidArgument("input 0 is a scalar");
  GRAFT_ASSIGN_OR_RETURN(shape.back(), Positive(c, "N"));
  Formula y(c, c.Filled({x.dtype(), shape}, 0));
  // Empty codes stand for a product that is left out.
  if (codes.data.size() > 0) {
    GRAFT_ASSIGN_OR_RETURN(const Affine affine, NBitWeights(c, codes));
    GRAFT_ASSIGN_OR_RETURN(const Value weights,
                           WeightsOf(c, affine, x.dtype()));
    y = x.Like(LowerAs(c, "MatMul", {x, c.MoveAxis(weights, 0, 1)}));
  }
  return Value(c.has(5) ? y + c.input(5) : y);
}

Result GatherBlockQuantized(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const Stored codes, ConstantInput(c, 0));
  GRAFT_ASSIGN_OR_RETURN(const Stored scales, ConstantInput(c, 2));
  const size_t rank = codes.shape.size();
  GRAFT_ASSIGN_OR_RETURN(const int64_t picked,
                         ToAxis(c.Int("gather_axis", 0), rank));
  GRAFT_ASSIGN_OR_RETURN(const int64_t axis,
                         ToAxis(c.Int("quantize_axis", 1), rank));
  // Bytes hold several codes of the last axis, whose zero is in the middle.
  const bool in_bytes = c.foreign(0) == nullptr && codes.type.is_integer();
  GRAFT_ASSIGN_OR_RETURN(const NumberType type,
                         in_bytes ? StatedCodes(c) : codes.type);
  Affine affine{codes.shape};
  if (in_bytes) affine.shape.back() *= 8 / type.bits;
  affine.codes = Field::Dense(codes.data, type, affine.shape);
  Extents blocks(rank, 1);
  blocks[axis] = c.Int("block_size", 128);
  if (blocks[axis] <= 0)
    blocks[axis] = std::max<int64_t>(affine.shape[axis], 1);
  for (size_t i = 0; i < rank; ++i) {
    if (scales.shape.size() != rank ||
        (scales.shape[i] != 1 &&
         scales.shape[i] != (affine.shape[i] - 1) / blocks[i] + 1)) {
      return InvalidArgument("the scales of [{}] do not fit [{}]",
                             Join(scales.shape, ","), Join(affine.shape, ","));
    }
  }
  affine.scales = scales.AsField(blocks);
  if (c.has(3)) {
    GRAFT_ASSIGN_OR_RETURN(const Stored zeros, ConstantInput(c, 3));
    affine.zeros =
        Field::Dense(zeros.data, type, scales.shape, blocks, in_bytes);
  } else if (in_bytes) {
    affine.zero = int64_t{1} << (type.bits - 1);
  }
  GRAFT_ASSIGN_OR_RETURN(const Value table,
                         WeightsOf(c, affine, scales.data.dtype()));
  return c.builder().Add(Gather{picked, true}, {table, c.input(1)});
}

// The codebooks of bitsandbytes: its own fp4, and the quantiles of NF4.
constexpr std::array<std::array<float, 16>, 2> kBnbValues = {{
    {0, 1.0F / 192, 2.0F / 3, 1, 1.0F / 3, 0.5F, 1.0F / 6, 0.25F, -0.0F,
     -1.0F / 192, -2.0F / 3, -1, -1.0F / 3, -0.5F, -1.0F / 6, -0.25F},
    {-1, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
     -0.09105004F, 0, 0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F,
     0.44070983F, 0.562617F, 0.72295684F, 1},
}};

// No kernel reads these codebooks, so the weights become floats.
Result MatMulBnb4(NodeContext& c) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t n, Positive(c, "N"));
  GRAFT_ASSIGN_OR_RETURN(const int64_t k, Positive(c, "K"));
  GRAFT_ASSIGN_OR_RETURN(const int64_t block, Positive(c, "block_size"));
  GRAFT_ASSIGN_OR_RETURN(const Stored codes, ConstantInput(c, 1));
  GRAFT_ASSIGN_OR_RETURN(const Stored scales, ConstantInput(c, 2));
  const int64_t book = c.Int("quant_type", 0);
  if (book != 0 && book != 1) return Unimplemented("quant_type is {}", book);
  if (codes.data.byte_size() != CeilDiv(n * k, 2) ||
      scales.data.size() != CeilDiv(n * k, block))
    return InvalidArgument("the codes or scales are not those of [{},{}]", n,
                           k);
  const DType dtype = c.dtype(c.input(0));
  const auto expand = [=] {
    Tensor weights(dtype, {n, k});
    const auto* bytes = static_cast<const uint8_t*>(codes.data.data());
    for (int64_t i = 0; i < n * k; ++i) {
      weights.SetDouble(i,
                        kBnbValues[book][bytes[i / 2] >> (1 - i % 2) * 4 & 15] *
                            scales.data.GetDouble(i / block));
    }
    return weights;
  };
  const Value weights =
      c.builder().Add(Constant{Tensor::Lazy(dtype, {n, k}, expand)});
  return LowerAs(
      c, "MatMul",
      {c.input(0),
       c.Int("transB", 1) != 0 ? c.MoveAxis(weights, 0, 1) : weights});
}

}  // namespace

Lowerings BlockedLowerings() {
  return {
      {"com.microsoft.GatherBlockQuantized",
       {3, GatherBlockQuantized, false, true}},
      {"com.microsoft.MatMulBnb4", {3, MatMulBnb4}},
      {"com.microsoft.MatMulNBits", {3, MatMulNBits}},
  };
}

}  // namespace graft::onnx

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/ir/support/status.h"

namespace graft::fusions::weighted_sum {

cuda::GeneratedKernel WriteKernel(cuda::InstructionWriter& writer) {
  const auto& fused = std::get<FusedRegion>(writer.instruction().op);
  const Node& sum = fused.region.node(fused.region.results[0]);
  const Node& product = fused.region.node(sum.operands[0]);
  const int64_t axis = sum.As<Reduce>()->axis;
  const Type& result = sum.types[0];
  const Dim sums = ElementCount(result.shape);

  const cuda::Coordinates at = writer.Split(result.shape, "i");
  const auto factor = [&](Value operand) {
    const Shape& shape = fused.region.type(operand).shape;
    cuda::Coordinates from = at;
    from[axis] = "k";
    from.erase(from.begin(), from.end() - std::ssize(shape));
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] == 1) from[i] = "0LL";
    }
    return writer.Input(fused.PositionOf(operand), from);
  };
  const std::string body = fmt::format(
      R"(  for (Int64 first = blockIdx.x * 32LL; first < {sums}; first += gridDim.x * 32LL) {{
    const bool live = first + threadIdx.x % 32 < {sums};
    const Index i = live ? first + threadIdx.x % 32 : first;
    const float sum = SumDownColumn({length}, [&](Int64 k) {{
      return Rounded<{type}>(fn::mul_of(Widen({left}), Widen({right})));
    }});
    if (live && threadIdx.x < 32) {out} = Narrow<{type}>(sum);
  }}
)",
      fmt::arg("sums", writer.Number(sums)),
      fmt::arg("length", writer.Number(product.types[0].shape[axis])),
      fmt::arg("type", cuda::DeviceType(result.dtype)),
      fmt::arg("left", factor(product.operands[0])),
      fmt::arg("right", factor(product.operands[1])),
      fmt::arg("out", writer.Output(0, at)));
  cuda::KernelSource source = cuda::InstructionKernel(
      writer.TakeSizes() + writer.IndexType(sums) + body, 32 * 32);
  source.text.insert(0, "#include \"graft/fusions/weighted_sum/kernel.cuh\"\n");
  return {std::move(source), FloorDiv(sums + 31, 32)};
}

}  // namespace graft::fusions::weighted_sum

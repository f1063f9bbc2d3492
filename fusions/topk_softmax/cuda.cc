#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/ir/support/status.h"

namespace graft::fusions::topk_softmax {

// A warp takes a row, and each lane reads back only what it has written.
cuda::GeneratedKernel WriteKernel(cuda::InstructionWriter& writer) {
  const Region& region = std::get<FusedRegion>(writer.instruction().op).region;
  const Shape& shape = writer.instruction().inputs[0].shape;
  const Shape leading(shape.begin(), shape.end() - 1);
  cuda::Coordinates at = writer.Split(leading, "i");
  at.emplace_back("x");

  std::string probabilities;
  std::string positions;
  Dim count;
  for (int id = 0; id < std::ssize(region.nodes); ++id) {
    const Node& node = region.nodes[id];
    if (node.Is<Parameter>()) continue;
    const std::string_view type = cuda::DeviceType(node.types[0].dtype);
    std::string& code = node.Is<TopK>() ? positions : probabilities;
    code += fmt::format("value = Rounded<{}>(value); ", type);
    if (const auto* top = node.As<TopK>()) count = top->count;
    for (size_t i = 0; i < region.results.size(); ++i) {
      if (region.results[i].node == id)
        code +=
            fmt::format("{} = Narrow<{}>(value); ", writer.Output(i, at), type);
    }
  }
  const Dim rows = ElementCount(leading);
  const std::string body = fmt::format(
      R"(  __shared__ float kept[{length}];
  for (Index i = blockIdx.x; i < Index({rows}); i += gridDim.x) {{
    row::softmax_of({length}, [&](Int64 x) {{ return Widen({logit}); }},
                    [&](Int64 x, float value) {{ {probabilities}kept[x] = value; }});
    row::short_topk_of<({length} + 31) / 32>(
        {length}, {count}, [&](Int64 x) {{ return kept[x]; }},
        [&](Int64 x, Int64 value) {{ {positions}}});
  }}
)",
      fmt::arg("length", shape.back().offset()),
      fmt::arg("rows", writer.Number(rows)), fmt::arg("count", count.offset()),
      fmt::arg("logit", writer.Input(0, at)),
      fmt::arg("probabilities", probabilities),
      fmt::arg("positions", positions));
  return {cuda::InstructionKernel(
              writer.TakeSizes() + writer.IndexType(rows) + body, 32),
          rows};
}

}  // namespace graft::fusions::topk_softmax

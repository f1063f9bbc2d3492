#include "graft/backends/cuda/flash/layers.h"

#include "graft/ir/attribute_printer.h"

namespace graft::cuda {
namespace {

bool HoldsIndices(const View& view) {
  return view.dtype == DType::kI32 || view.dtype == DType::kI64;
}

// Alignment has a say in the choice of blocks.
bool AreAlike(const View& a, const View& b) {
  return HoldsIndices(a)
             ? a == b
             : a.dtype == b.dtype && a.shape == b.shape &&
                   a.strides == b.strides &&
                   CommonFactor(a.offset) % 16 == CommonFactor(b.offset) % 16;
}

std::string OptionsOf(const Instruction& call) {
  return PrintAttributes(std::get<VarlenAttention>(call.op), nullptr);
}

}  // namespace

std::vector<const Instruction*> LayersOf(const Instruction& own,
                                         const Program& program) {
  const std::optional<Instruction> call = PackedCallOf(own);
  if (!call) return {&own};
  std::set<int> indices;
  for (const View& view : call->inputs) {
    if (HoldsIndices(view)) indices.insert(view.buffer);
  }
  std::vector<const Instruction*> layers;
  for (const Instruction& other : program.instructions) {
    for (const View& view : other.Outputs()) {
      if (indices.contains(view.buffer)) return {&own};
    }
    const std::optional<Instruction> like = PackedCallOf(other);
    if (like && OptionsOf(*like) == OptionsOf(*call) &&
        std::ranges::equal(call->Views(), like->Views(), AreAlike))
      layers.push_back(&other);
  }
  return std::ranges::count(layers, &own) > 0 ? layers : std::vector{&own};
}

}  // namespace graft::cuda

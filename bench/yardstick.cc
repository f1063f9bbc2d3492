#include "graft/backends/catalog.h"
#include "graft/bench/suites.h"
#include "graft/ir/support/status.h"

namespace graft::bench {

std::vector<DecodeShape> DecodeYardstick() {
  return {
      {1, 32, 8, 128, 1024},   {1, 32, 8, 128, 8192},   {1, 32, 8, 128, 32768},
      {1, 32, 8, 128, 131072}, {8, 32, 8, 128, 1024},   {8, 32, 8, 128, 8192},
      {64, 32, 8, 128, 1024},  {64, 32, 8, 128, 8192},  {1, 32, 32, 128, 4096},
      {1, 32, 8, 64, 4096},    {4, 28, 4, 128, 16384},  {16, 8, 1, 128, 8192},
      {4, 16, 8, 256, 4096},   {8, 32, 8, 128, 8192, 4}};
}

std::string PromptShape::ToString() const {
  return fmt::format(
      "{} x {}, {}/{} x {}, {}{}{}", batch, length, heads, kv_heads, head_dim,
      Name(dtype), causal ? ", causal" : "",
      score == ScoreFunction::kPlain ? "" : fmt::format(", {}", Name(score)));
}

// Each has 16,384 tokens, and heads that are 2,048 wide together.
std::vector<PromptShape> PrefillYardstick() {
  const auto shape = [](int64_t head_dim, int64_t length, bool causal) {
    return PromptShape{16384 / length, 2048 / head_dim, 2048 / head_dim,
                       head_dim,       length,          causal};
  };
  std::vector<PromptShape> shapes;
  for (const int64_t head_dim : {64, 128, 256}) {
    for (const int64_t length : {1024, 8192})
      shapes.insert(shapes.end(), {shape(head_dim, length, false),
                                   shape(head_dim, length, true)});
  }
  for (const int64_t head_dim : {64, 128})
    shapes.emplace_back(shape(head_dim, 4096, true)).dtype = DType::kF32;
  using enum ScoreFunction;
  for (const ScoreFunction score :
       {kSoftcap, kWindow, kDecay, kPrefix, kSelectedFill, kAddedFill})
    shapes.emplace_back(shape(128, 8192, score < kPrefix)).score = score;
  return shapes;
}

std::vector<PromptShape> LinearYardstick() {
  std::vector<PromptShape> shapes = {
      {4, 16, 16, 64, 4096}, {4, 16, 16, 128, 4096}, {1, 16, 16, 128, 32768}};
  for (PromptShape& shape : shapes) shape.kind = AttentionKind::kLinear;
  return shapes;
}

std::vector<PromptShape> BackwardYardstick() {
  std::vector<PromptShape> shapes = PrefillYardstick();
  std::erase_if(shapes, [](const PromptShape& shape) {
    return shape.head_dim > kMaxBackwardHeadDim ||
           shape.score >= ScoreFunction::kDecay;
  });
  for (PromptShape& shape : shapes) shape.kind = AttentionKind::kBackward;
  return shapes;
}

}  // namespace graft::bench

#include "graft/runtime/stretch.h"

#include "graft/frontends/model_file.h"
#include "graft/ir/known_values.h"
#include "graft/passes/convert_precision.h"
#include "graft/runtime/session.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

// For a batch of two, with `rows` rows of positions.
TensorMap InputsWithPositionRows(const Graph& llama, int64_t rows) {
  TensorMap inputs =
      Random(1).InputsFor(llama, {{"batch", 2}, {"new", 3}, {"past", 0}});
  inputs["input_ids"] =
      Tensor::FromInts(DType::kI64, {2, 3}, {5, 17, 42, 9, 1, 7});
  inputs["attention_mask"] = Tensor::FromInts(DType::kI64, {2, 3}, {1});
  std::vector<int64_t> positions(3 * rows);
  for (size_t i = 0; i < positions.size(); ++i) positions[i] = i % 3;
  inputs["position_ids"] = Tensor::FromInts(DType::kI64, {rows, 3}, positions);
  return inputs;
}

std::set<const void*> WeightsOf(const Graph& graph) {
  std::set<const void*> weights;
  ForEachConstant(graph.body, [&](const Tensor& tensor) {
    if (tensor.size() > kMaxKnownElements) weights.insert(tensor.identity());
  });
  return weights;
}

using StretchTest = DeviceTest;

TEST_P(StretchTest, OneRowOfPositionsServesABatch) {
  const Graph llama = Must(LoadModel(Example("tiny-llama/model.onnx")));
  const TensorMap one = InputsWithPositionRows(llama, 1);
  const TensorMap two = InputsWithPositionRows(llama, 2);
  Session stretched =
      Must(Session::CreateFor(llama, one, device(), ArmPolicy::kFused));
  Session plain =
      Must(Session::CreateFor(llama, two, device(), ArmPolicy::kFused));
  EXPECT_EQ(stretched.fused_sites(), 2);
  EXPECT_TRUE(Near(Must(stretched.Run(one)).at("logits"),
                   reference::Array::From(Must(plain.Run(two)).at("logits")),
                   reference::Tolerance(DType::kF32)));
  EXPECT_ERROR(plain.Run(one), "make another with Session::CreateFor");
}

GRAFT_ON_BOTH_BACKENDS(StretchTest);

TEST(OriginTest, AStretchedGraphSharesTheWeightsOfEachPrecision) {
  Graph model = Must(LoadModel(Example("tiny-llama/model.onnx")));
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (dtype != DType::kF32) model = Must(ConvertPrecision(model, dtype));
    const Graph stretched =
        Must(Stretched(model, InputsWithPositionRows(model, 1)));
    EXPECT_EQ(
        stretched.body.type(stretched.FindParameter("position_ids")).shape[0],
        1);
    EXPECT_EQ(WeightsOf(stretched), WeightsOf(model)) << Name(dtype);
    // It keeps no other weights alive.
    for (const Tensor& tensor : model.origin->tensors) {
      EXPECT_TRUE(tensor.size() <= kMaxKnownElements ||
                  WeightsOf(model).contains(tensor.identity()));
    }
  }
}

TEST(OriginTest, AnEditedGraphIsNotReplacedByItsOriginal) {
  Graph model = Must(LoadModel(Example("tiny-llama/model.onnx")));
  std::ranges::find_if(model.body.nodes, [](const Node& node) {
    return node.Is(Fn::kSin);
  })->op = Elementwise{Fn::kTanh};
  EXPECT_ERROR(Stretched(model, InputsWithPositionRows(model, 1)),
               "a graph that was saved or edited cannot stretch");
}

}  // namespace
}  // namespace graft::test

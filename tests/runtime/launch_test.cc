// A session on the caller's own tensors.
#include <algorithm>
#include <numeric>

#include "graft/tests/support/devices.h"
#include "graft/tests/support/random_control.h"

namespace graft::test {
namespace {

constexpr const char* kLayer = R"(
  graph(%x: f32[b,2,n,16], %w: f32[16,16], %bias: f32[b,1,n,n]) {
    %q = matmul(%x, %w)
    %turned = transpose(%x) {order=[0,1,3,2]}
    %dots = matmul(%q, %turned)
    %scores = add(%dots, %bias)
    %p = softmax(%scores) {axis=3}
    %o = matmul(%p, %x)
    %mixed = matmul(%o, %w)
    %y = tanh(%mixed)
    %flat = reshape(%x) {shape=[b*n,32]}
    return %y, %flat
  })";

class LaunchTest : public DeviceTest {
 protected:
  // The tensor in device memory, among NaNs: with its axes in any order, gaps
  // between them, some backwards, and from any element on.
  TensorRef Scattered(const Tensor& tensor, Random& random) {
    TensorRef view = TensorRef::Dense(nullptr, tensor.dtype(), tensor.shape());
    std::vector<int> order(view.rank());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random.engine());
    int64_t span = 1;
    int64_t first = random.Pick({0, 0, 1, 4});
    for (const int axis : order) {
      span = span * random.Pick({1, 1, 1, 2}) +
             (span > 1 ? random.Pick({0, 0, 1, 4}) : 0);
      view.strides[axis] = random.OneIn(6) ? -span : span;
      const int64_t extent = std::max<int64_t>(view.shape[axis], 1);
      if (view.strides[axis] < 0) first += span * (extent - 1);
      span *= extent;
    }
    Tensor all = Tensor::FromDoubles(view.dtype, {span + 4}, {kNan});
    Extents index(view.rank());
    for (int64_t i = 0; i < tensor.size(); ++i, NextIndex(index, view.shape)) {
      all.SetDouble(std::inner_product(index.begin(), index.end(),
                                       view.strides.begin(), first),
                    tensor.GetDouble(i));
    }
    view.data = Uploaded(all).At(first);
    return view;
  }

  TensorRef Uploaded(const Tensor& tensor) {
    void* data =
        held_.emplace_back(Must(device()->Allocate(tensor.byte_size()))).get();
    Must(device()->Write(data, tensor.data(), tensor.byte_size()));
    return TensorRef::Dense(data, tensor.dtype(), tensor.shape());
  }

  // Outputs are poisoned, and keep their memory if it fits.
  LaunchArguments Arguments() {
    return {
        .allocate = [this](size_t output, DType dtype, const Extents& shape) {
          TensorRef& tensor = outputs_[output];
          const Tensor poison = Tensor::FromDoubles(dtype, shape, {kNan});
          if (tensor.data == nullptr || tensor.shape != shape)
            tensor = Uploaded(poison);
          Must(device()->Write(tensor.data, poison.data(), poison.byte_size()));
          return tensor.data;
        }};
  }

  void ExpectOutputs(const Graph& graph, const TensorMap& inputs) {
    const auto expected =
        Expected(graph, inputs, Must(BindSizes(graph, inputs)));
    for (size_t i = 0; i < expected.size(); ++i) {
      Tensor got(outputs_[i].dtype, outputs_[i].shape);
      Must(device()->Read(got.mutable_data(), outputs_[i].data,
                          got.byte_size()));
      ASSERT_TRUE(Near(got, expected[i], 1e-4)) << graph.result_names[i];
    }
  }

  void ExpectScatteredInputsWork(Session& session, const Graph& graph,
                                 const TensorMap& inputs, Random& random) {
    LaunchArguments arguments = Arguments();
    for (const auto& [name, tensor] : inputs) {
      if (random.OneIn(8)) {
        arguments.host_inputs[name] = tensor;
      } else {
        arguments.inputs[name] = Scattered(tensor, random);
      }
    }
    ASSERT_OK(session.Launch(arguments));
    ExpectOutputs(graph, inputs);
  }

  std::vector<Buffer> held_;
  std::map<size_t, TensorRef> outputs_;
};

TEST_P(LaunchTest, InputsAreReadWithAnyStrides) {
  const Graph graph = ParseGraph(kLayer);
  Random random(1);
  for (const SymbolRanges& bounds :
       {SymbolRanges{{"b", {1, 3}}, {"n", {0, 20}}},
        {{"b", {2, 2}}, {"n", {9, 9}}}}) {
    Session session = Must(Session::Create(
        graph, device(),
        {.arm = ArmPolicy::kFused, .bounds = bounds, .no_copies = true}));
    for (int run = 0; run < (on_gpu() ? 4 : 40); ++run) {
      SymbolValues sizes;
      for (const auto& [name, range] : bounds)
        sizes[name] = random.Int(range.min, range.max);
      TensorMap inputs = random.InputsFor(graph, sizes);
      inputs["w"] = random.Values(DType::kF32, {16, 16}, 0.1);
      ExpectScatteredInputsWork(session, graph, inputs, random);
      EXPECT_EQ(session.fused_sites(), 1);
    }
    const TensorMap inputs = random.InputsFor(graph, {{"b", 2}, {"n", 9}});
    EXPECT_EQ(Must(session.Run(inputs)).at("flat").bytes(),
              inputs.at("x").bytes());
  }
}

TEST_P(LaunchTest, ControlOpsReadThemToo) {
  for (uint64_t seed = 0; seed < (on_gpu() ? 2 : 25); ++seed) {
    Random random(seed);
    const Graph graph = RandomControlGraph(random);
    Session session =
        Must(Session::Create(graph, device(), {.bounds = {{"rows", {0, 12}}}}));
    for (int run = 0; run < 2; ++run) {
      ExpectScatteredInputsWork(
          session, graph,
          random.InputsFor(graph, {{"rows", random.Int(0, 12)}}), random);
    }
  }
}

TEST_P(LaunchTest, ATransposedInputOfAnotherLengthKeepsThePlan) {
  const Graph graph =
      ParseGraph("graph(%x: f32[n,m]) { %y = exp(%x) return %y }");
  Session session = Must(Session::Create(
      graph, device(),
      {.bounds = {{"n", {1, 9}}, {"m", {1, 9}}}, .no_copies = true}));
  const TensorRef memory = Uploaded(Tensor(DType::kF32, {81}));
  LaunchArguments arguments{
      .allocate = [&, to = Uploaded(Tensor(DType::kF32, {81}))](
                      const auto&...) { return to.data; }};
  std::optional<DeviceCounts> first;
  for (const auto& [n, m] : {std::pair(3, 4), {9, 2}, {1, 7}, {5, 1}}) {
    arguments.inputs["x"] = {memory.data, DType::kF32, {n, m}, {1, n}};
    ASSERT_OK(session.Launch(arguments));
    EXPECT_EQ(device()->counts(), first.value_or(device()->counts()));
    first = device()->counts();
  }
}

TEST_P(LaunchTest, ARepeatedLaunchIsReplayedOnNewValues) {
  const Graph graph = ParseGraph(kLayer);
  Random random(2);
  Session session =
      Must(Session::Create(graph, device(),
                           {.arm = ArmPolicy::kDecomposed,
                            .bounds = {{"b", {2, 2}}, {"n", {1, 9}}}}));
  const std::shared_ptr<Device> other = OpenAnother();
  LaunchArguments arguments = Arguments();
  const int64_t before = device()->counts().recordings;
  for (int run = 0; run < 5; ++run) {
    TensorMap inputs = random.InputsFor(graph, {{"b", 2}, {"n", 7}});
    inputs["w"] = random.Values(DType::kF32, {16, 16}, 0.1);
    for (const auto& [name, tensor] : inputs) {
      if (run == 0) arguments.inputs[name] = Uploaded(tensor);
      Must(device()->Write(arguments.inputs[name].data, tensor.data(),
                           tensor.byte_size()));
    }
    arguments.stream = run % 2 == 0 ? other->queue() : nullptr;
    ASSERT_OK(session.Launch(arguments));
    ExpectOutputs(graph, inputs);
  }
  EXPECT_EQ(device()->counts().recordings - before, on_gpu() ? 1 : 0);
}

TEST_P(LaunchTest, ABadIndexIsReportedAtOnceOrByWait) {
  Session session = Must(Session::Create(
      ParseGraph(
          "graph(%x: f32[3], %i: i64[1]) { %y = gather(%x, %i) return %y }"),
      device()));
  LaunchArguments arguments = Arguments();
  arguments.inputs = {{"x", Uploaded(Tensor(DType::kF32, {3}))},
                      {"i", Uploaded(Tensor::FromInts(DType::kI64, {1}, {3}))}};
  EXPECT_ERROR(session.Launch(arguments), "index 3");
  arguments.asynchronous = true;
  EXPECT_OK(session.Launch(arguments));
  EXPECT_ERROR(session.Wait(), "index 3");
  EXPECT_OK(session.Wait());
}

TEST_P(LaunchTest, BadArgumentsAreNamed) {
  Session session = Must(Session::Create(
      ParseGraph("graph(%x: f32[4]) { %y = exp(%x) return %y }"), device()));
  LaunchArguments arguments = Arguments();
  EXPECT_ERROR(session.Launch(arguments), "missing inputs: \"x\"");
  arguments.inputs["x"] = Uploaded(Tensor(DType::kF32, {5}));
  EXPECT_ERROR(session.Launch(arguments), "has shape [5]");
  arguments.inputs["x"] = Uploaded(Tensor(DType::kF16, {4}));
  EXPECT_ERROR(session.Launch(arguments), "is f16, but the model takes f32");
  arguments.inputs["x"] = Uploaded(Tensor(DType::kF32, {4}));
  arguments.allocate = [odd = Uploaded(Tensor(DType::kF32, {8})).At(1)](
                           const auto&...) { return odd; };
  EXPECT_ERROR(session.Launch(arguments),
               "output 0 got no memory at a multiple of 16");
}

GRAFT_ON_BOTH_BACKENDS(LaunchTest);

}  // namespace
}  // namespace graft::test

// Kernels skip the keys behind a finite fill only where those have no weight.
#include "graft/ir/support/parallel.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/filled_attention.h"

namespace graft::test {
namespace {

constexpr int64_t kWidth = 16;
constexpr double kFill = -1e4;

enum class Scores : uint8_t {
  kOrdinary,
  kTowering,  // Some rows score the first and the last key far above the fill.
  kSunken,    // Some rows score every key far below it.
};

class FiniteFillTest : public DeviceTest {
 protected:
  // A GPU surveys only long calls, so there two requests repeat many times.
  int64_t length() const { return on_gpu() ? 530 : 270; }
  int64_t copies() const { return on_gpu() ? 280 : 1; }

  Graph GraphOf(Filling filling, DType dtype, int64_t batch) const {
    return FilledAttention(filling, {dtype, {batch, 2, length(), kWidth}},
                           kFill);
  }

  // Queries and keys are multiples of 1/4, so that f32 holds a score plus the
  // fill exactly. The first request is padded on the left, where a causal row
  // sees no key, and the second on the right.
  TensorMap InputsFor(const Graph& graph, Scores scores) const {
    TensorMap inputs = Random(static_cast<int>(scores)).InputsFor(graph);
    const int64_t n = length();
    const auto set = [&](const char* name, auto value) {
      if (!inputs.contains(name)) return;
      Tensor& x = inputs.at(name);
      for (int64_t i = 0; i < x.size(); ++i)
        x.SetDouble(i, value(i, x.GetDouble(i)));
    };
    const auto coarse = [](double x) { return std::round(4 * x) / 4; };
    set("q", [&](int64_t i, double x) {
      if (i % kWidth != 0 || scores == Scores::kOrdinary) return coarse(x);
      return i / kWidth % n % 197 == 40 ? 256.0 : 0.0;
    });
    set("k", [&](int64_t i, double x) {
      if (i % kWidth != 0 || scores == Scores::kOrdinary) return coarse(x);
      const int64_t key = i / kWidth % n;
      if (scores == Scores::kSunken) return key < n - 9 ? -256.0 : 0.0;
      return key % (n - 1) == 0 ? 128.0 + (key - key % 2) : 0.0;
    });
    set("kept",
        [&](int64_t i, double) { return i >= n / 2 + 7 && i < n + n / 3; });
    set("added", [&](int64_t i, double) { return i % n <= i / n ? 0 : kFill; });
    return inputs;
  }

  TensorMap Repeated(TensorMap inputs) const {
    for (auto& [name, x] : inputs) {
      if (name == "added") continue;
      Extents shape = x.shape();
      shape[0] *= copies();
      Tensor all(x.dtype(), shape);
      for (int64_t i = 0; i < copies(); ++i)
        std::memcpy(
            static_cast<std::byte*>(all.mutable_data()) + i * x.byte_size(),
            x.data(), x.byte_size());
      x = all;
    }
    return inputs;
  }

  // The last copy's output.
  Tensor RunOnce(Session& session, const TensorMap& inputs) const {
    const Tensor all = Must(session.Run(Repeated(inputs))).at("out");
    Tensor last(all.dtype(), inputs.at("q").shape());
    std::memcpy(last.mutable_data(),
                all.bytes().data() + all.byte_size() - last.byte_size(),
                last.byte_size());
    return last;
  }

  // One for each kernel, fused.
  std::vector<std::pair<std::string, Session>> Sessions(Filling filling,
                                                        DType dtype) const {
    const Graph graph = GraphOf(filling, dtype, 2 * copies());
    std::vector<std::pair<std::string, Session>> sessions;
    for (const ArmRequest& way : WaysToRun(graph)) {
      if (way.kernel.empty()) continue;
      sessions.emplace_back(way.kernel,
                            Must(Session::Create(graph, OpenAnother(), {way})));
    }
    return sessions;
  }
};

TEST_P(FiniteFillTest, HiddenKeysCountWhereTheyHaveWeight) {
  ParallelFor(EnumNames(Filling{}).size(), [&](size_t i) {
    const auto filling = static_cast<Filling>(i);
    const DType dtype =
        std::array{DType::kF16, DType::kF32, DType::kBF16}[i % 3];
    const Graph small = GraphOf(filling, dtype, 2);
    auto sessions = Sessions(filling, dtype);
    for (const Scores scores :
         {Scores::kTowering, Scores::kOrdinary, Scores::kSunken}) {
      const TensorMap inputs = InputsFor(small, scores);
      const reference::Array expected = Expected(small, inputs)[0];
      for (auto& [kernel, session] : sessions) {
        EXPECT_TRUE(Near(RunOnce(session, inputs), expected,
                         reference::Tolerance(dtype)))
            << Name(filling) << ", " << kernel << ", scores "
            << static_cast<int>(scores);
      }
    }
  });
}

// NaN in a value would survive a weight of zero.
TEST_P(FiniteFillTest, TilesWithoutWeightAreNotRead) {
  ParallelFor(EnumNames(Filling{}).size(), [&](size_t i) {
    const auto filling = static_cast<Filling>(i);
    TensorMap inputs =
        InputsFor(GraphOf(filling, DType::kF16, 2), Scores::kOrdinary);
    Tensor& values = inputs.at("v");
    values.SetDouble(values.size() - kWidth, kNan);
    for (auto& [kernel, session] : Sessions(filling, DType::kF16)) {
      const Tensor output = RunOnce(session, inputs);
      // The second request's first row.
      EXPECT_FALSE(std::isnan(output.GetDouble(output.size() / 2)))
          << Name(filling) << ", " << kernel;
    }
  });
}

TEST_P(FiniteFillTest, ASurveyedSiteMayComeBeforeOtherKernels) {
  const auto layers = [&](int64_t batch) {
    return ParseGraph(fmt::format(
        R"(graph(%q: f16[{0},2,{1},{2}], %k: f16[{0},1,{1},{2}],
                 %v: f16[{0},1,{1},{2}], %kept: bool[{0},1,1,{1}]) {{
          %first = attention(%q, %k, %v, %kept) {{inputs=[mask]}}
          %second = attention(%first, %k, %v, %kept) {{inputs=[mask]}}
          %out = neg(%second)
          return %out }})",
        batch, length(), kWidth));
  };
  const TensorMap inputs = InputsFor(layers(2), Scores::kOrdinary);
  Session session = Must(Session::Create(layers(2 * copies()), OpenAnother(),
                                         {ArmPolicy::kFused}));
  EXPECT_TRUE(Near(RunOnce(session, inputs), Expected(layers(2), inputs)[0],
                   reference::Tolerance(DType::kF16)));
}

GRAFT_ON_BOTH_BACKENDS(FiniteFillTest);

}  // namespace
}  // namespace graft::test

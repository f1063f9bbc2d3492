// Times the sample op on a device, for each kind of setting.
#include <chrono>
#include <random>

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/devices.h"
#include "graft/runtime/plan.h"

namespace graft::bench {
namespace {

// Ops in one recording on a GPU, each of which waits for the one before.
constexpr int kChain = 64;
constexpr std::chrono::milliseconds kDuration(30);

struct Setting {
  const char* name = "";
  double temperature = 0;
  double top_p = 1;
  double top_k = 0;
};

constexpr std::array<Setting, 5> kSettings = {{{"greedy"},
                                               {"temperature", 1},
                                               {"top-k 50", 1, 1, 50},
                                               {"both", 1, 0.9, 50},
                                               {"top-p 0.9", 1, 0.9}}};

// The wider the spread, the fewer tokens hold most of the weight.
Tensor NormalLogits(int64_t rows, int64_t vocabulary, double spread) {
  std::mt19937_64 engine(rows * vocabulary);
  std::normal_distribution<double> normal(0, spread);
  Tensor logits(DType::kBF16, {rows, vocabulary});
  for (int64_t i = 0; i < logits.size(); ++i)
    logits.SetDouble(i, normal(engine));
  return logits;
}

absl::StatusOr<Graph> Chain(const Tensor& logits, const Setting& setting,
                            int length) {
  Builder b;
  const auto column = [&](DType dtype, double value) {
    return b.Add(
        Constant{Tensor::FromDoubles(dtype, {logits.shape()[0]}, {value})});
  };
  const std::vector<Value> operands = {b.Add(Constant{logits}),
                                       column(DType::kF32, setting.temperature),
                                       column(DType::kF32, setting.top_p),
                                       column(DType::kI64, setting.top_k),
                                       column(DType::kI64, 1),
                                       column(DType::kI64, 0)};
  std::vector<std::pair<std::string, Value>> outputs;
  outputs.reserve(length);
  for (int i = 0; i < length; ++i)
    outputs.emplace_back(std::to_string(i), b.Add(Sample{i}, operands));
  return b.Finish(outputs);
}

// Microseconds an op, in the best of the runs that fit the duration.
absl::StatusOr<double> Time(Device& device, const Tensor& logits,
                            const Setting& setting) {
  const int length = device.info().backend == Backend::kCpu ? 1 : kChain;
  GRAFT_ASSIGN_OR_RETURN(const Graph graph, Chain(logits, setting, length));
  GRAFT_ASSIGN_OR_RETURN(
      const Buffer tokens,
      AllocateFor(device, {DType::kI64, {logits.shape()[0]}}, {}));
  GRAFT_ASSIGN_OR_RETURN(
      const std::unique_ptr<Plan> plan,
      Plan::Create({graph}, {.outputs = std::vector<Placement>(length)},
                   {tokens}, device));
  GRAFT_ASSIGN_OR_RETURN(const Queued run,
                         device.Record([&] { return plan->Launch({}); }));
  using Clock = std::chrono::steady_clock;
  Clock::duration best = Clock::duration::max();
  const Clock::time_point end = Clock::now() + kDuration;
  for (int turn = 0; turn < 2 || Clock::now() < end; ++turn) {
    const Clock::time_point start = Clock::now();
    GRAFT_RETURN_IF_ERROR(run());
    GRAFT_RETURN_IF_ERROR(plan->Wait());
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double, std::micro>(best).count() / length;
}

absl::Status Report(std::string_view name) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice(name));
  fmt::print("us an op on {}, bf16\nrows  vocabulary  spread",
             device->info().ToString());
  for (const Setting& setting : kSettings) fmt::print("{:>13}", setting.name);
  for (const auto& [rows, vocabulary] :
       {std::pair(1, 128256), {8, 128256}, {1, 256000}, {8, 256000}}) {
    for (const double spread : {6.0, 1.0}) {
      const Tensor logits = NormalLogits(rows, vocabulary, spread);
      fmt::print("\n{:4}{:12}{:8}", rows, vocabulary, spread);
      for (const Setting& setting : kSettings) {
        GRAFT_ASSIGN_OR_RETURN(const double us, Time(*device, logits, setting));
        fmt::print("{:13.1f}", us);
      }
    }
  }
  fmt::print("\n");
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  const absl::Status status = graft::bench::Report(argc > 1 ? argv[1] : "auto");
  if (!status.ok()) fmt::print(stderr, "{}\n", graft::Message(status));
  return status.ok() ? 0 : 2;
}

// Times the CPU's attention kernel beside a plain read of as many bytes, and
// prints both as JSON. bench/compare_cpu.py runs it.
#include <absl/strings/numbers.h>

#include <chrono>
#include <cstring>
#include <random>

#include "graft/backends/cpu/kernels.h"
#include "graft/backends/cpu/reference.h"
#include "graft/backends/cpu/vector/vector.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"

namespace graft::bench {
namespace {

// Calls take turns over copies of their operands, this large in all, so that
// none is in a cache.
constexpr int64_t kRotatedBytes = 400 << 20;
constexpr std::chrono::seconds kDuration(1);

// The best of as many calls as fit the duration, in microseconds.
double BestTime(absl::FunctionRef<void(int64_t)> call) {
  using Clock = std::chrono::steady_clock;
  Clock::duration best = Clock::duration::max();
  const Clock::time_point end = Clock::now() + kDuration;
  for (int64_t turn = 0; turn < 3 || Clock::now() < end; ++turn) {
    const Clock::time_point start = Clock::now();
    call(turn);
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double, std::micro>(best).count();
}

// The C library's memchr reads one stream and its memcmp two; either may be
// the faster.
double ReadTime(int64_t bytes, int64_t copies) {
  const std::vector<char> memory(bytes * copies, 1);
  const int64_t parts = 4 * ThreadCount();
  const int64_t half = bytes / parts / 2;
  const auto time = [&](auto read) {
    return BestTime([&](int64_t turn) {
      ParallelFor(parts, [&](size_t part) {
        if (read(&memory[turn % copies * bytes + part * 2 * half]))
          std::abort();
      });
    });
  };
  return std::min(
      time([&](const char* p) {
        return std::memchr(p, 0, 2 * half) != nullptr;
      }),
      time([&](const char* p) { return std::memcmp(p, p + half, half) != 0; }));
}

Tensor Normal(DType dtype, const Extents& shape, std::mt19937& engine) {
  Tensor tensor(dtype, shape);
  std::normal_distribution<float> normal;
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.SetDouble(i, normal(engine));
  return tensor;
}

TensorRef Refer(Tensor& tensor) {
  return TensorRef::Dense(tensor.mutable_data(), tensor.dtype(),
                          tensor.shape());
}

// Of the last query, which sees every key.
double ErrorOf(const Attention& op, const std::vector<Tensor>& operands,
               const Tensor& output) {
  const auto last_rows = [](const Tensor& tensor) {
    const Extents& s = tensor.shape();
    Tensor rows(tensor.dtype(), {1, s[1], 1, s[3]});
    for (int64_t i = 0; i < rows.size(); ++i)
      rows.SetDouble(
          i, tensor.GetDouble(((i / s[3] + 1) * s[2] - 1) * s[3] + i % s[3]));
    return rows;
  };
  const std::array arrays = {reference::Array::From(last_rows(operands[0])),
                             reference::Array::From(operands[1]),
                             reference::Array::From(operands[2])};
  return reference::Compare(last_rows(output), *reference::Attend(op, arrays))
      .relative;
}

int Measure(DType dtype, const Extents& query, const Extents& cache) {
  std::mt19937 engine(1);  // NOLINT(bugprone-random-generator-seed)
  std::vector operands = {Normal(dtype, query, engine),
                          Normal(dtype, cache, engine),
                          Normal(dtype, cache, engine)};
  Tensor output(dtype, query);
  const Attention op{.scale = 1 / std::sqrt(static_cast<double>(query[3])),
                     .causal = true};
  const int64_t bytes = 2 * operands[1].byte_size();
  const int64_t copies = kRotatedBytes / bytes + 1;
  std::vector<Tensor> caches;
  std::vector<attention::Call> calls;
  while (std::ssize(calls) < copies) {
    std::vector refs = {Refer(operands[0])};
    for (const int i : {1, 2}) {
      refs.push_back(Refer(caches.emplace_back(dtype, cache)));
      std::memcpy(refs[i].data, operands[i].data(), bytes / 2);
    }
    calls.push_back(attention::MakeCall(op, refs, Refer(output), {}));
  }
  cpu::Attend(calls[0]);
  const double error = ErrorOf(op, operands, output);
  if (!(error <= reference::Tolerance(dtype))) {
    fmt::print(stderr, "the error against fp64 is {}\n", error);
    return 1;
  }
  const double time =
      BestTime([&](int64_t turn) { cpu::Attend(calls[turn % copies]); });
  fmt::print(
      R"({{"graft": {:.1f}, "read": {:.1f}, "threads": {}, "vectors": "{}"}})"
      "\n",
      time, ReadTime(bytes, copies), ThreadCount(), cpu::InstructionSet());
  return 0;
}

int Main(std::span<char*> words) {
  std::array<int, 5> n = {};
  const std::optional<DType> dtype = words.size() == n.size() + 1
                                         ? EnumFromName<DType>(words[0])
                                         : std::nullopt;
  bool valid = dtype && (IsHalf(*dtype) || dtype == DType::kF32);
  for (size_t i = 0; valid && i < n.size(); ++i)
    valid = absl::SimpleAtoi(words[i + 1], &n[i]) && n[i] > 0;
  const auto [heads, kv_heads, d, keys, queries] = n;
  if (!valid || heads % kv_heads != 0) {
    fmt::print(stderr,
               "usage: time_cpu_attention f32|f16|bf16 HEADS KV_HEADS D KEYS "
               "QUERIES\n");
    return 2;
  }
  return Measure(*dtype, {1, heads, queries, d}, {1, kv_heads, keys, d});
}

}  // namespace
}  // namespace graft::bench

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  return graft::bench::Main(std::span(argv + 1, argc - 1));
}

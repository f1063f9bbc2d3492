#include "graft/bench/cpu.h"

#include <chrono>
#include <cstring>
#include <numbers>
#include <random>

#include "graft/backends/cpu/flash/attention.h"
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/vector/vector.h"
#include "graft/backends/device.h"
#include "graft/backends/reference/reference.h"
#include "graft/bench/clock.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/parallel.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/decoder.h"

namespace graft::bench {
namespace {

using Clock = std::chrono::steady_clock;

// Calls take turns over copies of their operands, this large in all, so that
// none is in a cache.
constexpr int64_t kCpuRotatedBytes = 512 << 20;
constexpr int64_t kMostCopies = 4096;
constexpr std::chrono::milliseconds kDuration(150);
constexpr int kLeastCalls = 3;

class HostRotation {
 public:
  // Has room for copies of this size.
  static absl::StatusOr<HostRotation> Create(int64_t bytes) {
    HostRotation rotation;
    rotation.bytes_ = bytes;
    rotation.count_ = std::min(CeilDiv(kCpuRotatedBytes, bytes), kMostCopies);
    GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                           OpenDevice("cpu"));
    GRAFT_ASSIGN_OR_RETURN(rotation.memory_,
                           device->Allocate(rotation.count_ * bytes));
    return rotation;
  }

  char* operator[](int64_t turn) const {
    return static_cast<char*>(memory_.get()) + turn % count_ * bytes_;
  }

  // Makes the others equal to the first.
  void Replicate() const {
    ParallelFor(count_ - 1, [&](size_t i) {
      std::memcpy((*this)[static_cast<int64_t>(i) + 1], (*this)[0], bytes_);
    });
  }

  double BestTime(absl::FunctionRef<void(char*)> call) {
    double best = std::numeric_limits<double>::infinity();
    const Clock::time_point end = Clock::now() + kDuration;
    for (int calls = 0; calls < kLeastCalls || Clock::now() < end; ++calls) {
      const Clock::time_point start = Clock::now();
      call((*this)[turn_++]);
      best = std::min(best, MicrosecondsSince(start));
    }
    return best;
  }

  // The fastest of a few ways to fetch every cache line of a copy.
  double ReadTime() {
    const int64_t threads = ThreadCount();
    const int64_t share = bytes_ / threads;
    const auto time = [&](int streams) {
      return BestTime([&](const char* copy) {
        ParallelFor(threads,
                    [&](size_t i) { Fetch(copy + i * share, share, streams); });
      });
    };
    return std::min({time(1), time(4), time(8)});
  }

 private:
  static void Fetch(const char* from, int64_t bytes, int streams) {
    constexpr int64_t kLine = 64;
    constexpr int64_t kAhead = 2048;
    const int64_t length = bytes / streams;
    for (int64_t i = 0; i < length; i += kLine) {
      const int64_t ahead = std::min(i + kAhead, length - 1);
      for (int stream = 0; stream < streams; ++stream) {
        __builtin_prefetch(from + stream * length + ahead, 0, 2);
        static_cast<const volatile char*>(from)[stream * length + i];
      }
    }
  }

  Buffer memory_;
  int64_t bytes_ = 0;
  int64_t count_ = 0;
  int64_t turn_ = 0;
};

// Uniform, with a variance of 1.
void Randomise(DType dtype, void* to, int64_t count) {
  constexpr int64_t kPiece = 1 << 16;
  ParallelFor(CeilDiv(count, kPiece), [&](size_t piece) {
    const int64_t first = static_cast<int64_t>(piece) * kPiece;
    std::mt19937 engine(count + piece);
    std::uniform_real_distribution<float> uniform(-std::numbers::sqrt3_v<float>,
                                                  std::numbers::sqrt3_v<float>);
    std::vector<float> values(std::min(kPiece, count - first));
    for (float& value : values) value = uniform(engine);
    cpu::Narrow(dtype, static_cast<char*>(to) + first * SizeOf(dtype), 1,
                std::ssize(values), values.data());
  });
}

TensorRef Refer(Tensor& tensor) {
  return TensorRef::Dense(tensor.mutable_data(), tensor.dtype(),
                          tensor.shape());
}

// The last `shape[axis]` entries of each axis.
Tensor Corner(const TensorRef& tensor, const Extents& shape) {
  TensorRef part{tensor.data, tensor.dtype, shape, tensor.strides};
  for (int axis = 0; axis < tensor.rank(); ++axis)
    part.data =
        part.At((tensor.shape[axis] - shape[axis]) * part.strides[axis]);
  Tensor corner(tensor.dtype, shape);
  cpu::Copy(part, Refer(corner));
  return corner;
}

absl::Status Check(const Tensor& output, const reference::Array& expected) {
  const double error = reference::Compare(output, expected).relative;
  if (error <= reference::Tolerance(output.dtype())) return absl::OkStatus();
  return absl::DataLossError(
      fmt::format("the error against fp64 is {}", error));
}

}  // namespace

std::vector<DecodeShape> CpuAttentionYardstick() {
  using enum DType;
  return {{1, 32, 8, 128, 8192, 1, kF32},  {1, 32, 8, 128, 8192, 1, kF16},
          {1, 32, 8, 128, 8192, 1, kBF16}, {1, 32, 32, 128, 2048, 1, kF32},
          {1, 9, 3, 64, 1024, 1, kF32},    {1, 32, 8, 128, 1024, 1024, kF32},
          {1, 9, 3, 64, 512, 512, kF32}};
}

std::vector<ProductShape> CpuProductYardstick() {
  std::vector<ProductShape> shapes;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const int64_t rows : {1, 8, 256}) {
      for (const bool transposed : {false, true})
        shapes.push_back({rows, 2048, 4096, dtype, transposed});
    }
  }
  return shapes;
}

absl::StatusOr<CpuTimes> MeasureCpuAttention(const DecodeShape& s) {
  const Extents cache = {s.batch, s.kv_heads, s.keys, s.head_dim};
  const int64_t bytes = Product(cache) * SizeOf(s.dtype);
  GRAFT_ASSIGN_OR_RETURN(HostRotation caches, HostRotation::Create(2 * bytes));
  Randomise(s.dtype, caches[0], 2 * Product(cache));
  caches.Replicate();
  Tensor query(s.dtype, {s.batch, s.heads, s.queries, s.head_dim});
  Tensor output(s.dtype, query.shape());
  Randomise(s.dtype, query.mutable_data(), query.size());
  const Attention op{.scale = 1 / std::sqrt(static_cast<double>(s.head_dim)),
                     .causal = true};
  std::array operands = {Refer(query),
                         TensorRef::Dense(nullptr, s.dtype, cache),
                         TensorRef::Dense(nullptr, s.dtype, cache)};
  const TensorRef result = Refer(output);
  const auto call = [&](char* copy) {
    operands[1].data = copy;
    operands[2].data = copy + bytes;
    cpu::Attend(attention::MakeCall(op, operands, result, {}));
  };
  call(caches[0]);
  // The last query, which sees every key, in the last group of heads.
  const Extents rows = {1, s.heads / s.kv_heads, 1, s.head_dim};
  const Extents keys = {1, 1, s.keys, s.head_dim};
  const std::array arrays = {reference::Array::From(Corner(operands[0], rows)),
                             reference::Array::From(Corner(operands[1], keys)),
                             reference::Array::From(Corner(operands[2], keys))};
  GRAFT_ASSIGN_OR_RETURN(const reference::Array expected,
                         reference::Attend(op, arrays));
  GRAFT_RETURN_IF_ERROR(Check(Corner(result, rows), expected));
  return CpuTimes{caches.ReadTime(), caches.BestTime(call)};
}

absl::StatusOr<CpuTimes> MeasureCpuProduct(const ProductShape& s) {
  GRAFT_ASSIGN_OR_RETURN(
      HostRotation copies,
      HostRotation::Create(s.depth * s.columns * SizeOf(s.dtype)));
  Randomise(s.dtype, copies[0], s.depth * s.columns);
  copies.Replicate();
  Tensor input(s.dtype, {s.rows, s.depth});
  Tensor output(s.dtype, {s.rows, s.columns});
  Randomise(s.dtype, input.mutable_data(), input.size());
  const TensorRef left = Refer(input);
  const TensorRef result = Refer(output);
  TensorRef right = TensorRef::Dense(nullptr, s.dtype, {s.depth, s.columns});
  if (s.transposed) right.strides = {1, s.depth};
  const auto call = [&](char* copy) {
    right.data = copy;
    cpu::Multiply(left, right, result);
  };
  call(copies[0]);
  const int64_t columns = std::min<int64_t>(s.columns, 64);
  const Tensor row = Corner(left, {1, s.depth});
  const Tensor weights = Corner(right, {s.depth, columns});
  reference::Array expected{{1, columns}, std::vector<double>(columns)};
  for (int64_t i = 0; i < weights.size(); ++i)
    expected.values[i % columns] +=
        row.GetDouble(i / columns) * weights.GetDouble(i);
  GRAFT_RETURN_IF_ERROR(Check(Corner(result, expected.shape), expected));
  return CpuTimes{copies.ReadTime(), copies.BestTime(call)};
}

absl::StatusOr<double> CpuReadTime(int64_t bytes) {
  const int64_t sample = std::clamp<int64_t>(bytes, 1, kCpuRotatedBytes);
  GRAFT_ASSIGN_OR_RETURN(HostRotation copies, HostRotation::Create(sample));
  std::memset(copies[0], 1, sample);
  copies.Replicate();
  return copies.ReadTime() * static_cast<double>(bytes) /
         static_cast<double>(sample);
}

absl::StatusOr<Generation> MeasureCpuGeneration(const Graph& model,
                                                const ArmRequest& arm,
                                                int64_t prompt, int64_t count) {
  constexpr int kRuns = 2;
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device,
                         OpenDevice("cpu"));
  GRAFT_ASSIGN_OR_RETURN(
      Decoder decoder,
      Decoder::Create(model, device, {arm, prompt + count + 1}));
  std::vector<int64_t> tokens(prompt);
  for (int64_t i = 0; i < prompt; ++i)
    tokens[i] = (i + 1) % decoder.stats().vocabulary;
  constexpr double kNever = std::numeric_limits<double>::infinity();
  Generation best{decoder.stats().decode_fused_sites, kNever, kNever, tokens};
  for (int run = 0; run < kRuns; ++run) {
    GRAFT_RETURN_IF_ERROR(decoder.Reset());
    Clock::time_point start = Clock::now();
    GRAFT_RETURN_IF_ERROR(decoder.Feed(tokens));
    GRAFT_RETURN_IF_ERROR(decoder.Generate(1).status());
    best.prompt = std::min(best.prompt, MicrosecondsSince(start));
    start = Clock::now();
    GRAFT_RETURN_IF_ERROR(decoder.Generate(count).status());
    best.token = std::min(
        best.token, MicrosecondsSince(start) / static_cast<double>(count));
  }
  const std::vector<int64_t>& sequence = decoder.sequences()[0];
  best.tokens.assign(sequence.begin() + prompt, sequence.end());
  return best;
}

}  // namespace graft::bench

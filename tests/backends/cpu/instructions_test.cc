// What is particular to the CPU's other instructions: vectors, tiles and
// layouts.
#include <atomic>
#include <cstdlib>
#include <numeric>

#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/product/matmul.h"
#include "graft/backends/cpu/relayout.h"
#include "graft/backends/device.h"
#include "graft/ir/builder.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/parallel.h"
#include "graft/lowering/lowering.h"
#include "graft/tests/backends/cpu/instruction_sets.h"

namespace {
thread_local int64_t allocations = 0;
}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void* operator new(size_t bytes, const std::nothrow_t&) noexcept {
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

namespace graft::test {
namespace {

using CpuInstructionTest = InstructionSetTest;

// Matrices with gaps of NaN between their rows or columns.
struct Matrices {
  Matrices(const Tensor& values, Random& random) {
    const Extents& s = values.shape();
    const bool transposed = random.OneIn(2);
    const int64_t instruction = random.OneIn(8) ? 2 : 1;
    const int64_t pitch =
        s[transposed ? 1 : 2] * instruction + random.Pick({0, 3});
    const int64_t size = s[transposed ? 2 : 1] * pitch;
    memory = Tensor::FromDoubles(values.dtype(), {1}, {kNan});
    const TensorRef nan{
        memory.mutable_data(), values.dtype(), {s[0] * size}, {0}};
    Tensor all(values.dtype(), nan.shape);
    cpu::Copy(nan, TensorRef::Dense(all.mutable_data(), nan.dtype, nan.shape));
    memory = all;
    ref = {memory.mutable_data(),
           values.dtype(),
           s,
           {size, transposed ? instruction : pitch,
            transposed ? pitch : instruction}};
    cpu::Copy(Dense(values), ref);
  }

  static TensorRef Dense(const Tensor& tensor) {
    return TensorRef::Dense(const_cast<void*>(tensor.data()), tensor.dtype(),
                            tensor.shape());
  }

  Tensor Values() const {
    Tensor values(ref.dtype, ref.shape);
    cpu::Copy(ref, Dense(values));
    return values;
  }

  Tensor memory;
  TensorRef ref;
};

// `b` may have one matrix for all of `a`.
reference::Array Times(const Tensor& a, const Tensor& b) {
  const std::vector<double> left = a.ToDoubles();
  const std::vector<double> right = b.ToDoubles();
  const int64_t m = a.shape()[1];
  const int64_t k = a.shape()[2];
  const int64_t n = b.shape()[2];
  reference::Array c{{a.shape()[0], m, n}};
  c.values.resize(Product(c.shape));
  for (int64_t i = 0; i < a.size(); ++i) {
    const double x = left[i];
    const double* from = &right[(i / k / m % b.shape()[0] * k + i % k) * n];
    double* to = &c.values[i / k * n];
    for (int64_t j = 0; j < n; ++j) to[j] += x * from[j];
  }
  return c;
}

TEST_P(CpuInstructionTest, ProductsOfEveryLayoutMatchTheReference) {
  // Rows, depth and columns on both sides of each size that the kernels cut at.
  const std::vector<std::array<int64_t, 3>> shapes = {
      {1, 1, 1},     {1, 7, 5},    {1, 576, 192}, {2, 300, 83},  {3, 4200, 18},
      {5, 40, 1300}, {8, 33, 790}, {7, 270, 64},  {1, 20000, 3}, {9, 17, 31},
      {13, 400, 70}, {530, 5, 20}, {11, 6, 540},  {70, 150, 2}};
  Random random(3);
  for (const auto& [m, k, n] : shapes) {
    for (const DType dtype :
         {DType::kF32, DType::kF32, DType::kF16, DType::kBF16}) {
      const int64_t count = random.Pick({1, 1, 2});
      const Tensor a = random.Values(dtype, {count, m, k});
      const Tensor b = random.Values(dtype, {random.Int(1, count), k, n});
      const Matrices left(a, random);
      Matrices right(b, random);
      if (right.ref.shape[0] == 1) right.ref.strides[0] = 0;
      right.ref.shape[0] = count;
      const Matrices output(Tensor::FromDoubles(dtype, {count, m, n}, {kNan}),
                            random);
      cpu::Multiply(left.ref, right.ref, output.ref);
      EXPECT_TRUE(
          Near(output.Values(), Times(a, b), reference::Tolerance(dtype)))
          << m << " x " << k << " x " << n << " " << Name(dtype);
      const std::vector<double> all = output.memory.ToDoubles();
      EXPECT_EQ(
          std::ranges::count_if(all, [](double x) { return !std::isnan(x); }),
          count * m * n);
    }
  }
}

TEST_P(CpuInstructionTest, WideProductsOfEveryLayoutAreExact) {
  const std::vector<std::array<int64_t, 3>> shapes = {
      {1, 1, 1}, {5, 128, 32}, {7, 300, 33}, {200, 3, 5}, {13, 20, 290}};
  Random random(5);
  // Their products need more bits than f32 has, and their sums fewer than f64.
  const auto whole_numbers = [&](DType dtype, const Extents& shape) {
    std::vector<double> values(Product(shape));
    for (double& x : values) x = static_cast<double>(random.Int(-99999, 99999));
    return Tensor::FromDoubles(dtype, shape, values);
  };
  for (const auto& [m, k, n] : shapes) {
    for (const DType dtype : {DType::kF64, DType::kF64, DType::kI64}) {
      const Tensor a = whole_numbers(dtype, {2, m, k});
      const Tensor b = whole_numbers(dtype, {random.Int(1, 2), k, n});
      const Matrices left(a, random);
      Matrices right(b, random);
      if (right.ref.shape[0] == 1) right.ref.strides[0] = 0;
      right.ref.shape[0] = 2;
      const Matrices output(whole_numbers(dtype, {2, m, n}), random);
      cpu::Multiply(left.ref, right.ref, output.ref);
      EXPECT_EQ(output.Values().ToDoubles(), Times(a, b).values)
          << m << " x " << k << " x " << n << " " << Name(dtype);
    }
  }
}

TEST_P(CpuInstructionTest, ProductOfARowDoesNotDependOnAFewOthers) {
  Random random(4);
  Tensor a = random.Values(DType::kF32, {8, 530});
  Tensor b = random.Values(DType::kF32, {530, 200});
  for (const Extents& strides : {Extents{200, 1}, Extents{1, 530}}) {
    const auto run = [&](int64_t rows) {
      Tensor c(DType::kF32, {rows, 200});
      cpu::Multiply(TensorRef::Dense(a.mutable_data(), a.dtype(), {rows, 530}),
                    {b.mutable_data(), b.dtype(), b.shape(), strides},
                    Matrices::Dense(c));
      return c;
    };
    const Tensor all = run(8);
    for (int64_t rows = 1; rows < 8; ++rows)
      EXPECT_TRUE(all.bytes().starts_with(run(rows).bytes())) << rows;
  }
}

TEST_P(CpuInstructionTest, FunctionsAreAccurateAcrossTheirRange) {
  std::vector<double> values = {kNan, kInfinity, -kInfinity, 0, 1e-30, 88.5};
  for (int i = -2000; i < 2000; ++i) values.push_back(i * std::abs(i) * 2.2e-5);
  const Tensor x =
      Tensor::FromDoubles(DType::kF32, {std::ssize(values)}, values);
  for (const Fn fn :
       {Fn::kExp, Fn::kErf, Fn::kSigmoid, Fn::kTanh, Fn::kLog, Fn::kPow}) {
    for (const double exponent : {2.0, 3.0, -1.0}) {
      const Tensor y = Tensor::FromDoubles(DType::kF32, x.shape(), {exponent});
      const Tensor output(DType::kF32, x.shape());
      const std::array inputs = {Matrices::Dense(x), Matrices::Dense(y)};
      cpu::Apply(fn, std::span(inputs).first(Arity(fn)),
                 Matrices::Dense(output));
      for (int64_t i = 0; i < x.size(); ++i) {
        const double at = x.GetDouble(i);
        // The reference's sigmoid cancels in the tail.
        const double exact =
            RoundTo(DType::kF32,
                    fn == Fn::kSigmoid
                        ? 1 / (1 + std::exp(-at))
                        : reference::Apply(fn, DType::kF32, at, exponent, 0));
        // A few roundings.
        const double error =
            std::isfinite(exact) ? 5e-7 * std::abs(exact) + 1e-38 : 0;
        ASSERT_THAT(output.GetDouble(i),
                    testing::NanSensitiveDoubleNear(exact, error))
            << Name(fn) << " of " << at;
      }
      if (Arity(fn) == 1) break;
    }
  }
}

void ExpectAtSizes(const Graph& graph, const Range& range,
                   const std::function<void(TensorMap&)>& adjust = nullptr) {
  Session session = Must(Session::Create(graph, Must(OpenDevice("cpu")),
                                         {.bounds = {{"n", range}}}));
  Random random(5);
  for (const int64_t n : {range.max, range.min, (range.min + range.max) / 2}) {
    TensorMap inputs = random.InputsFor(graph, {{"n", n}});
    if (adjust) adjust(inputs);
    const TensorMap outputs = Must(session.Run(inputs));
    const std::vector<reference::Array> expected =
        Expected(graph, inputs, {{"n", n}});
    for (size_t i = 0; i < expected.size(); ++i) {
      const Tensor& output = outputs.at(graph.result_names[i]);
      EXPECT_TRUE(
          Near(output, expected[i], reference::Tolerance(output.dtype())))
          << graph.result_names[i] << " at " << n;
    }
  }
}

TEST_P(CpuInstructionTest, LongRowsMatchTheReference) {
  const Graph graph =
      ParseGraph(R"(graph(%x: f32[5,n], %g: f32[n], %s: f32[5,1]) {
    %soft = softmax(%x) {axis=1}
    %mean = reduce(%x) {kind=mean, axis=1}
    %at = reduce(%x) {kind=argmax, axis=1}
    %scaled = mul(%x, %s)
    %bad = isnan(%x)
    %picked = select(%bad, %g, %scaled)
    %half = cast(%picked) {to=f16}
    return %soft, %mean, %at, %half })");
  ExpectAtSizes(graph, {37, 4427}, [](TensorMap& inputs) {
    Tensor& x = inputs.at("x");
    const int64_t n = x.shape()[1];
    x.SetDouble(20, kNan);
    x.SetDouble(2 * n - 1, kNan);
    for (int64_t i = 0; i < n; ++i) x.SetDouble(2 * n + i, -kInfinity);
    for (const int64_t i : {int64_t{17}, n - 1}) x.SetDouble(3 * n + i, 9);
  });
}

constexpr std::string_view kGroupedScores =
    R"(graph(%q: f32[6,1,16], %k: f32[2,1,n,16], %s: f32[]) {
      %repeated = broadcast(%k) {shape=[2,3,n,16]}
      %heads = reshape(%repeated) {shape=[6,n,16]}
      %turned = transpose(%heads) {order=[0,2,1]}
      %scaled = mul(%turned, %s)
      %scores = matmul(%q, %scaled)
      return %scores })";

Program LowerForCpu(Graph graph) {
  graph.symbols["n"] = {1, 3000};
  LoweringOptions options{.outputs = {{9}}};
  for (size_t i = 0; i < graph.body.parameters().size(); ++i)
    options.inputs.push_back({static_cast<int>(i)});
  return Must(Lower(graph, options));
}

TEST(RelayoutTest, SharedKeysAreNeitherRepeatedNorTransposed) {
  const Graph graph = ParseGraph(kGroupedScores);
  const std::vector<Instruction> instructions =
      cpu::Relayout(LowerForCpu(graph));
  ASSERT_EQ(instructions.size(), 2);
  EXPECT_EQ(ElementCount(instructions[0].output.shape), Dim::Symbol("n") * 32);
  EXPECT_TRUE(instructions[0].inputs[0].Reshaped({Dim::Symbol("n") * 32}));
  ExpectAtSizes(graph, {1, 40});
  ExpectAtSizes(graph, {0, 40});
}

TEST(RelayoutTest, CopyStaysWhileItsSourceIsOverwritten) {
  const Graph graph = ParseGraph(R"(graph(%x: f32[2,3]) {
    %turned = transpose(%x) {order=[1,0]}
    %flat = reshape(%turned) {shape=[6]}
    %negated = neg(%flat)
    return %negated })");
  Program program = LowerForCpu(graph);
  EXPECT_EQ(cpu::Relayout(program).size(), 1);
  Instruction overwrite{Iota{6}, "", {}, {0, DType::kF32, 0, {6}, {1}}};
  program.instructions.insert(program.instructions.begin() + 1, overwrite);
  EXPECT_EQ(cpu::Relayout(program).size(), 3);
}

TEST(CpuExecutableTest, LaunchesAtGrowingSizesDoNotAllocate) {
  const Program program = LowerForCpu(ParseGraph(
      R"(graph(%q: f32[1,2,1,16], %k: f32[1,1,n,16], %i: i64[2]) {
        %fused = attention(%q, %k, %k) {scale=0.25}
        %turned = transpose(%k) {order=[0,1,3,2]}
        %scores = matmul(%fused, %turned)
        %weights = softmax(%scores) {axis=3}
        %sums = matmul(%weights, %k)
        %mean = reduce(%sums) {kind=mean, axis=3}
        %scaled = mul(%sums, %mean)
        %picked = gather(%scaled, %i) {axis=1}
        return %picked })"));
  const std::shared_ptr<Device> device = Must(OpenDevice("cpu"));
  std::vector<Buffer> buffers;
  std::vector<void*> addresses;
  while (addresses.size() < program.buffers.size())
    addresses.push_back(
        buffers.emplace_back(Must(device->Allocate(1 << 20))).get());
  const std::unique_ptr<Executable> executable =
      Must(device->Compile(program, addresses));
  // Inside a loop as wide as the pool, all instructions stay on the counting
  // thread.
  std::atomic<bool> done = false;
  std::atomic<int> arrived = 0;
  ParallelFor(ThreadCount(), [&](size_t) {
    if (++arrived < ThreadCount()) return done.wait(false);
    SymbolValues sizes = {{"n", 1}};
    EXPECT_OK(executable->Launch(sizes));
    const int64_t before = allocations;
    for (int64_t& n = sizes["n"]; n <= 3000; n += 37)
      executable->Launch(sizes).IgnoreError();
    EXPECT_EQ(allocations, before);
    done = true;
    done.notify_all();
  });
  EXPECT_OK(executable->Wait());
}

// A chain of layout ops and arithmetic, with a second reader on the way.
Graph RandomChain(Random& random) {
  Builder b;
  Value x = b.Input("x", {DType::kF32, {2, Dim::Symbol("n"), 3}});
  std::vector<std::pair<std::string, Value>> results;
  for (int i = 0; i < 9; ++i) {
    Shape shape = b.type(x).shape;
    const int64_t axis = random.Int(0, std::ssize(shape) - 1);
    const int64_t choice = random.Int(0, 7);
    if (choice == 0 && shape.size() < 5) {
      shape.insert(shape.begin() + axis, 1);
      x = b.ReshapeTo(x, shape);
      shape[axis] = 2;
      x = b.Add(Broadcast{shape}, {x});
    } else if (choice <= 2 && axis > 0 && shape.size() > 2) {
      shape[axis - 1] = shape[axis - 1] * shape[axis];
      shape.erase(shape.begin() + axis);
      x = b.ReshapeTo(x, shape);
    } else if (choice <= 4) {
      Extents order(shape.size());
      std::iota(order.begin(), order.end(), 0);
      std::shuffle(order.begin(), order.end(), random.engine());
      x = b.Add(Transpose{order}, {x});
    } else if (choice == 5 && shape[axis].is_constant() && shape[axis] != 1) {
      x = b.Add(Slice{axis, random.Int(0, 1), shape[axis] - 1}, {x});
    } else if (choice == 6) {
      results.emplace_back(fmt::format("y{}", i), b.Apply(Fn::kAdd, {x, x}));
    } else {
      x = b.Apply(Fn::kTanh, {x});
    }
  }
  Extents order(b.type(x).rank());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.back(), order.end()[-2]);
  results.emplace_back("z", b.Add(MatMul{}, {x, b.Add(Transpose{order}, {x})}));
  return Must(b.Finish(results));
}

TEST(RelayoutTest, RandomChainsMatchTheReference) {
  for (uint64_t seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    ExpectAtSizes(RandomChain(random), {random.Int(0, 2), 4});
  }
}

GRAFT_ON_EVERY_INSTRUCTION_SET(CpuInstructionTest);

}  // namespace
}  // namespace graft::test

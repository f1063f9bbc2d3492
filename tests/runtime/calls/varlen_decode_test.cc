// Decode steps on aligned pages. On a Hopper GPU their blocks deal the requests
// out for themselves, and start before the indices are checked.
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/parallel.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using enum VarlenInput;
using VarlenDecodeTest = DeviceTest;

// Each request appends one token, to have that many keys.
VarlenCase DecodeStep(const Extents& keys, int64_t page_size,
                      int64_t kv_heads) {
  constexpr int64_t kWidth = 8;
  Random random(keys.size());
  const int64_t batch = std::ssize(keys);
  const int64_t entries = CeilDiv(std::ranges::max(keys), page_size);
  std::vector<std::pair<int64_t, int64_t>> lengths;
  Extents pool;
  for (const int64_t length : keys) {
    lengths.emplace_back(1, length);
    pool.resize(pool.size() + CeilDiv(length, page_size));
  }
  std::iota(pool.begin(), pool.end(), 0);
  std::ranges::shuffle(pool, random.engine());
  Tensor table = Tensor::FromInts(DType::kI64, {batch, entries}, {-1});
  auto page = pool.begin();
  for (int64_t i = 0; i < table.size(); ++i) {
    if (i % entries * page_size < keys[i / entries]) table.SetInt(i, *page++);
  }
  VarlenCase c{.query = random.Values(DType::kF16, {batch, kv_heads, kWidth}),
               .inputs = {{kKvcacheStart, table}},
               .options = {.max_seqlen_q = 1}};
  c.SetLengths(lengths);
  for (const VarlenInput input : {kKey, kValue})
    c.inputs[input] = random.Values(DType::kF16, c.query.shape());
  for (const VarlenInput input : {kPastKey, kPastValue})
    c.inputs[input] = random.Values(
        DType::kF16, {std::ssize(pool), page_size, kv_heads, kWidth});
  return c;
}

// Uneven lengths make more pieces than there are blocks.
TEST_P(VarlenDecodeTest, EvenAndUnevenBatchesMatchTheReference) {
  constexpr std::array kBatches = {1, 7, 12, 19, 40, 100};
  ParallelFor(2 * kBatches.size(), [&](size_t i) {
    const int batch = kBatches[i / 2];
    Extents keys(batch, (on_gpu() ? 21000 : 2000) / std::max(batch, 7));
    for (int j = 0; i % 2 == 1 && j < batch; ++j)
      keys[j] = j == batch / 2 ? 2 * keys[j] + 1500 : 1 + j * 37 % keys[j];
    const VarlenCase c =
        DecodeStep(keys, std::array{16, 4, 3, 64, 1}[i % 5], 8);
    const std::shared_ptr<Device> own = OpenAnother();
    DeviceTensors memory(*own);
    const VarlenArguments arguments = memory.ArgumentsFor(c);
    const std::vector<Tensor> results = memory.Run(arguments);
    EXPECT_TRUE(c.Accepts(results)) << "case " << i;
    EXPECT_EQ(memory.Run(arguments)[0].bytes(), results[0].bytes())
        << "case " << i;
  });
}

TEST_P(VarlenDecodeTest, WildIndicesAreRefusedAndNothingIsWritten) {
  const auto table = [](VarlenCase& c) -> Tensor& {
    return c.inputs[kKvcacheStart];
  };
  const auto queries = [](VarlenCase& c) -> Tensor& { return c.cu_seqlens_q; };
  const auto keys = [](VarlenCase& c) -> Tensor& { return c.cu_seqlens_k; };
  DeviceTensors memory(*device());
  for (const Extents& lengths : {Extents{700, 9, 40}, Extents(40, 50)}) {
    for (const auto indices : {+table, +queries, +keys}) {
      for (const int64_t wild : {-1, INT32_MAX, INT32_MIN}) {
        VarlenCase c = DecodeStep(lengths, 16, 8);
        indices(c).SetInt(1, wild);
        const VarlenArguments a = memory.ArgumentsFor(c);
        const auto snapshot = [&] {
          return std::string(memory.Get(a.output).bytes()) +
                 std::string(memory.Get(a.past_key).bytes());
        };
        const std::string before = snapshot();
        EXPECT_EQ(GroupQueryAttentionVarlen(*device(), a, memory.ContextFor(a))
                      .code(),
                  absl::StatusCode::kInvalidArgument);
        EXPECT_TRUE(snapshot() == before) << wild;
      }
    }
  }
}

GRAFT_ON_BOTH_BACKENDS(VarlenDecodeTest);

}  // namespace
}  // namespace graft::test

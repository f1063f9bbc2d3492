#include "graft/runtime/paged_kv_cache.h"

#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {
namespace {

using enum VarlenInput;
using Growth = PagedKvCache::Growth;

constexpr int64_t kLength = 60;
constexpr int64_t kWidth = 16;

PagedKvCacheOptions SmallPool() {
  return {.layers = 2,
          .kv_heads = 1,
          .head_dim = kWidth,
          .dtype = DType::kF32,
          .block_size = 4,
          .blocks = 45,
          .max_requests = 3,
          .max_blocks_per_request = 15};
}

// A whole sequence, and what attention over all of it at once gives.
struct Sequence {
  PagedKvCache::RequestId id = 0;
  VarlenCase whole;
  reference::Array expected;
  int64_t done = 0;
};

class PagedKvCacheTest : public DeviceTest {
 protected:
  Sequence Join(PagedKvCache& cache, const PagedKvCacheOptions& options) {
    Sequence s{cache.Allocate(),
               {random_.Values(DType::kF32, {kLength, 1, kWidth})}};
    s.whole.SetLengths({{kLength, kLength}});
    s.whole.inputs = {
        {kKey, random_.Values(DType::kF32, s.whole.query.shape())},
        {kValue, random_.Values(DType::kF32, s.whole.query.shape())},
        {kRopeCos, cos_},
        {kRopeSin, sin_},
        {kKeptPrefix,
         Tensor::FromInts(DType::kI32, {}, {options.kept_prefix})}};
    s.whole.options.sliding_window = options.sliding_window;
    s.expected = s.whole.Expected()[0];
    return s;
  }

  // Feeds each sequence a few tokens, and checks their outputs.
  void Step(PagedKvCache& cache, std::vector<Sequence>& live) {
    std::vector<Growth> step;
    std::array<std::vector<double>, 4> packed;  // Query, key, value, expected.
    for (Sequence& s : live) {
      const int64_t count =
          std::min(random_.Pick<int64_t>({0, 1, 1, 1, 7}), kLength - s.done);
      step.push_back({s.id, count});
      const std::array sources = {
          s.whole.query.ToDoubles(), s.whole.inputs[kKey].ToDoubles(),
          s.whole.inputs[kValue].ToDoubles(), s.expected.values};
      for (size_t i = 0; i < packed.size(); ++i) {
        packed[i].insert(packed[i].end(), sources[i].begin() + s.done * kWidth,
                         sources[i].begin() + (s.done + count) * kWidth);
      }
      s.done += count;
    }
    const Extents shape = {std::ssize(packed[0]) / kWidth, 1, kWidth};
    DeviceTensors memory(*device());
    const auto put = [&](size_t i) {
      return memory.Put(Tensor::FromDoubles(DType::kF32, shape, packed[i]));
    };
    VarlenArguments a{.query = put(0),
                      .key = put(1),
                      .value = put(2),
                      .rope_cos = memory.Put(cos_),
                      .rope_sin = memory.Put(sin_),
                      .output = memory.Poisoned(DType::kF32, shape)};
    ASSERT_OK(cache.Attach(Must(cache.Grow(step)), 1, a));
    EXPECT_TRUE(Near(memory.Run(a)[0], {shape, packed[3]},
                     reference::Tolerance(DType::kF32)));
  }

  // Seven sequences pass through, three at a time.
  void Serve(const PagedKvCacheOptions& options) {
    PagedKvCache cache = Must(PagedKvCache::Create(device(), options));
    std::vector<Sequence> live;
    for (int waiting = 7; waiting > 0 || !live.empty();) {
      if (waiting > 0 && live.size() < 3 &&
          (live.empty() || random_.OneIn(4))) {
        live.push_back(Join(cache, options));
        --waiting;
      }
      Step(cache, live);
      for (const Sequence& s : live)
        ASSERT_EQ(Must(cache.Length(s.id)), s.done);
      std::erase_if(live, [&](const Sequence& s) {
        return s.done == kLength && cache.Free(s.id).ok();
      });
    }
    EXPECT_EQ(cache.free_blocks(), options.blocks);
  }

 private:
  Random random_{1};
  Tensor cos_ = random_.Values(DType::kF32, {kLength, kWidth / 2}, 0.7);
  Tensor sin_ = random_.Values(DType::kF32, {kLength, kWidth / 2}, 0.7);
};

TEST_P(PagedKvCacheTest, RequestsThatJoinAndLeaveGetTheirOwnAnswers) {
  Serve(SmallPool());
}

TEST_P(PagedKvCacheTest, BlocksBehindTheWindowAreReused) {
  for (const int64_t kept_prefix : {0, 5}) {
    PagedKvCacheOptions options = SmallPool();
    options.sliding_window = 6;
    options.kept_prefix = kept_prefix;
    // Fewer than half of what the sequences need without dropping.
    options.max_blocks_per_request = 6;
    options.blocks = 18;
    Serve(options);
  }
}

TEST_P(PagedKvCacheTest, AFailedStepChangesNothing) {
  PagedKvCacheOptions options = SmallPool();
  options.blocks = 20;
  PagedKvCache cache = Must(PagedKvCache::Create(device(), options));
  const PagedKvCache::RequestId a = cache.Allocate();
  const PagedKvCache::RequestId b = cache.Allocate();
  const auto grow = [&](const std::vector<Growth>& step) {
    return cache.Grow(step).status();
  };
  ASSERT_OK(grow({{a, 41}}));
  EXPECT_EQ(grow({{a, 1}, {b, 37}}).code(),
            absl::StatusCode::kResourceExhausted);
  EXPECT_ERROR(grow({{b, 1}, {a, 20}}),
               "would hold 16 blocks, above max_blocks_per_request 15");
  EXPECT_ERROR(grow({{a, 1}, {a, 1}}), "twice");
  EXPECT_ERROR(grow({{a, -1}}), "cannot grow by -1 tokens");
  EXPECT_ERROR(grow({{7, 1}}), "request 7 is not in the cache");
  EXPECT_EQ(cache.free_blocks(), 9);
  EXPECT_EQ(Must(cache.Length(a)), 41);
  EXPECT_OK(grow({{a, 1}, {b, 36}}));
  ASSERT_OK(cache.Free(a));
  EXPECT_ERROR(cache.Free(a), "not in the cache");
  EXPECT_EQ(cache.free_blocks(), 11);
  options.block_size = 0;
  EXPECT_ERROR(PagedKvCache::Create(device(), options), "block_size is 0");
}

GRAFT_ON_BOTH_BACKENDS(PagedKvCacheTest);

}  // namespace
}  // namespace graft::test

// Laws of attention that need no reference, through the C interface. RapidCheck
// shrinks a failure to a small case; RC_PARAMS="seed=N max_success=N" varies
// the search.
#include <rapidcheck.h>

#include <cmath>

#include "graft/tests/support/c_tensors.h"
#include "graft/tests/support/devices.h"

namespace graft::test {
namespace {

struct AttentionInputs {
  Tensor query;
  Tensor key;
  Tensor value;
  bool causal = false;
};

// Every query sees a key.
AttentionInputs DrawInputs() {
  const auto draw = [](const char* name, int64_t min, int64_t max) {
    return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(min, max + 1))
                .as(name);
  };
  const int64_t kv_heads = draw("kv heads", 1, 2);
  const int64_t heads = kv_heads * draw("group", 1, 3);
  const int64_t queries = draw("queries", 1, 70);
  const int64_t keys = queries + draw("past", 0, 70);
  Random random(draw("seed", 0, 1 << 20));
  return {random.Values(DType::kF32, {1, heads, queries, 32}),
          random.Values(DType::kF32, {1, kv_heads, keys, 32}),
          random.Values(DType::kF32, {1, kv_heads, keys, 32}),
          draw("causal", 0, 1) == 1};
}

// `tensor` with each element replaced by f(element, token, channel).
Tensor Mapped(const Tensor& tensor,
              const std::function<double(double, int64_t, int64_t)>& f) {
  Tensor result(tensor.dtype(), tensor.shape());
  const int64_t width = tensor.shape()[3];
  for (int64_t i = 0; i < tensor.size(); ++i)
    result.SetDouble(
        i, f(tensor.GetDouble(i), i / width % tensor.shape()[2], i % width));
  return result;
}

// Each of two f32 results may be the tolerance away from the truth.
bool Agree(const Tensor& a, const Tensor& b) {
  return Near(a, reference::Array::From(b),
              2 * reference::Tolerance(DType::kF32));
}

// The sum of products, and the size that its rounding errors scale with.
std::pair<double, double> InnerProduct(const Tensor& a, const Tensor& b) {
  std::pair<double, double> sums;
  for (int64_t i = 0; i < a.size(); ++i) {
    sums.first += a.GetDouble(i) * b.GetDouble(i);
    sums.second += std::pow(a.GetDouble(i), 2);
  }
  return {sums.first, std::sqrt(sums.second)};
}

class PropertyTest : public DeviceTest {
 protected:
  static void Holds(const std::function<void()>& law) {
    setenv("RC_PARAMS", "seed=1 max_success=40", /*overwrite=*/0);
    EXPECT_TRUE(rc::check([&] { law(); }));
  }

  // The output, then the gradients of the query, key and value if asked for.
  std::vector<Tensor> Attention(const AttentionInputs& in,
                                const Tensor* output_gradient = nullptr) {
    CTensors t(*device());
    const graft_attention_args forward = {.size = sizeof(forward),
                                          .query = t.Put(in.query),
                                          .key = t.Put(in.key),
                                          .value = t.Put(in.value),
                                          .output = t.PoisonedLike(in.query),
                                          .causal = in.causal};
    RC_ASSERT(graft_attention(&forward, t.stream()) == GRAFT_OK);
    if (output_gradient == nullptr) return {t.Get(forward.output)};
    const graft_backward_args backward = {
        sizeof(backward), t.Put(*output_gradient), t.PoisonedLike(in.query),
        t.PoisonedLike(in.key), t.PoisonedLike(in.value)};
    RC_ASSERT(graft_attention_backward(&forward, &backward, t.stream()) ==
              GRAFT_OK);
    return {t.Get(forward.output), t.Get(backward.query_gradient),
            t.Get(backward.key_gradient), t.Get(backward.value_gradient)};
  }
};

TEST_P(PropertyTest, EqualValuesPassThrough) {
  Holds([&] {
    AttentionInputs in = DrawInputs();
    const auto by_channel = [](double, int64_t, int64_t c) { return c - 9.0; };
    in.value = Mapped(in.value, by_channel);
    RC_ASSERT(Agree(Attention(in)[0], Mapped(in.query, by_channel)));
  });
}

TEST_P(PropertyTest, AVectorAddedToEveryKeyChangesNothing) {
  Holds([&] {
    AttentionInputs in = DrawInputs();
    const Tensor before = Attention(in)[0];
    in.key = Mapped(
        in.key, [](double x, int64_t, int64_t c) { return x + std::sin(c); });
    RC_ASSERT(Agree(Attention(in)[0], before));
  });
}

TEST_P(PropertyTest, ACausalQueryIgnoresLaterKeys) {
  Holds([&] {
    AttentionInputs in = DrawInputs();
    in.causal = true;
    const int64_t queries = in.query.shape()[2];
    const int64_t changed = *rc::gen::inRange<int64_t>(0, queries);
    const auto earlier = [&](double x, int64_t token, int64_t) {
      return token < changed ? x : 0;
    };
    const Tensor before = Mapped(Attention(in)[0], earlier);
    for (Tensor* tensor : {&in.key, &in.value}) {
      *tensor = Mapped(*tensor, [&](double x, int64_t token, int64_t) {
        return token < tensor->shape()[2] - queries + changed ? x : 3 - x;
      });
    }
    RC_ASSERT(Agree(Mapped(Attention(in)[0], earlier), before));
  });
}

// The output is linear in the values, and depends on queries and keys only
// through their products.
TEST_P(PropertyTest, GradientsObeyEulersIdentities) {
  Holds([&] {
    const AttentionInputs in = DrawInputs();
    const Tensor upstream = Random(1).Values(DType::kF32, in.query.shape());
    const std::vector<Tensor> r = Attention(in, &upstream);
    const auto equal = [](auto a, auto b) {
      return std::abs(a.first - b.first) <=
             reference::Tolerance(DType::kF32) * (1 + a.second + b.second);
    };
    RC_ASSERT(
        equal(InnerProduct(r[3], in.value), InnerProduct(r[0], upstream)));
    RC_ASSERT(equal(InnerProduct(r[1], in.query), InnerProduct(r[2], in.key)));
  });
}

GRAFT_ON_BOTH_BACKENDS(PropertyTest);

}  // namespace
}  // namespace graft::test

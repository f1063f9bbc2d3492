// Cases for the gradients of attention, and the calls that compute them.
#pragma once

#include "graft/runtime/dense_attention.h"
#include "graft/tests/support/devices.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {

struct Sizes {
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t kv_heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;
  int64_t head_dim = 64;
  int64_t value_dim = head_dim;
};

struct GradientCase {
  GradientCase(DType dtype, const Sizes& s, Attention options,
               uint64_t seed = 1)
      : op(std::move(options)) {
    Random random(seed);
    query = random.Values(dtype, {s.batch, s.heads, s.queries, s.head_dim});
    key = random.Values(dtype, {s.batch, s.kv_heads, s.keys, s.head_dim});
    value = random.Values(dtype, {s.batch, s.kv_heads, s.keys, s.value_dim});
    upstream = random.Values(dtype, {s.batch, s.heads, s.queries, s.value_dim});
  }

  // The bias comes first.
  void Add(AttentionInput input, Tensor side) {
    op.inputs.push_back(input);
    sides.push_back(std::move(side));
  }

  std::vector<reference::Array> Operands() const {
    std::vector arrays = {reference::Array::From(query),
                          reference::Array::From(key),
                          reference::Array::From(value)};
    for (const Tensor& side : sides)
      arrays.push_back(reference::Array::From(side));
    return arrays;
  }
  std::vector<reference::Array> Expected() const {
    return reference::AttendBackward(op, Operands(),
                                     reference::Array::From(upstream));
  }
  std::string ToString() const {
    return fmt::format(
        "q {}, v {}, scale {}, softcap {}, causal {}, window {}, offset {}, {}",
        query.type().ToString(), value.type().ToString(), op.scale, op.softcap,
        op.causal, op.window, op.offset.ToString(), Name(op.head_order));
  }

  Attention op;
  Tensor query;
  Tensor key;
  Tensor value;
  Tensor upstream;
  std::vector<Tensor> sides;
};

// The order of the axes in memory, and the gap after each row.
using Layout = std::pair<Extents, int64_t>;

inline void ExpectNear(const std::vector<Tensor>& gradients,
                       const std::vector<reference::Array>& expected) {
  for (size_t i = 0; i < gradients.size(); ++i) {
    EXPECT_TRUE(Near(gradients[i], expected[i],
                     reference::Tolerance(gradients[i].dtype())))
        << "the gradient of operand " << i;
  }
}

inline BackwardArguments WithCudnn(BackwardArguments a) {
  a.deterministic = false;
  return a;
}

// Calls on one device, and their memory.
class Calls {
 public:
  explicit Calls(std::shared_ptr<Device> device)
      : device_(std::move(device)), memory_(*device_) {}

  DeviceTensors& memory() { return memory_; }

  // With a poisoned workspace.
  template <class Arguments>
  CallContext ContextFor(const Arguments& arguments) {
    const int64_t bytes = Must(WorkspaceBytes(*device_, arguments));
    return {.workspace = memory_.Poisoned(DType::kI8, {bytes}).data,
            .workspace_bytes = bytes};
  }

  // Runs the forward call. The tensors take the layouts in turn.
  BackwardArguments Forward(const GradientCase& c,
                            const std::vector<Layout>& layouts = {{}}) {
    size_t turn = 0;
    const auto put = [&](const Tensor& tensor) {
      const auto& [order, gap] = layouts[turn++ % layouts.size()];
      return memory_.Put(tensor, order, gap);
    };
    const Extents& q = c.query.shape();
    BackwardArguments a{
        .query = put(c.query),
        .key = put(c.key),
        .value = put(c.value),
        .output = put(c.upstream),
        .log_sum_exp = memory_.Poisoned(DType::kF32, {q[0], q[1], q[2]}),
        .output_gradient = put(c.upstream),
        .query_gradient = put(c.query),
        .key_gradient = put(c.key),
        .value_gradient = put(c.value),
        .options = c.op};
    for (const Tensor& side : c.sides)
      (side.dtype() == DType::kBool ? a.mask : a.bias) = put(side);
    const FlashArguments forward{.query = a.query,
                                 .key = a.key,
                                 .value = a.value,
                                 .bias = a.bias,
                                 .mask = a.mask,
                                 .output = a.output,
                                 .log_sum_exp = a.log_sum_exp,
                                 .options = c.op};
    Must(Attend(*device_, forward, ContextFor(forward)));
    return a;
  }

  // Gives the arguments poisoned gradients of their own, laid out as before.
  BackwardArguments Fresh(BackwardArguments a) {
    for (TensorRef* gradient :
         {&a.query_gradient, &a.key_gradient, &a.value_gradient}) {
      int64_t span = 1;
      for (int axis = 0; axis < gradient->rank(); ++axis)
        span = std::max(span, gradient->shape[axis] * gradient->strides[axis]);
      gradient->data = memory_.Poisoned(gradient->dtype, {span}).data;
    }
    return a;
  }

  // Each of the device's kernels that takes the arguments.
  std::vector<BackwardArguments> ByEachKernel(BackwardArguments a) {
    std::vector<BackwardArguments> all;
    for (const KernelEnvelope& kernel : BuiltinKernels()) {
      a.options.kernel = kernel.name;
      if (WorkspaceBytes(*device_, a).ok()) all.push_back(Fresh(a));
    }
    EXPECT_FALSE(all.empty());
    return all;
  }

  std::vector<Tensor> Gradients(const BackwardArguments& a) {
    return {memory_.Get(a.query_gradient), memory_.Get(a.key_gradient),
            memory_.Get(a.value_gradient)};
  }

  std::vector<Tensor> Backward(const BackwardArguments& a) {
    Must(AttendBackward(*device_, a, ContextFor(a)));
    return Gradients(a);
  }

  void ExpectRight(const GradientCase& c, const BackwardArguments& arguments) {
    const std::vector<reference::Array> expected = c.Expected();
    for (const BackwardArguments& a : ByEachKernel(arguments)) {
      SCOPED_TRACE(a.options.kernel + ": " + c.ToString());
      ExpectNear(Backward(a), expected);
    }
  }
  void ExpectRight(const GradientCase& c) { ExpectRight(c, Forward(c)); }

 private:
  std::shared_ptr<Device> device_;
  DeviceTensors memory_;
};

}  // namespace graft::test

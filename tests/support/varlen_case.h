// A packed attention call in host memory, and ways to run it.
#pragma once

#include <map>

#include "graft/runtime/attention.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

struct VarlenCase {
  Tensor query;
  Tensor cu_seqlens_q;
  Tensor cu_seqlens_k;
  std::map<VarlenInput, Tensor> inputs;
  VarlenOptions options;

  // One pair of (queries, keys) for each request.
  void SetLengths(const std::vector<std::pair<int64_t, int64_t>>& lengths,
                  DType dtype = DType::kI32);
  bool Has(VarlenInput input) const { return inputs.contains(input); }

  // The outputs are "0", the attention, and "1" and "2", the present caches.
  Graph ToGraph() const;
  TensorMap Inputs() const;
  std::vector<reference::Array> Expected() const;
  // Whether the op's results are those of the reference.
  testing::AssertionResult Accepts(const std::vector<Tensor>& results) const;
};

// Any combination of arguments. What must not be read is NaN, as is block 0.
// With `prompt`, requests have few heads and up to that many queries.
VarlenCase RandomVarlenCase(Random& random, int64_t prompt = 0);

// One head of width 4 and zero queries over a continuous cache of capacity 8,
// whose key j of every request has the value j + 1. It only reads.
VarlenCase FlatVarlenCase(
    const std::vector<std::pair<int64_t, int64_t>>& lengths,
    DType dtype = DType::kF16);

// Tensors in a device's memory, alive as long as this is.
class DeviceTensors {
 public:
  explicit DeviceTensors(Device& device) : device_(device) {}

  // With `order`, the axes lie in memory in that order, and `gap` elements
  // follow each run of the last of them.
  TensorRef Put(const Tensor& tensor, const Extents& order = {},
                int64_t gap = 0);
  // All bits set: NaN in every float type.
  TensorRef Poisoned(DType dtype, const Extents& shape,
                     const Extents& order = {}, int64_t gap = 0);
  void Overwrite(const TensorRef& dense, const Tensor& tensor);
  Tensor Get(const TensorRef& tensor);

  // With a poisoned workspace.
  CallContext ContextFor(const VarlenArguments& arguments);
  // The output is poisoned. With `random`, layouts vary and presents may be
  // copies.
  VarlenArguments ArgumentsFor(const VarlenCase& c, Random* random = nullptr);
  // Makes the call; the output and any present caches.
  std::vector<Tensor> Run(const VarlenArguments& arguments);

 private:
  Device& device_;
  std::vector<Buffer> buffers_;
};

}  // namespace graft::test

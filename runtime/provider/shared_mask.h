// A mask that ONNX Runtime computes for several sites comes as a tensor of
// queries by keys. The whole model tells which band it may be. Where its
// elements bear that out, the claim runs with the band and a flag for each key,
// so that kernels skip what is hidden and read none of the tensor.
#pragma once

#include "graft/frontends/onnx/editing/node_list.h"
#include "graft/ir/attention.h"
#include "graft/ir/tensor_ref.h"

namespace graft::onnx {

// Within the band a kept key has one value. All else has the other.
struct CompactMask {
  Tensor kept;  // Bool, as the mask with one row.
  Tensor shown;
  Tensor hidden;

  // Masks with the same key can share their nodes.
  std::string key() const;
};

class SharedMask {
 public:
  // The offset of `op` is constant.
  SharedMask(std::string name, Type type, const Attention& op);

  const std::string& name() const { return name_; }
  Type KeptType() const;

  // Empty unless that says exactly the same, and is worth it.
  std::optional<CompactMask> Compress(const TensorRef& mask) const;
  // Adds nodes that make the mask again from its shape and from the value
  // `kept`. Returns its new name.
  absl::StatusOr<std::string> Write(const CompactMask& mask,
                                    const std::string& kept,
                                    NodeList& out) const;

 private:
  class Reader;

  std::string name_;
  Type type_;
  bool causal_;
  int64_t window_;
  int64_t offset_;
};

}  // namespace graft::onnx

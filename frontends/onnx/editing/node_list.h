// New nodes for a model, under names that it does not have yet.
#pragma once

#include <absl/container/flat_hash_set.h>

#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {

// The opset that new nodes are written in: the first with Attention.
inline constexpr int64_t kWrittenOpset = 23;

class Names {
 public:
  Names() = default;
  explicit Names(pb::ModelProto& model);

  // Free among both nodes and values, anywhere in the model.
  std::string Fresh(std::string_view stem);

 private:
  absl::flat_hash_set<std::string> taken_;
  int64_t count_ = 0;
};

class NodeList {
 public:
  explicit NodeList(Names& names) : names_(names) {}

  // Both return the name of the node's output.
  std::string Add(const std::string& op, const std::vector<std::string>& inputs,
                  const std::vector<pb::AttributeProto>& attributes = {});
  std::string Constant(const Tensor& value);
  // A vector of i64.
  std::string Ints(const std::vector<int64_t>& values);

  Names& names() const { return names_; }

  std::vector<pb::NodeProto> nodes;

 private:
  Names& names_;
};

}  // namespace graft::onnx

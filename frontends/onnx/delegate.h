// For ops that contain another op, as a fused convolution does its activation.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

using FloatAttributes = std::map<std::string, double>;

// The first output of an op of this type, which has the node's own attributes.
// Any further outputs become the node's.
Value LowerAs(NodeContext& c, const std::string& type,
              std::vector<Value> inputs);

// Likewise with these attributes instead.
Value LowerWith(NodeContext& c, const std::string& type,
                std::vector<Value> inputs, const FloatAttributes& attributes);

// An activation as recurrent and fused ops name it, in any case of letters.
class Activation {
 public:
  static absl::StatusOr<Activation> Named(const std::string& name);

  // The names of its parameters, in their order. Each has a default.
  const std::vector<std::string>& parameters() const { return parameters_; }
  void Set(const std::string& parameter, double value) {
    values_[parameter] = value;
  }

  Value Apply(NodeContext& c, Value x) const;

 private:
  std::string type_;
  std::vector<std::string> parameters_;
  FloatAttributes values_;
};

}  // namespace graft::onnx

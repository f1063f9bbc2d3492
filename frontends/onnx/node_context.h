// What the lowering of one ONNX node works with.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graft/frontends/onnx/size_solver.h"
#include "graft/frontends/onnx/tensor_reader.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"

namespace graft::onnx {

class NodeContext {
 public:
  // An omitted input is an invalid Value.
  NodeContext(const pb::NodeProto& node, std::vector<Value> inputs,
              FoldingBuilder& builder, SizeSolver& solver,
              TensorReader& tensors)
      : node_(node),
        inputs_(std::move(inputs)),
        builder_(builder),
        solver_(solver),
        tensors_(tensors) {}

  FoldingBuilder& builder() { return builder_; }
  SizeSolver& solver() { return solver_; }
  TensorReader& tensors() { return tensors_; }

  const std::vector<Value>& inputs() const { return inputs_; }
  Value input(size_t i) const {
    return i < inputs_.size() ? inputs_[i] : Value{};
  }
  Type type(Value value) const { return builder_.type(value); }
  Shape shape(Value value) const { return builder_.type(value).shape; }
  int output_count() const { return node_.output_size(); }
  // A lowering returns the first output and adds the others here, in order.
  std::vector<Value>& further_outputs() { return further_outputs_; }

  // Null if the node does not have it.
  const pb::AttributeProto* Attribute(std::string_view name) const;
  int64_t Int(std::string_view name, int64_t otherwise) const;
  double Float(std::string_view name, double otherwise) const;
  std::string String(std::string_view name, const std::string& otherwise) const;

  // The elements of an input that must not depend on tensor data.
  absl::StatusOr<std::vector<Dim>> Sizes(size_t input) const;
  // Constant integers from an input or, in older opsets, from the attribute.
  // Empty if the node has neither.
  absl::StatusOr<std::vector<int64_t>> Ints(
      size_t input, std::string_view attribute = "") const;

  // `value` with one extent rewritten as `extent`, which it is taken to equal.
  Value Fit(Value value, int64_t axis, const Dim& extent);
  // `value` with 1 for an extent that is 1 unless an input is empty.
  Value FitIfOne(Value value, int64_t axis);
  // Fits the values so that they broadcast, leaving out `skipped` last axes.
  void FitForBroadcast(std::vector<Value>& values, int skipped = 0);
  // An elementwise op with ONNX's broadcasting.
  Value Apply(Fn fn, std::vector<Value> operands);
  Value MatMul(Value left, Value right);
  // A vector of sizes, as i64.
  Value SizeVector(const Shape& sizes);
  // 0, 1, ... along `axis` of a tensor of this shape; the other extents are 1.
  Value Coordinate(const Shape& shape, int64_t axis);

 private:
  const pb::NodeProto& node_;
  std::vector<Value> inputs_;
  std::vector<Value> further_outputs_;
  FoldingBuilder& builder_;
  SizeSolver& solver_;
  TensorReader& tensors_;
};

// Counts a negative axis from the end.
absl::StatusOr<int64_t> ToAxis(int64_t axis, size_t rank);
// The same for a list, which must not repeat an axis.
absl::StatusOr<std::vector<int64_t>> ToAxes(std::vector<int64_t> axes,
                                            size_t rank);

struct Lowering {
  int required_inputs = 1;
  std::function<absl::StatusOr<Value>(NodeContext&)> lower;
};

// By ONNX op type.
using Lowerings = std::map<std::string, Lowering>;

Lowerings ElementwiseLowerings();
Lowerings LayoutLowerings();
Lowerings IndexingLowerings();
Lowerings ReductionLowerings();

}  // namespace graft::onnx

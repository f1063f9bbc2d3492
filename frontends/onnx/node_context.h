// What the lowering of one ONNX node works with.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/frontends/onnx/size_solver.h"
#include "graft/frontends/onnx/tensor_reader.h"
#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"

namespace graft::onnx {

using Result = absl::StatusOr<Value>;
using Attributes = std::map<std::string_view, const pb::AttributeProto*>;

// Any number of tensors in one.
struct PackedItems {
  Value data;
  // Without them the items are the entries of axis 0. With them they lie one
  // after the other on `axis`.
  Value lengths;
  int64_t axis = 0;
};

// An ONNX sequence, which the IR has no type for: any packed items, then the
// others.
struct Sequence {
  std::vector<Value> items;
  std::optional<PackedItems> packed;
  // In a loop that carries it: `items` are only what this iteration has added.
  std::optional<int> continues;  // The number of the carried value.
};

// A node, with its names and attribute references looked up.
struct BoundNode {
  int64_t opset = 0;
  Attributes attributes;
  std::vector<Value> inputs;         // An omitted input is an invalid Value.
  std::optional<Sequence> sequence;  // Input 0, if it is one.
  std::vector<bool> outputs;         // Whether each has a name.
  std::string name;                  // No other node has it.
  // By input: the type of one that the IR has none for. Its value is its bytes.
  std::map<size_t, const pb::TypeProto*> foreign;
};

// Like the builder, the members that return a Value leave an error in it and
// go on with invalid Values.
class NodeContext {
 public:
  NodeContext(BoundNode node, FoldingBuilder& builder, SizeSolver& solver,
              TensorReader& tensors)
      : node_(std::move(node)),
        builder_(builder),
        solver_(solver),
        tensors_(tensors) {}

  FoldingBuilder& builder() { return builder_; }
  SizeSolver& solver() { return solver_; }
  const std::string& name() const { return node_.name; }
  const Attributes& attributes() const { return node_.attributes; }
  // For an op within this one.
  NodeContext For(BoundNode node) const {
    return {std::move(node), builder_, solver_, tensors_};
  }
  // For this node's work in a region.
  NodeContext Within(FoldingBuilder& builder, SizeSolver& solver) const {
    return {{node_.opset, node_.attributes, {}, {}, {}, node_.name},
            builder,
            solver,
            tensors_};
  }
  int64_t opset() const { return node_.opset; }

  const std::vector<Value>& inputs() const { return node_.inputs; }
  Value input(size_t i) const {
    return i < node_.inputs.size() ? node_.inputs[i] : Value{};
  }
  bool has(size_t input) const { return this->input(input).valid(); }
  const pb::TypeProto* foreign(size_t input) const {
    const auto found = node_.foreign.find(input);
    return found == node_.foreign.end() ? nullptr : found->second;
  }
  TensorReader& tensors() { return tensors_; }
  // Holds a sequence input on entry, and a sequence result on return.
  std::optional<Sequence>& sequence() { return node_.sequence; }

  Type type(Value value) const { return builder_.type(value); }
  Shape shape(Value value) const { return builder_.type(value).shape; }
  DType dtype(Value value) const { return builder_.type(value).dtype; }
  int64_t rank(Value value) const { return builder_.type(value).rank(); }
  // A negative axis counts from the end. 1 if there is no such axis.
  Dim extent(Value value, int64_t axis) const;

  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  bool wants(size_t output) const {
    return output < node_.outputs.size() && node_.outputs[output];
  }
  // A lowering returns the first output and adds the others here, in order.
  std::vector<Value>& further_outputs() { return further_outputs_; }

  bool Has(std::string_view name) const { return Find(name) != nullptr; }
  int64_t Int(std::string_view name, int64_t otherwise) const;
  bool Flag(std::string_view name) const { return Int(name, 0) != 0; }
  double Float(std::string_view name, double otherwise) const;
  Extents IntList(std::string_view name, Extents otherwise = {}) const;
  std::vector<double> FloatList(std::string_view name) const;
  std::string String(std::string_view name, const std::string& otherwise) const;
  // A string that must be one of `choices`. The first is the default.
  absl::StatusOr<std::string> Choice(
      std::string_view name,
      std::initializer_list<std::string_view> choices) const;
  absl::StatusOr<Tensor> TensorAttribute(std::string_view name,
                                         const Tensor& otherwise);
  // For ops that gain features without a new version: refuses any attribute
  // but these, and the inputs from `input_count` on.
  absl::Status AllowOnly(std::initializer_list<std::string_view> attributes,
                         size_t input_count) const;

  // The elements of an input of integers. Those that depend on tensor data are
  // measured at run time.
  absl::StatusOr<std::vector<Dim>> Sizes(size_t input,
                                         Signs sign = Signs::kAny);
  absl::StatusOr<std::vector<Dim>> SizesOf(Value value,
                                           Signs sign = Signs::kAny);
  // Likewise for one element, which may be a float.
  absl::StatusOr<Dim> OneSize(size_t input, Signs sign = Signs::kAny);
  absl::StatusOr<Dim> Measure(Value count, Signs sign = Signs::kNotNegative);
  // Constant integers from an input or, in older opsets, from the attribute.
  // Empty if the node has neither.
  absl::StatusOr<std::vector<int64_t>> Ints(
      size_t input, std::string_view attribute = "") const;
  // The value of a tensor of one element, if it is a whole number that follows
  // from constants and input sizes. It may have been cast to a float.
  std::optional<Dim> AsSize(Value value) const;

  // `value` with one extent rewritten as `extent`, which it is taken to equal.
  Value Fit(Value value, int64_t axis, const Dim& extent);
  // `value` with 1 for an extent that is 1 unless an input is empty.
  Value FitIfOne(Value value, int64_t axis);
  // `value` with this extent, if its own turns out to be that or 1.
  Value Stretched(Value value, int64_t axis, const Dim& extent);
  // `value` fitted to a whole shape. `role` names it in the error.
  Value Expect(Value value, const Shape& shape, std::string_view role);
  // Fits the values so that they broadcast, leaving out `skipped` last axes.
  void FitForBroadcast(std::vector<Value>& values, int skipped = 0);
  // An elementwise op with ONNX's broadcasting.
  Value Apply(Fn fn, std::vector<Value> operands);
  Value MatMul(Value left, Value right);
  // Fits the other axes of the parts to those of the first.
  Value Join(std::vector<Value> parts, int64_t axis);

  // A vector of sizes, as i64.
  Value SizeVector(const Shape& sizes);
  // A tensor with these elements.
  Value Spelled(const KnownTensor& known);
  // 0, 1, ... along `axis` of a tensor of this shape; the other extents are 1.
  Value Coordinate(const Shape& shape, int64_t axis);
  Value Filled(const Type& type, double value);
  // As f32 if it is a narrower float.
  Value Widened(Value value);
  Value Part(Value x, int64_t axis, const Dim& start, const Dim& length);
  // Entry `index` of an axis, without that axis.
  Value Entry(Value x, int64_t axis, const Dim& index);
  Value Reversed(Value x, int64_t axis);
  Value MoveAxis(Value x, int64_t from, int64_t to);
  Value WithAxis(Value x, int64_t axis);
  // With the scalar `fill` before and after an axis. A negative amount cuts.
  Value Padded(Value x, int64_t axis, const Dim& before, const Dim& after,
               Value fill);
  // For each index, the element at its own position but for `axis`.
  Value TakeAlong(Value x, Value indices, int64_t axis);
  // Reduces sorted `axes` in one step, so that the result rounds once.
  Value Reduced(Value x, Reduction kind, const Extents& axes);
  // The remainder that has the divisor's sign.
  Value Modulo(Value x, Value divisor);
  // log(1 + x), accurate for small x.
  Value Log1p(Value x);

 private:
  const pb::AttributeProto* Find(std::string_view name) const;

  BoundNode node_;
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
// first, first + 1, ..., rank - 1.
Extents AxesFrom(int64_t first, size_t rank);

struct Lowering {
  int required_inputs = 1;
  std::function<Result(NodeContext&)> lower;
  bool takes_sequence = false;  // As input 0.
  bool takes_foreign = false;
};

// By op type, after "DOMAIN." outside the default domain.
using Lowerings = std::map<std::string, Lowering>;

Lowerings ElementwiseLowerings();
Lowerings ActivationLowerings();
Lowerings LayoutLowerings();
Lowerings IndexingLowerings();
Lowerings SelectionLowerings();
Lowerings SequenceLowerings();
Lowerings ReductionLowerings();
Lowerings RunningLowerings();
Lowerings SuppressionLowerings();
Lowerings NormLowerings();
Lowerings ProductLowerings();
Lowerings RecurrentLowerings();
Lowerings RandomLowerings();
Lowerings SignalLowerings();
Lowerings PadLowerings();
Lowerings ConvLowerings();
Lowerings TransposedLowerings();
Lowerings PoolLowerings();
Lowerings SamplingLowerings();
Lowerings RoiAlignLowerings();
Lowerings ResizeLowerings();
Lowerings AttentionLowerings();
Lowerings MultiHeadLowerings();
Lowerings GroupQueryLowerings();
Lowerings PackedLowerings();
Lowerings PositionBiasLowerings();
Lowerings FusedLowerings();
Lowerings QuantisingLowerings();
Lowerings IntegerLowerings();
Lowerings BlockedLowerings();
Lowerings ExpertLowerings();
Lowerings LinearAttentionLowerings();
Lowerings CausalConvLowerings();

}  // namespace graft::onnx

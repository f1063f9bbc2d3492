// Builds graphs with checked types.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// The first error sticks: from then on every call returns an invalid Value,
// and Finish reports it. So a chain of calls needs one check, at the end.
//
//   Builder b;
//   Value x = b.Input("x", {DType::kF32, {Dim::Symbol("n"), 64}});
//   absl::StatusOr<Graph> graph = b.Finish({{"y", b.Add(Softmax{1}, {x})}});
class Builder {
 public:
  Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  virtual ~Builder() = default;

  Value Input(std::string name, Type type);
  // The node's first result.
  Value Add(Op op, std::vector<Value> operands = {}, std::string name = "");
  // Infers the node's types and returns all its results.
  virtual std::vector<Value> AddNode(Node node);

  Value Apply(Fn fn, std::vector<Value> operands) {
    return Add(Elementwise{fn}, std::move(operands));
  }
  // `fn` of a value and a number, which takes the value's element type.
  Value Apply(Fn fn, Value left, double right) {
    return Apply(fn, {left, Scalar(type(left).dtype, right)});
  }
  Value Scalar(DType dtype, double value);
  // These three add nothing where they would change nothing.
  Value CastTo(Value value, DType dtype);
  Value ReshapeTo(Value value, Shape shape);
  Value Permute(Value value, std::vector<int64_t> order);
  // The value must have both axes.
  Value MoveAxis(Value value, int64_t from, int64_t to);

  // Called for each node but the parameters, with its operands already mapped.
  // Returns the values that stand for its results, or nothing to copy it.
  using Rewriter = std::function<std::optional<std::vector<Value>>(
      int id, const Node& node)>;
  // Copies a region's nodes here, with `arguments` for its parameters.
  std::vector<Value> Inline(const Region& region,
                            std::span<const Value> arguments,
                            const Rewriter& rewriter = nullptr);

  // Nodes added without a name get this one.
  void set_default_name(std::string name) { default_name_ = std::move(name); }
  // An f32 scalar for an invalid Value. Holds until the next node is added.
  const Type& type(Value value) const;
  const Region& region() const { return region_; }
  const absl::Status& status() const { return status_; }
  void Fail(const absl::Status& status) { status_.Update(status); }
  // For a caller that has another way to build what failed.
  absl::Status TakeError() { return std::exchange(status_, absl::OkStatus()); }

  // Both drop dead nodes and leave the builder spent.
  absl::StatusOr<Region> FinishRegion(std::vector<Value> results);
  absl::StatusOr<Graph> Finish(
      const std::vector<std::pair<std::string, Value>>& outputs,
      SymbolRanges symbols = {});

 protected:
  // Fills in the node's name and types; false after an error.
  bool Prepare(Node& node);
  std::vector<Value> Append(Node node);

 private:
  bool CheckDefined(std::span<const Value> values);

  Region region_;
  absl::Status status_;
  std::string default_name_;
};

// `graph` copied through `builder`, with the same inputs and outputs.
absl::StatusOr<Graph> Rewrite(const Graph& graph, Builder& builder,
                              const Builder::Rewriter& rewriter = nullptr);

// `graph` with symbols replaced in every type and attribute.
absl::StatusOr<Graph> SubstituteSymbols(
    const Graph& graph, const std::map<std::string, Dim>& replacements);

}  // namespace graft

// The SSA graph. Graphs are values: a pass reads one and builds another.
#pragma once

#include <absl/status/statusor.h>

#include <compare>
#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "graft/ir/attention.h"
#include "graft/ir/control.h"
#include "graft/ir/dequantize.h"
#include "graft/ir/elementwise.h"
#include "graft/ir/fused.h"
#include "graft/ir/linear_attention.h"
#include "graft/ir/ops.h"
#include "graft/ir/sample.h"
#include "graft/ir/target.h"
#include "graft/ir/varlen_attention.h"

namespace graft {

inline constexpr int kMaxNodes = 2'000'000;
inline constexpr int kMaxNesting = 64;

// The arm that a Branch runs in one phase.
struct ArmChoice {
  std::string phase;
  int64_t arm = 0;
  std::string kernel;  // A hint; planning checks it again.

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"phase", &ArmChoice::phase},
                      Attribute{"arm", &ArmChoice::arm},
                      Attribute{"kernel", &ArmChoice::kernel}};
  }
  bool operator==(const ArmChoice&) const = default;
};

// Two ways to compute the same results, as the node's regions. Arm 0 is the
// original and runs anywhere; arm 1 is fused and runs only on `backend`. Both
// take the node's operands as parameters. Without choices, arm 0 runs.
struct Branch {
  static constexpr std::string_view kName = "branch";
  static constexpr int kArity = kVariadic;
  Backend backend = Backend::kCpu;
  // A phase that is not listed takes the first choice.
  std::vector<ArmChoice> choices;
  // The names of the sites that it serves, if several: softmaxes whose
  // probabilities meet in one product.
  std::vector<std::string> sites;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"backend", &Branch::backend},
                      Attribute{"choices", &Branch::choices},
                      Attribute{"sites", &Branch::sites}};
  }
};

// Later releases add alternatives. Test for an op with Node::As, or give a
// visitor a catch-all.
using Op =
    std::variant<Parameter, Constant, Size, Iota, Elementwise, Cast, Reshape,
                 Transpose, Broadcast, Slice, Concat, Gather, Scatter, TopK,
                 Reduce, CumSum, Softmax, MatMul, Attention, VarlenAttention,
                 LinearAttention, Sample, Branch, Opaque, Fused, Measure, If,
                 Loop, Dequantize, Recurrence, AllReduce, AllGather>;

// Result `index` of a node of the same region.
struct Value {
  int node = -1;
  int index = 0;

  bool valid() const { return node >= 0; }
  auto operator<=>(const Value&) const = default;
};

struct Node;

// Nodes in an order in which operands come before their users. A region sees
// nothing of the one around it but its parameters.
struct Region {
  std::vector<Node> nodes;
  std::vector<Value> results;

  const Node& node(Value value) const;
  const Type& type(Value value) const;
  std::vector<Type> types(std::span<const Value> values) const;
  std::vector<Value> parameters() const;
  std::vector<Value> ResultsOf(int node) const;
  // The node that layout ops have taken the value's elements from.
  const Node& BehindLayout(Value value) const;
};

struct Node {
  Op op;
  std::vector<Value> operands;
  std::string name;  // For messages; a graph's parameters bind by it.
  std::vector<Region> regions;
  std::vector<Type> types;  // One for each result.

  template <class T>
  const T* As() const {
    return std::get_if<T>(&op);
  }
  template <class T>
  bool Is() const {
    return std::holds_alternative<T>(op);
  }
  bool Is(Fn fn) const {
    return Is<Elementwise>() && As<Elementwise>()->fn == fn;
  }
  // An op that only says where elements are.
  bool IsLayout() const {
    return Is<Reshape>() || Is<Transpose>() || Is<Broadcast>() || Is<Slice>();
  }
  // What a product's weights are, as a model stores them.
  bool IsWeights() const { return Is<Constant>() || Is<Dequantize>(); }
  bool IsControl() const { return Is<Measure>() || Is<If>() || Is<Loop>(); }
  bool IsCollective() const { return Is<AllReduce>() || Is<AllGather>(); }
  // Whether the op is a FastOp.
  bool HasDecomposition() const;
  // A fast op of any kind of attention; it names its kernel.
  bool IsAttention() const;
  // `%name = op`, to open a message.
  std::string ToString() const;
};

class Origin;  // ir/origin.h

struct Graph {
  Region body;
  std::vector<std::string> result_names;
  // A symbol that is not listed has the default Range.
  SymbolRanges symbols;
  // Makes the graph again for inputs that fit only if an axis stretches. Null
  // unless the graph was imported with symbolic sizes.
  std::shared_ptr<const Origin> origin;

  // Invalid if there is none of that name.
  Value FindParameter(std::string_view name) const;
  Value FindResult(std::string_view name) const;
};

std::string_view OpName(const Op& op);

// What the text form calls one of an op's regions, such as "arm 1" or "else".
std::string RegionName(const Op& op, size_t index);

// The result types of a node with this op, operand types and regions.
absl::StatusOr<std::vector<Type>> InferTypes(
    const Op& op, OperandTypes operands, std::span<const Region> regions = {});

// Calls `visit` on each symbolic expression among the op's attributes.
void ForEachDim(Op& op, const std::function<void(Dim&)>& visit);

// The symbols in a node's attributes and types, and in its regions.
std::set<std::string> SymbolsOf(const Node& node);

// For each node, the nodes that read it, once for each read. A result of the
// region is read by node kReturned.
inline constexpr int kReturned = -1;
std::vector<std::vector<int>> FindUsers(const Region& region);

// The name that the text form gives each node: its own, or else its op's, with
// a suffix where several have the same.
std::vector<std::string> DistinctNames(const Region& region);

// `graph` with such names on the nodes of all its scopes, so that they stay
// when nodes move into arms.
Graph WithDistinctNames(Graph graph);

// The body and the regions of its control ops, each before those within it.
std::vector<Region*> ScopesOf(Region& body);

// Whether a region has no control op.
bool IsStraight(const Region& region);

// A region as a graph of its own.
Graph AsGraph(Region region, SymbolRanges symbols);

// Drops the nodes that no result depends on, except parameters and control ops.
Region RemoveDeadNodes(Region region);

}  // namespace graft

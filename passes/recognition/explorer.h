// Follows one element of a tensor back through the graph.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <vector>

#include "graft/passes/recognition/index_space.h"

namespace graft::recognition {

// value[index]
struct Element {
  Value value;
  std::vector<Affine> index;

  VarSet vars() const;
  bool operator==(const Element&) const = default;
};

// A tensor of the graph, times a number.
struct Source {
  Value value;
  Axes axes;
  double scale = 1;
  std::vector<Slice> cuts;  // They leave what has those axes.

  VarSet vars() const { return SetOf(Flatten(axes)); }
};

// One summand of a contraction: gain * factors[0] * factors[1].
struct Summand {
  std::array<Element, 2> factors;
  double gain = 1;
};

// The index into a tensor of `shape` that broadcasts to where `index` points.
std::vector<Affine> Unbroadcast(std::span<const Affine> index,
                                std::span<const Dim> shape);

// The one number that every element of `value` is, if that is a constant.
std::optional<double> UniformConstant(const Region& region, Value value);

// Between f16 and wider types, which fused arithmetic need not round to.
bool IsPrecisionCast(const Region& region, const Node& node);
bool IsReduction(const Node& node, Reduction kind);
// A matmul or a sum: what may contract two tensors.
bool IsProduct(const Node& node);

// The extent of the axis that a matmul, reduce, cumsum or softmax runs over.
const Dim& InnerExtent(const Region& region, const Node& node);

enum class Scales : uint8_t { kStop, kCollect };
// Whether a slice of a tensor will do.
enum class Cuts : uint8_t { kRefuse, kAllow };

class Explorer {
 public:
  // It never looks behind a node that `closed` marks.
  Explorer(const Region& region, const std::vector<bool>& closed,
           IndexSpace& space)
      : region_(region), closed_(closed), space_(space) {}

  const Node& node(const Element& element) const {
    return region_.node(element.value);
  }
  bool IsOpen(const Element& element) const {
    return !closed_[element.value.node];
  }
  // The nodes that it has looked behind.
  const std::set<int>& passed() const { return passed_; }
  void Pass(const Element& element) { passed_.insert(element.value.node); }
  // Passes the elementwise nodes that make `last`, back to `first`.
  void PassBetween(Value first, Value last);

  // What an elementwise op, a cast or a broadcast reads of one operand.
  Element Operand(const Element& element, size_t operand);
  // The same element, behind an op that only moves or repeats data.
  std::optional<Element> Behind(const Element& element);
  // What a matmul, reduce, cumsum or softmax reads at `inner`.
  std::vector<Element> Open(const Element& element, const Affine& inner);
  // Of a matmul, or of a sum over a multiplication.
  std::optional<Summand> OpenProduct(const Element& element,
                                     const Affine& inner);

  // The axes of the tensor, if the index visits each of its elements once.
  std::optional<Axes> AxesOf(const Element& element) const;
  // Likewise for a slice of the tensor.
  std::optional<Source> SliceOf(const Element& element) const;
  // Goes back through layout ops, casts and constant scales as far as it can,
  // to a tensor of the element's own type or, from f32, a narrower one.
  std::optional<Source> Trace(const Element& element, Scales scales,
                              Cuts cuts = Cuts::kRefuse);

 private:
  std::optional<Element> BehindReshape(const Element& element);
  std::optional<Element> BehindConcat(const Element& element);
  std::optional<Element> BehindRepeatedParts(const Element& element);
  std::optional<Element> BehindGather(const Element& element);
  std::optional<Affine> LookUp(const Extents& table, const Affine& index);
  std::optional<Element> BehindScale(const Element& element, double& scale);

  const Region& region_;
  const std::vector<bool>& closed_;
  IndexSpace& space_;
  std::set<int> passed_;
};

}  // namespace graft::recognition

// Groups while they grow.
#pragma once

#include <vector>

#include "graft/backends/fusion/groups.h"

namespace graft::fusion {

inline constexpr int kNone = -1;
// This bounds a kernel's text, and the recursion that writes it.
inline constexpr int kMaxMembers = 64;

struct Draft {
  Fused::Kind kind = Fused::Kind::kChain;
  int position = 0;
  std::vector<int> members;
  std::vector<Value> results;
  std::vector<Bundle> bundles;  // With products as nodes of the graph.
  int inputs = 0;               // At least as many as its region will have.
  // The rows that teams of threads work on, if it may have reductions.
  Dim rows;
  Dim length;

  bool HasRoomFor(int more_inputs) const {
    return std::ssize(members) < kMaxMembers &&
           inputs + more_inputs <= kMaxFusedInputs;
  }
};

struct Drafts {
  std::vector<Draft> all;
  std::vector<int> owner;  // Of each node.
};

// Ops that work out an element from a few others. A concat that may be an
// in-place append is none.
bool IsPointwise(const Region& body, const Node& node);
bool IsRowReduction(const Region& body, const Node& node);

// Whether a kernel can have the node's value without reading memory.
inline bool IsFree(const Node& node) {
  return node.Is<Size>() || node.Is<Iota>() ||
         (node.Is<Constant>() && node.As<Constant>()->value.size() == 1);
}

// The inputs that a node may add to its group.
int InputsOf(const Region& body, const Node& node);

// The projections with their siblings and epilogues.
Drafts FindProjections(const Region& body, const Fusions& fusions);

}  // namespace graft::fusion

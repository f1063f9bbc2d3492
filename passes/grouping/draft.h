// Groups while they grow.
#pragma once

#include <vector>

#include "graft/passes/grouping/groups.h"

namespace graft::grouping {

inline constexpr int kNone = -1;
// This bounds a kernel's text, and the recursion that writes it.
inline constexpr int kMaxMembers = 64;

// An inlined op's coordinates grow with each op on the route to it that moves
// elements.
inline constexpr size_t kMaxMoves = 8;

struct Draft {
  Fused::Kind kind = Fused::Kind::kChain;
  int position = 0;
  std::vector<int> members;
  std::vector<Value> results;
  // Of a projection: products whose columns meet in its epilogue.
  std::vector<std::vector<int>> bundles;
  int inputs = 0;  // At least as many as its region will have.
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
Drafts FindProjections(const Region& body, const GroupRules& rules);

// The last node of what one block could make of a head's output of the
// recurrence `token`, such as a gated norm. It may be that op itself.
int EndOfTokenEpilogue(const Region& body,
                       const std::vector<std::vector<int>>& users, int token);

// The nodes of the addmm that starts at the product `first`, if there is one.
std::vector<int> MatchAddmm(const Region& body,
                            const std::vector<std::vector<int>>& users,
                            int first, const GroupRules& rules);

// Keeps a kernel from narrowing the rows, unless the rules allow it.
void LimitNarrowing(Region& region, const GroupRules& rules);

// Copies the ops of a group out of the graph.
Group CutOutGroup(const Region& body, const GroupRules& rules,
                  const Drafts& drafts, int group);

}  // namespace graft::grouping

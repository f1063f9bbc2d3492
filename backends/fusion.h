// The ways in which ops share a launch on a GPU.
#pragma once

#include <array>
#include <cstdint>
#include <set>

namespace graft {

enum class Fusion : uint8_t {
  kChains,       // Elementwise ops and row reductions, in a generated kernel.
  kProjections,  // Up to 8 rows times weights, in a kernel that streams them.
  kSiblings,     // Projections of the same rows, in one launch.
  kPrologues,    // What leads to a projection, such as a norm, in its launch.
  kEpilogues,    // What follows one, such as a bias or a gate, in its launch.
  kAppend,       // Rotary and the cache append, in decode attention's launch.
};

constexpr auto EnumNames(Fusion) {
  return std::array{"chains",    "projections", "siblings",
                    "prologues", "epilogues",   "append"};
}

using Fusions = std::set<Fusion>;

inline Fusions AllFusions() {
  return {Fusion::kChains,    Fusion::kProjections, Fusion::kSiblings,
          Fusion::kPrologues, Fusion::kEpilogues,   Fusion::kAppend};
}

}  // namespace graft

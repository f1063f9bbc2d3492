// Several ops as one launch.
#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>

#include "graft/ir/attribute.h"
#include "graft/ir/target.h"

namespace graft {

// The ways in which ops share a launch. Each can be switched off.
enum class Fusion : uint8_t {
  kChains,       // Elementwise ops and row reductions, in a generated kernel.
  kProjections,  // A few rows times weights, in a kernel that streams them.
  kSiblings,     // Projections of the same rows, in one launch.
  kPrologues,    // What leads to a projection, such as a norm, in its launch.
  kEpilogues,    // What follows one, such as a bias or a gate, in its launch.
  kAppend,       // Rotary and the cache append, in decode attention's launch.
  kAddmm,        // A bias and a residual, in the product of many rows.
  // Quantised weights, read by their product as they are stored.
  kPackedProducts,
  kNarrowing,  // Its rows in 8 bits, if the format's own runtime does that.
  kExpertProducts,  // Matrices that indices choose, read where they lie.
  // A short convolution, norms and gates, in the launch of a recurrence's
  // token.
  kRecurrence,
  kLatent,    // Products between a cache and attention move to the query side.
  kKeyLists,  // Attention reads only the keys that indices name.
#define GRAFT_FUSION(enumerator, folder) enumerator,
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
};

constexpr auto EnumNames(Fusion) {
  return std::array{
      "chains",    "projections",     "siblings",   "prologues",
      "epilogues", "append",          "addmm",      "packed_products",
      "narrowing", "expert_products", "recurrence", "latent",
      "key_lists",
#define GRAFT_FUSION(enumerator, folder) #folder,
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
  };
}

using Fusions = std::set<Fusion>;

Fusions AllFusions();

// What its one region computes, which is also its decomposition. A kernel works
// out each element of a result from the operands, and, unless its kind says
// otherwise, every op of the region rounds as it would alone. Planning trusts
// only those that it made itself, and decomposes any that a graph comes with.
struct Fused {
  enum class Kind : uint8_t {
    // One result. Its reductions run along rows as long as the result's.
    kChain,
    // Products of the same rows with constant weights, which may be packed as
    // those of a kPackedProduct. The results that need no product are values of
    // the prologue that others read.
    kProjection,
    // Attention of one query over caches that grow by one token. The results
    // are its output, the keys and the values.
    kAppend,
    // Rows times constant weights, plus a bias, a residual or both. The sum is
    // rounded once.
    kAddmm,
    // Rows times a dequantized matrix, whose elements are not rounded.
    kPackedProduct,
    // Rows times the matrices that indices choose, which may be packed too.
    kExpertProduct,
    // One token of a recurrence, with what leads to its operands and what
    // follows its output. The results are that, and the state.
    kRecurrence,
#define GRAFT_FUSION(enumerator, folder) enumerator,
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
  };

  static constexpr std::string_view kName = "fused";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  Kind kind = Kind::kChain;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"kind", &Fused::kind}};
  }
};

constexpr auto EnumNames(Fused::Kind) {
  return std::array{
      "chain",          "projection",     "append",     "addmm",
      "packed_product", "expert_product", "recurrence",
#define GRAFT_FUSION(enumerator, folder) #folder,
#include "graft/ir/fusions.def"
#undef GRAFT_FUSION
  };
}

// A launch takes this many pointers.
inline constexpr int kMaxFusedInputs = 32;
inline constexpr int kMaxFusedOutputs = 8;
// A projection reads memory in aligned pieces of this size.
inline constexpr int64_t kPieceBytes = 16;

inline constexpr int64_t kFewRows = 8;
// One warp holds a row of this length in its registers.
inline constexpr int64_t kMaxWarpRow = 1024;

// Whether they are a fixed number, up to kFewRows.
bool HasFewRows(const Type& rows);

// Whether a projection keeps these rows in shared memory, which a prologue
// needs.
bool IsStaged(const Type& rows);

// Whether a projection can stream weights of this type, [depth, columns].
bool IsStreamable(const Type& weights);

// Whether an addend of a matrix with these columns is one row for all of it.
bool IsBias(const Type& addend, const Dim& columns);

// A backend's promise to run the fused ops of one kind.
struct FusedKernel {
  std::string name;
  Fused::Kind kind = Fused::Kind::kChain;
  Backend backend = Backend::kCuda;
  // Of the device's peak. A kernel without one saves nothing, so it is offered
  // only on request.
  std::optional<double> bandwidth_share;
  // Of a projection: its rows, and whether it reads weights stored by column.
  // One of more than kFewRows also takes packed weights, and a count that
  // varies.
  int64_t max_rows = 0;
  bool by_column = false;
  // Those that can append, or take a token of a recurrence.
  std::set<std::string> attention_kernels;
  // Of a chain: it takes only what IsRowChain does (ir/row_chain.h).
  bool rows_only = false;
  bool integers = false;  // Of a packed or expert product: it takes rows of i8.
  int min_sm = 0;
};

}  // namespace graft

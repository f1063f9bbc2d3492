// Finds assignments to slices, however they are spelled, in a decoder whose
// sizes are bound.
#pragma once

#include <optional>
#include <span>

#include "graft/ir/decoder_names.h"

namespace graft {

// An assignment to all of a tensor becomes its updates. One to the columns from
// `past` to `past + added` of a cache, by a scatter or a concatenation of
// slices, becomes one scatter on the cache's input. Those rows of a constant
// mask become a slice, and a test of positions that always holds a constant. A
// table that positions pick from is not cut to the length first.
absl::StatusOr<Graph> SimplifyWrites(const Graph& graph, const Dim& added);

// The axis on which such a scatter makes a cache's output from its input.
std::optional<int64_t> WrittenAxis(const Graph& graph, const CachePair& cache,
                                   const Dim& added);

// The same decoder with these caches growing, if all are written so and none is
// read past its last token.
absl::StatusOr<std::optional<Graph>> WithGrowingCaches(
    const Graph& graph, std::span<const CachePair> caches, const Dim& added);

}  // namespace graft

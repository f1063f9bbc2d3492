// Builds random attention, each part of it in one of several spellings.
#pragma once

#include "graft/ir/builder.h"
#include "graft/tests/support/testing.h"

namespace graft::test {

struct Spelling {
  Graph graph;
  SymbolValues sizes;
  // Arm 1 must have these. Small constant sizes may spare it others.
  bool causal = false;
  int64_t window = 0;
  // Whether no input of the graph is as large as the scores.
  bool linear_memory = false;
  // Whether each op must read the input `k`, with no head repeated.
  bool reads_keys_whole = true;
  int sites = 1;
  int branches = 1;
};

Spelling SpellSoftmaxAttention(Random& random);
Spelling SpellLinearAttention(Random& random);
// Scores of a prefix, a cache and new keys under one softmax.
Spelling SpellAttentionInParts(Random& random);
// Scores or probabilities that serve two products, or differences of them.
Spelling SpellSharedAttention(Random& random);
// A sigmoid in place of the softmax, or masks and factors after either.
Spelling SpellReweighedAttention(Random& random);

// `graph` with one node changed a little; nothing if that broke its types.
std::optional<Graph> Mutate(const Graph& graph, Random& random);

}  // namespace graft::test

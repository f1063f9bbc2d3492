// An `attention` op with its operands, as a graph of its own.
#pragma once

#include "graft/tests/support/testing.h"

namespace graft::test {

struct AttentionCase {
  Attention op;
  std::vector<Tensor> operands;
  // Keys and values are stored [batch, keys, heads, d], or keys [.., d, keys].
  enum class Layout : uint8_t {
    kPlain,
    kTokensFirst,
    kKeysTransposed
  } layout = Layout::kPlain;

  void Add(AttentionInput input, Tensor tensor) {
    op.inputs.push_back(input);
    operands.push_back(std::move(tensor));
  }

  // The graph's one output is "out".
  Graph ToGraph() const;
  TensorMap Inputs() const;
  reference::Array Expected() const;
  std::string ToString() const;
};

// Zero queries, so that visible keys weigh the same; `values` has one entry for
// each key, repeated along the head dim.
AttentionCase FlatCase(DType dtype, int64_t queries,
                       const std::vector<double>& values, int64_t width = 16);

// Any combination of options, at small and ragged sizes.
AttentionCase RandomCase(Random& random);
// The same with several tiles of queries and of keys, and fewer options at
// once.
AttentionCase RandomPrompt(Random& random);
// Wide heads, latent keys or a list of keys, or several of those.
AttentionCase RandomWideCase(Random& random);
// A score program, for many heads on one long cache: a second launch merges
// the splits.
AttentionCase RandomProgramOnOneCache(Random& random);

}  // namespace graft::test

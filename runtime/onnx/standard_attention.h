// Says an attention op of the IR with ONNX's Attention.
#pragma once

#include <set>

#include "graft/ir/folding_builder.h"

namespace graft::onnx {

struct GraphFacts {
  SymbolRanges ranges;
  std::set<std::string> from_data;  // Symbols.
  std::set<Value> moderate;         // Parameters of which IsModerate holds.
};

// The node's result, by primitives around an opaque `Attention`. Its operands
// are values of the builder. An error says what ONNX's op cannot do.
absl::StatusOr<Value> AsStandardAttention(FoldingBuilder& builder,
                                          const Node& node,
                                          const GraphFacts& facts);

}  // namespace graft::onnx

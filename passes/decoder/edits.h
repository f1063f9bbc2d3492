// Edits to a whole graph: its inputs, outputs, symbols and arms.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "graft/ir/builder.h"

namespace graft {

// Puts what `replace` gives in place of an input, which is then gone. For one
// that nothing reads, that may be an invalid Value.
absl::StatusOr<Graph> ReplaceInputs(
    const Graph& graph,
    const std::function<std::optional<Value>(Builder&, const Node&)>& replace);

// Drops those of the named inputs that nothing reads.
absl::StatusOr<Graph> WithoutUnreadInputs(const Graph& graph,
                                          const std::set<std::string>& names);

// Keeps the outputs whose names are wanted, and the work for them.
Graph WithOutputs(Graph graph,
                  const std::function<bool(const std::string&)>& wanted);

// With the original in place of each Branch or fused op of the body.
absl::StatusOr<Graph> WithoutArms(const Graph& graph);

// With the fused op in place of each site of attention whose op is wanted.
absl::StatusOr<Graph> WithAttentionOps(
    const Graph& graph, const std::function<bool(const Node&)>& wanted);

// The symbols in the types of the inputs whose names are wanted.
std::set<std::string> SymbolsOfInputs(
    const Graph& graph, const std::function<bool(const std::string&)>& wanted);

// Replaces each size among the ops' attributes, and infers the types again.
absl::Status ReplaceSizes(Region& region,
                          const std::function<Dim(const Dim&)>& replace);

// SubstituteSymbols, where a symbol that becomes another hands on its range.
absl::StatusOr<Graph> ReplaceSymbols(
    const Graph& graph, const std::map<std::string, Dim>& replacements);

}  // namespace graft

// Moves what a decoder computes from its encoder's inputs alone, such as the
// keys and values of cross-attention, into a graph that runs once a request.
#pragma once

#include <map>
#include <set>
#include <string>

#include "graft/ir/folding_builder.h"

namespace graft {

// The graph that runs once, while it is being built.
class OnceGraph {
 public:
  // `sizes` are the symbols that a request fixes, and all that it may use.
  explicit OnceGraph(const SymbolRanges& sizes) : sizes_(sizes), b_(sizes) {}

  Builder& builder() { return b_; }
  const SymbolRanges& sizes() const { return sizes_; }

  // A decoder, less the work that has moved here.
  struct Rest {
    Graph graph;
    // The outputs that the decoder had under `moved`.
    std::map<std::string, Value> moved;
  };
  // `given` has a value of this graph for some of the decoder's inputs. In
  // their place, the rest has inputs for the results of this graph that it
  // reads.
  absl::StatusOr<Rest> Hoist(const Graph& decoder,
                             const std::map<std::string, Value>& given,
                             const std::set<std::string>& moved);

  // Its results are what the rests read, under the names that they use.
  absl::StatusOr<Graph> Finish();

 private:
  class Cutter;

  // Whether a value takes enough work to be kept, and not made at each step.
  bool IsCostly(Value value);

  SymbolRanges sizes_;
  FoldingBuilder b_;
  std::vector<bool> reads_input_;  // For each node that has been looked at.
  std::vector<bool> costly_;
  std::map<std::string, Value> kept_;
};

}  // namespace graft

#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "graft/ir/builder.h"
#include "graft/ir/known_values.h"

namespace graft {

// A builder that evaluates small tensors, drops layout ops that change nothing
// and merges equal nodes. It never reorders arithmetic.
class FoldingBuilder : public Builder {
 public:
  explicit FoldingBuilder(SymbolRanges ranges) : ranges_(std::move(ranges)) {}

  std::vector<Value> AddNode(Node node) override;

  // Null unless the elements are known.
  const KnownTensor* Known(Value value) const;
  // Takes the elements of a value as known from now on.
  void Assume(Value value, KnownTensor known);
  // Whether the value is known, given what has been assumed since it was added.
  bool Reevaluate(Value value);

 private:
  std::optional<Value> Shortcut(const Node& node);
  std::optional<Value> SliceOfConcat(const Slice& slice,
                                     const Node& concat) const;
  bool TakesCopies(const Slice& slice, const Node& broadcast) const;
  bool WritesWhatIsThere(const Node& scatter) const;
  std::optional<Dim> StartOfRun(Value indices, int64_t axis) const;
  std::optional<int64_t> SameBit(Value value) const;
  std::optional<Value> CountOfOnes(const Node& node);
  void DropFullKeyLength(Node& node) const;
  std::optional<KnownTensor> Evaluate(const Node& node) const;

  SymbolRanges ranges_;
  absl::node_hash_map<std::pair<int, int>, KnownTensor> known_;
  absl::flat_hash_map<std::string, Value> existing_;
};

// `graph` copied through a FoldingBuilder. Arms stay as they are.
absl::StatusOr<Graph> Simplify(const Graph& graph);

}  // namespace graft

// Writes the attention of single tokens as the packed op, on pools of pages.
#pragma once

#include <map>

#include "graft/ir/builder.h"
#include "graft/passes/decoder/pack_tokens.h"

namespace graft {

class PagedAttention {
 public:
  // The operands of an attention op, for all tokens.
  struct Site {
    Value query;  // These three are [tokens, heads, channels].
    Value key;
    Value value;
    Value bias;  // Optional: [heads or 1, 1, capacity].
    Value sinks;
  };

  // Pools and groups go to `packed`. All three must outlive this.
  PagedAttention(Builder& builder, const PackOptions& options,
                 PackedGraph& packed)
      : b_(builder), options_(options), packed_(packed) {}

  // [tokens, heads, channels]
  Value Attend(const Attention& op, const Site& site);
  // The pools, as the sites leave them.
  const std::vector<std::pair<std::string, Value>>& results() const {
    return results_;
  }
  // An input of the graph, which is declared on first use.
  Value Indices(const std::string& name, const Shape& shape);

 private:
  size_t GroupOf(int64_t window);
  Value NewPool(Value entries, size_t group);
  Value Written(Value pool, Value entries, size_t group);

  Builder& b_;
  const PackOptions& options_;
  PackedGraph& packed_;
  std::map<std::string, Value> indices_;
  std::vector<std::pair<std::string, Value>> results_;
  // By keys, values and group, for layers that share them.
  std::map<std::tuple<Value, Value, size_t>, std::array<Value, 2>> filled_;
};

}  // namespace graft

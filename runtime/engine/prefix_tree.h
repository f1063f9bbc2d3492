// Which pages hold what follows which tokens.
#pragma once

#include <absl/container/node_hash_map.h>

#include <span>
#include <vector>

#include "graft/runtime/engine/page_pool.h"

namespace graft::engine {

// A node stands for its parent's tokens and one page of tokens more. A look-up
// compares those tokens, so no two texts can be taken for each other.
class PrefixTree {
 public:
  struct Node;
  using Key = std::pair<Node*, std::vector<int64_t>>;
  struct Node {
    const Key* key = nullptr;
    std::vector<Page> pages;  // In each pool, if that has one.
    int users = 0;            // Its children, its pages, and Hold.
  };

  // For each pool, the number after its last page.
  explicit PrefixTree(std::span<const int64_t> ends);

  // The parent of a first page is null. Find gives null if there is no such
  // node; Add makes one, and holds it.
  Node* Find(Node* parent, std::span<const int64_t> tokens);
  Node* Add(Node* parent, std::span<const int64_t> tokens);
  static void Hold(Node* node);
  void Drop(Node* node);

  // Unless the node has a page of that pool already.
  void Set(Node* node, size_t pool, Page page);
  bool Has(size_t pool, Page page) const {
    return owners_[pool][page] != nullptr;
  }
  void Forget(size_t pool, Page page);

 private:
  absl::node_hash_map<Key, Node> nodes_;
  std::vector<std::vector<Node*>> owners_;  // By pool and page.
};

}  // namespace graft::engine

#include "graft/runtime/engine/prefix_tree.h"

namespace graft::engine {

PrefixTree::PrefixTree(std::span<const int64_t> ends) {
  for (const int64_t end : ends) owners_.emplace_back(end);
}

PrefixTree::Node* PrefixTree::Find(Node* parent,
                                   std::span<const int64_t> tokens) {
  const auto found = nodes_.find(Key{parent, {tokens.begin(), tokens.end()}});
  return found == nodes_.end() ? nullptr : &found->second;
}

PrefixTree::Node* PrefixTree::Add(Node* parent,
                                  std::span<const int64_t> tokens) {
  const auto [entry, is_new] =
      nodes_.try_emplace(Key{parent, {tokens.begin(), tokens.end()}});
  Node* node = &entry->second;
  if (is_new) {
    *node = {&entry->first, std::vector(owners_.size(), kNoPage)};
    Hold(parent);
  }
  Hold(node);
  return node;
}

void PrefixTree::Hold(Node* node) {
  if (node != nullptr) ++node->users;
}

void PrefixTree::Drop(Node* node) {
  while (node != nullptr && --node->users == 0) {
    const auto entry = nodes_.find(*node->key);
    node = entry->first.first;
    nodes_.erase(entry);
  }
}

void PrefixTree::Set(Node* node, size_t pool, Page page) {
  if (node->pages[pool] != kNoPage) return;
  node->pages[pool] = page;
  owners_[pool][page] = node;
  Hold(node);
}

void PrefixTree::Forget(size_t pool, Page page) {
  Node* node = std::exchange(owners_[pool][page], nullptr);
  if (node == nullptr) return;
  node->pages[pool] = kNoPage;
  Drop(node);
}

}  // namespace graft::engine

#include "graft/runtime/engine/page_tables.h"

#include <algorithm>
#include <ranges>

#include "graft/ir/support/arithmetic.h"

namespace graft::engine {
namespace {

// A chat template rewrites fewer of a prompt's last tokens for the next turn.
constexpr int64_t kRewritten = 8;

std::vector<int64_t> EndsOfPools(const CacheLayout& layout) {
  std::vector<int64_t> ends;
  ends.reserve(layout.groups.size() + 1);
  for (const CacheLayout::Group& group : layout.groups)
    ends.push_back(layout.scratch_pages + group.pages);
  ends.push_back(kScratchSlot + 1 + layout.slots);
  return ends;
}

}  // namespace

PageTables::PageTables(CacheLayout layout)
    : layout_(std::move(layout)), tree_(EndsOfPools(layout_)) {
  for (const CacheLayout::Group& group : layout_.groups)
    pools_.emplace_back(static_cast<Page>(layout_.scratch_pages), group.pages);
  pools_.emplace_back(kScratchSlot + 1, layout_.slots);
}

Page PageTables::Take(size_t pool) {
  const Page page = pools_[pool].Take();
  if (page != kNoPage) tree_.Forget(pool, page);
  return page;
}

void PageTables::Drop(size_t pool, Page page) {
  using enum PagePool::Worth;
  if (page != kNoPage)
    pools_[pool].Drop(page, tree_.Has(pool, page) ? kKeeping : kNothing);
}

// The last token is left out, since its logits are wanted.
PageTables::Path PageTables::Match(Sequence& sequence) {
  const int64_t size = layout_.page_tokens;
  Path path;
  size_t usable = 0;
  // Of each group, the page from which on none is missing.
  std::vector<int64_t> whole_from(layout_.groups.size());
  for (int64_t end = size;
       layout_.shares_prefixes && end < std::ssize(sequence.tokens);
       end += size) {
    PrefixTree::Node* node =
        tree_.Find(path.empty() ? nullptr : path.back(),
                   std::span(sequence.tokens).subspan(end - size, size));
    if (node == nullptr) break;
    path.push_back(node);
    bool has_keys = true;
    for (size_t group = 0; group < whole_from.size(); ++group) {
      if (node->pages[group] == kNoPage) whole_from[group] = end / size;
      has_keys = has_keys && whole_from[group] <= FirstPage(group, end);
    }
    if (!has_keys) continue;
    sequence.holdings.fork = end;
    if (layout_.slots == 0 || node->pages[state_pool()] != kNoPage)
      usable = path.size();
  }
  path.resize(usable);
  return path;
}

bool PageTables::Admit(Sequence& sequence, int64_t spare) {
  Holdings& held = sequence.holdings;
  const Path path = Match(sequence);
  const int64_t found = std::ssize(path) * layout_.page_tokens;
  held.tables.resize(layout_.groups.size());
  held.published = std::ssize(path);
  held.node = path.empty() ? nullptr : path.back();
  PrefixTree::Hold(held.node);
  if (layout_.slots > 0 && held.node != nullptr)
    pools_[state_pool()].Hold(held.state = held.node->pages[state_pool()]);
  bool fits = true;
  for (size_t group = 0; group < held.tables.size(); ++group) {
    Holdings::Table& table = held.tables[group];
    table.dropped = FirstPage(group, found);
    for (const PrefixTree::Node* node : path | std::views::drop(table.dropped))
      pools_[group].Hold(table.pages.emplace_back(node->pages[group]));
    const int64_t wanted =
        CeilDiv(sequence.length(), layout_.page_tokens) - std::ssize(path);
    fits = fits && wanted + spare <= pools_[group].available();
  }
  if (!fits) {
    Release(sequence);
    return false;
  }
  for (size_t group = 0; group < held.tables.size(); ++group)
    Grow(held, group, sequence.length());
  sequence.computed = sequence.drafted = found;
  return true;
}

bool PageTables::Grow(Holdings& holdings, size_t group, int64_t length) {
  Holdings::Table& table = holdings.tables[group];
  while ((table.dropped + std::ssize(table.pages)) * layout_.page_tokens <
         length) {
    const Page page = Take(group);
    if (page == kNoPage) return false;
    table.pages.push_back(page);
  }
  return true;
}

int64_t PageTables::Cut(const Sequence& sequence, int64_t count) const {
  if (layout_.slots == 0 || !layout_.shares_prefixes) return count;
  const auto whole_pages = [&](int64_t length) {
    return length / layout_.page_tokens * layout_.page_tokens;
  };
  const int64_t first = sequence.computed;
  int64_t end = first + count;
  for (const int64_t stop :
       {sequence.holdings.fork, whole_pages(sequence.prompt - kRewritten),
        end < sequence.length() ? whole_pages(end) : end}) {
    if (stop > first) end = std::min(end, stop);
  }
  return end - first;
}

bool PageTables::Reserve(Piece& piece) {
  for (size_t group = 0; group < layout_.groups.size(); ++group) {
    if (!Grow(piece.sequence->holdings, group, piece.end())) return false;
  }
  return layout_.slots == 0 || ReserveState(piece);
}

// A state that others may want stays as it is, and the next goes elsewhere.
bool PageTables::ReserveState(Piece& piece) {
  Holdings& held = piece.sequence->holdings;
  PagePool& pool = pools_[state_pool()];
  piece.state_from = held.state == kNoPage ? kZeroSlot : held.state;
  if (held.state == kNoPage || pool.holders(held.state) > 1 ||
      tree_.Has(state_pool(), held.state)) {
    const Page slot = Take(state_pool());
    if (slot == kNoPage) return false;
    Drop(state_pool(), std::exchange(held.state, slot));
  }
  piece.state_to = held.state;
  if (layout_.shares_prefixes && piece.end() % layout_.page_tokens == 0) {
    pool.Hold(held.state);
    held.snapshots.emplace_back(piece.end(), held.state);
  }
  return true;
}

void PageTables::Commit(Sequence& sequence, int64_t length) {
  if (layout_.shares_prefixes) Publish(sequence, length);
  for (size_t group = 0; group < layout_.groups.size(); ++group) {
    Holdings::Table& table = sequence.holdings.tables[group];
    const int64_t behind =
        FirstPage(group, length - layout_.margin) - table.dropped;
    if (behind <= 0) continue;
    for (const Page page : std::span(table.pages).first(behind))
      Drop(group, page);
    table.pages.erase(table.pages.begin(), table.pages.begin() + behind);
    table.dropped += behind;
  }
}

void PageTables::Publish(Sequence& sequence, int64_t length) {
  Holdings& held = sequence.holdings;
  const int64_t size = layout_.page_tokens;
  while ((held.published + 1) * size <= length) {
    PrefixTree::Node* node = tree_.Add(
        held.node,
        std::span(sequence.tokens).subspan(held.published * size, size));
    tree_.Drop(std::exchange(held.node, node));
    for (size_t group = 0; group < held.tables.size(); ++group) {
      const Holdings::Table& table = held.tables[group];
      tree_.Set(node, group, table.pages[held.published - table.dropped]);
    }
    ++held.published;
    if (!held.snapshots.empty() &&
        held.snapshots.front().first == held.published * size)
      PublishState(sequence);
  }
}

// An answer would else push all other snapshots out.
void PageTables::PublishState(Sequence& sequence) {
  Holdings& held = sequence.holdings;
  const auto [position, slot] = held.snapshots.front();
  held.snapshots.pop_front();
  tree_.Set(held.node, state_pool(), slot);
  Drop(state_pool(), slot);
  if (position <= sequence.prompt) return;
  const PrefixTree::Node* before = std::exchange(held.latest, held.node);
  const Page stale = before == nullptr ? kNoPage : before->pages[state_pool()];
  if (stale == kNoPage) return;
  pools_[state_pool()].Hold(stale);
  tree_.Forget(state_pool(), stale);
  Drop(state_pool(), stale);
}

// From the last page on, so that the start of a text stays longest.
void PageTables::Release(Sequence& sequence) {
  const Holdings held = std::exchange(sequence.holdings, {});
  for (size_t group = 0; group < held.tables.size(); ++group) {
    for (const Page page : std::views::reverse(held.tables[group].pages))
      Drop(group, page);
  }
  Drop(state_pool(), held.state);
  for (const auto& [position, slot] : held.snapshots) Drop(state_pool(), slot);
  tree_.Drop(held.node);
}

bool PageTables::Reaches(const Sequence& sequence) const {
  for (size_t group = 0; group < layout_.groups.size(); ++group) {
    if (sequence.holdings.tables[group].dropped >
        FirstPage(group, sequence.computed))
      return false;
  }
  return true;
}

int64_t PageTables::pages() const {
  int64_t pages = 0;
  for (const PagePool& pool : pools_) pages += pool.size();
  return pages;
}

int64_t PageTables::used_pages() const {
  int64_t used = pages();
  for (const PagePool& pool : pools_) used -= pool.available();
  return used;
}

}  // namespace graft::engine

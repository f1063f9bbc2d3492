// Counts the holders of pages, or of the slots of a recurrent state.
#pragma once

#include <cstdint>
#include <list>
#include <vector>

namespace graft::engine {

using Page = int32_t;
inline constexpr Page kNoPage = -1;

// A page that nobody holds keeps its contents until it is taken again.
class PagePool {
 public:
  enum class Worth : uint8_t { kNothing, kKeeping };

  // Its pages are `first` and those after it.
  PagePool(Page first, int64_t count) : first_(first), holders_(count) {
    places_.reserve(count);
    for (Page page = first; page < first + count; ++page)
      places_.push_back(idle_.insert(idle_.end(), page));
  }
  PagePool(PagePool&&) = default;

  int64_t size() const { return std::ssize(holders_); }
  int64_t available() const { return std::ssize(idle_); }
  int holders(Page page) const { return holders_[page - first_]; }

  // One that is worth nothing, or else the longest idle. The caller holds it.
  Page Take() {
    if (idle_.empty()) return kNoPage;
    const Page page = idle_.front();
    Hold(page);
    return page;
  }

  void Hold(Page page) {
    if (holders_[page - first_]++ == 0)
      held_.splice(held_.end(), idle_, places_[page - first_]);
  }

  void Drop(Page page, Worth worth) {
    if (--holders_[page - first_] > 0) return;
    idle_.splice(worth == Worth::kKeeping ? idle_.end() : idle_.begin(), held_,
                 places_[page - first_]);
  }

 private:
  Page first_;
  std::vector<int> holders_;
  std::list<Page> idle_;
  std::list<Page> held_;
  std::vector<std::list<Page>::iterator> places_;
};

}  // namespace graft::engine

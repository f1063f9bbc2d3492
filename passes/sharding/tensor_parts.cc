#include "graft/passes/sharding/tensor_parts.h"

#include <algorithm>
#include <mutex>

namespace graft {
namespace {

using sharding::IndexSet;

// The positions on each axis.
using Positions = std::vector<IndexSet>;

Extents ShapeOf(const Positions& positions) {
  Extents shape(positions.size());
  std::ranges::transform(positions, shape.begin(), &IndexSet::size);
  return shape;
}

// It reads lines: runs along the last axis that is cut.
Tensor ReadLater(const Tensor& whole, const Positions& positions) {
  const Extents shape = ShapeOf(positions);
  size_t last = shape.size() - 1;
  while (last > 0 && shape[last] == whole.shape()[last]) --last;
  const int64_t step =
      Product(std::span(shape).subspan(last + 1)) * SizeOf(whole.dtype());
  std::vector<Extents> lists;
  lists.reserve(last);
  for (size_t axis = 0; axis < last; ++axis)
    lists.push_back(positions[axis].List());
  const auto fetch =
      [whole, lists = std::move(lists), bytes = positions[last].Widened(step),
       span = whole.shape()[last] * step,
       length = shape[last] * step](int64_t offset, std::span<char> to) {
        for (int64_t line = offset / length, skipped = offset % length;
             !to.empty(); ++line) {
          int64_t start = 0;
          int64_t rest = line;
          int64_t stride = span;
          for (size_t axis = lists.size(); axis-- > 0;) {
            start += lists[axis][rest % std::ssize(lists[axis])] * stride;
            rest /= std::ssize(lists[axis]);
            stride *= whole.shape()[axis];
          }
          for (const auto [first, end] : bytes.runs()) {
            const int64_t skip = std::min(skipped, end - first);
            const int64_t count = std::min(end - first - skip, std::ssize(to));
            if (count > 0) whole.Peek(start + first + skip, to.first(count));
            skipped -= skip;
            to = to.subspan(count);
          }
        }
      };
  return Tensor::Deferred(whole.dtype(), shape,
                          Product(shape) * SizeOf(whole.dtype()), fetch)
      .value();
}

}  // namespace

// Packed weights come all at once. They are then cut for all ranks, and let go.
class TensorParts::Source {
 public:
  explicit Source(Tensor whole) : whole_(std::move(whole)) {}

  size_t Number(const Positions& positions) {
    const size_t number =
        std::ranges::find(wanted_, positions) - wanted_.begin();
    if (number == wanted_.size()) wanted_.push_back(positions);
    return number;
  }

  Tensor Make(size_t number) {
    const std::scoped_lock lock(mutex_);
    if (number >= made_.size()) {
      const Tensor all = whole_.MadeAfresh();
      while (made_.size() < wanted_.size()) {
        const Tensor part = ReadLater(all, wanted_[made_.size()]);
        part.data();
        made_.push_back(part);
      }
    }
    return made_[number];
  }

 private:
  const Tensor whole_;
  std::vector<Positions> wanted_;
  std::mutex mutex_;
  std::vector<Tensor> made_;
};

Tensor TensorParts::Of(const Tensor& whole, const sharding::Cut& cut,
                       int rank) {
  if (cut.empty()) return whole;
  Positions positions;
  for (const int64_t extent : whole.shape()) positions.emplace_back(0, extent);
  for (const auto& [axis, own] : cut) positions[axis] = own.ranks[rank];
  std::shared_ptr<Source>& source =
      sources_[{whole.identity(), whole.dtype(), whole.shape()}];
  if (source == nullptr) source = std::make_shared<Source>(whole);
  const size_t number = source->Number(positions);
  std::vector<Tensor>& parts = parts_[source.get()];
  if (number == parts.size()) {
    parts.push_back(
        whole.is_unmade()
            ? Tensor::Lazy(whole.dtype(), ShapeOf(positions),
                           [source, number] { return source->Make(number); })
            : ReadLater(whole, positions));
  }
  return parts[number];
}

}  // namespace graft

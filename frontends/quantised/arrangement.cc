#include "graft/frontends/quantised/arrangement.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/support/digest.h"
#include "graft/ir/view.h"

namespace graft::quantised {
namespace {

// These bound the recursion, and the work where values are read many times.
constexpr int kDeepest = 32;
constexpr int kMostVisits = 1 << 16;

using Found = std::optional<Arrangement>;

Extents Without(Extents shape, int64_t axis) {
  shape[axis] = 1;
  return shape;
}

bool SameOrder(const Arrangement& a, const Arrangement& b) {
  return a.order == nullptr || b.order == nullptr ? a.order == b.order
                                                  : *a.order == *b.order;
}

// Rows are numbered (outer * extent + index) * inner + rest along another axis.
struct RowAxis {
  int64_t extent;
  int64_t inner;

  RowAxis(const Extents& rows, int64_t axis)
      : extent(rows[axis]), inner(Product(std::span(rows).subspan(axis + 1))) {}
  int64_t IndexOf(int64_t row) const { return row / inner % extent; }
  // In a tensor whose axis has another extent.
  int64_t RowAt(int64_t row, int64_t its_extent, int64_t index) const {
    return (row / inner / extent * its_extent + index) * inner + row % inner;
  }
};

class Arranger {
 public:
  Arranger(const Region& region, const SourceOf& source_of)
      : region_(region), source_of_(source_of) {}

  Found Of(Value value, int64_t axis, int depth) {
    const Node& node = region_.node(value);
    const std::optional<Extents> shape =
        ConstantExtents(region_.type(value).shape);
    if (!shape || Product(*shape) == 0 || depth > kDeepest ||
        ++visits_ > kMostVisits)
      return std::nullopt;
    if (const auto* op = node.As<Constant>()) {
      const std::optional<RowSource> source = source_of_(op->value, axis);
      if (!source) return std::nullopt;
      return Arrangement{{*source},
                         [](int64_t row) { return RowPlace{0, row}; },
                         source->key,
                         source->order};
    }
    if (node.operands.empty()) return std::nullopt;
    const Type& first = region_.type(node.operands[0]);
    const std::optional<Extents> from = ConstantExtents(first.shape);
    if (!from) return std::nullopt;
    const Step step{node, *shape, *from, axis, depth + 1};
    if (node.Is<Cast>() && IsArithmeticFloat(first.dtype) &&
        IsArithmeticFloat(node.types[0].dtype))
      return Operand(step, axis);
    if (node.Is<Reshape>() ||
        (node.Is<Broadcast>() && Product(*from) == Product(*shape)))
      return Reshaped(step);
    if (const auto* op = node.As<Transpose>()) return Transposed(step, *op);
    if (const auto* op = node.As<Slice>()) return Sliced(step, *op);
    if (const auto* op = node.As<Concat>()) return Joined(step, op->axis);
    if (const auto* op = node.As<Gather>()) return Gathered(step, *op);
    return std::nullopt;
  }

 private:
  struct Step {
    const Node& node;
    const Extents& shape;
    const Extents& from;  // Of its first operand.
    int64_t axis;
    int depth;
  };

  Found Operand(const Step& step, int64_t axis, size_t i = 0) {
    return Of(step.node.operands[i], axis, step.depth);
  }

  template <class Move>
  static Found Moved(Found x, const Extents& description, const Move& move) {
    if (!x) return x;
    x->place = [place = std::move(x->place), move](int64_t row) {
      return place(move(row));
    };
    x->key = Digest()
                 .Add(x->key)
                 .Add({reinterpret_cast<const char*>(description.data()),
                       description.size() * sizeof(int64_t)})
                 .Hex();
    return x;
  }

  Found Reshaped(const Step& step) {
    const int64_t before = Product(std::span(step.shape).first(step.axis));
    for (int64_t axis = 0; axis < std::ssize(step.from); ++axis) {
      if (step.from[axis] == step.shape[step.axis] &&
          Product(std::span(step.from).first(axis)) == before)
        return Operand(step, axis);
    }
    return std::nullopt;
  }

  Found Transposed(const Step& step, const Transpose& op) {
    const int64_t axis = op.order[step.axis];
    const Extents own =
        TensorRef::Dense(nullptr, {}, Without(step.from, axis)).strides;
    TensorRef rows{.shape = Without(step.shape, step.axis)};
    for (const int64_t i : op.order) rows.strides.push_back(own[i]);
    Found x = Operand(step, axis);
    if (rows.is_dense()) return x;
    Extents description = rows.shape;
    description.insert(description.end(), rows.strides.begin(),
                       rows.strides.end());
    return Moved(std::move(x), description, [rows](int64_t row) {
      int64_t found = 0;
      for (int i = rows.rank(); i-- > 0; row /= rows.shape[i])
        found += row % rows.shape[i] * rows.strides[i];
      return found;
    });
  }

  // Entries `indices` of an axis.
  Found Picked(const Step& step, int64_t axis, Extents indices) {
    if (axis == step.axis) return Reordered(Operand(step, axis), step, indices);
    const RowAxis rows(Without(step.shape, step.axis), axis);
    const int64_t extent = step.from[axis];
    Extents description = indices;
    description.insert(description.end(), {-1, rows.inner, extent});
    return Moved(Operand(step, step.axis), description,
                 [rows, extent, indices = std::move(indices)](int64_t row) {
                   return rows.RowAt(row, extent, indices[rows.IndexOf(row)]);
                 });
  }

  // The codes stay where they are, if the indices are a permutation.
  static Found Reordered(Found x, const Step& step, const Extents& indices) {
    if (!x || std::ssize(indices) != step.from[step.axis]) return std::nullopt;
    Extents places(indices.size(), -1);
    for (int64_t i = 0; i < std::ssize(indices); ++i) places[indices[i]] = i;
    if (std::ranges::count(places, -1) > 0) return std::nullopt;
    auto order = std::make_shared<Extents>(places);
    for (size_t k = 0; x->order != nullptr && k < places.size(); ++k)
      (*order)[k] = places[(*x->order)[k]];
    x->order = std::ranges::is_sorted(*order) ? nullptr : order;
    return x;
  }

  Found Sliced(const Step& step, const Slice& op) {
    if (!op.start.is_constant() || !HasSource(step)) return std::nullopt;
    Extents indices(step.shape[op.axis]);
    for (int64_t i = 0; i < std::ssize(indices); ++i)
      indices[i] = op.start.offset() + i * op.step;
    return Picked(step, op.axis, std::move(indices));
  }

  Found Gathered(const Step& step, const Gather& op) {
    const auto* given = region_.node(step.node.operands[1]).As<Constant>();
    if (step.node.operands.size() != 2 || given == nullptr ||
        given->value.shape().size() != 1 || !HasSource(step))
      return std::nullopt;
    const int64_t extent = step.from[op.axis];
    Extents indices(given->value.size());
    for (int64_t i = 0; i < std::ssize(indices); ++i) {
      indices[i] = given->value.GetInt(i);
      if (op.wrap && indices[i] < 0) indices[i] += extent;
      if (indices[i] < 0 || indices[i] >= extent) return std::nullopt;
    }
    return Picked(step, op.axis, std::move(indices));
  }

  // Before any work that grows with an extent.
  bool HasSource(const Step& step) {
    return Operand(step, step.axis).has_value();
  }

  Found Joined(const Step& step, int64_t axis) {
    if (axis == step.axis) return std::nullopt;
    const RowAxis rows(Without(step.shape, step.axis), axis);
    struct Part {
      std::function<RowPlace(int64_t)> place;
      size_t first_source;
      int64_t extent;
    };
    auto parts = std::make_shared<std::vector<Part>>();
    Extents starts = {0};
    Arrangement all;
    Digest key;
    for (size_t i = 0; i < step.node.operands.size(); ++i) {
      Found x = Operand(step, step.axis, i);
      if (!x || (i > 0 && (x->sources[0].format != all.sources[0].format ||
                           !SameOrder(*x, all))))
        return std::nullopt;
      const int64_t extent =
          region_.type(step.node.operands[i]).shape[axis].offset();
      parts->push_back({std::move(x->place), all.sources.size(), extent});
      starts.push_back(starts.back() + extent);
      key.Add(x->key).Add(fmt::format("{} {}", rows.inner, extent));
      all.order = x->order;
      std::ranges::move(x->sources, std::back_inserter(all.sources));
    }
    all.key = key.Hex();
    all.place = [rows, parts, starts](int64_t row) {
      const int64_t index = rows.IndexOf(row);
      const size_t i =
          std::ranges::upper_bound(starts, index) - starts.begin() - 1;
      const Part& part = (*parts)[i];
      RowPlace place =
          part.place(rows.RowAt(row, part.extent, index - starts[i]));
      place.source += part.first_source;
      return place;
    };
    return all;
  }

  const Region& region_;
  const SourceOf& source_of_;
  int visits_ = 0;
};

}  // namespace

std::optional<Arrangement> Arrange(const Region& region, Value value,
                                   int64_t axis, const SourceOf& source_of) {
  return Arranger(region, source_of).Of(value, axis, 0);
}

}  // namespace graft::quantised

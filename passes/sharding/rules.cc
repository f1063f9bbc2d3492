#include "graft/passes/sharding/rules.h"

#include <algorithm>

namespace graft::sharding {
namespace {

constexpr int kHeadAxis = 1;

// For the ops of one result. Each rule takes the axes that it cannot cut out of
// `cut_`, and fills in the operands'.
class Rules {
 public:
  Rules(const Region& region, const Node& node, int ranks, Share& share)
      : region_(region),
        node_(node),
        ranks_(ranks),
        share_(share),
        cut_(share.results[0]) {}

  void operator()(const Constant&) {}
  void operator()(const Elementwise&) { Stretch(); }
  void operator()(const Cast&) { Stretch(); }

  void operator()(const Broadcast& op) {
    Stretch();
    share_.op = Broadcast{ShareOf(op.shape, cut_)};
  }

  void operator()(const Reshape& op) {
    share_.operands[0] = ThroughReshape(ShapeOf(0), op.shape, cut_);
    share_.op = Reshape{ShareOf(op.shape, cut_)};
  }

  void operator()(const Transpose& op) {
    for (const auto& [axis, own] : cut_)
      share_.operands[0][static_cast<int>(op.order[axis])] = own;
  }

  // It says which positions it reads even if it is not cut, as the keys of a
  // fused projection do beside the queries.
  void operator()(const Slice& op) {
    const int axis = static_cast<int>(op.axis);
    const Dim& extent = ShapeOf(0)[axis];
    if (!extent.is_constant() || !op.start.is_constant() ||
        !op.length.is_constant() || op.length == 0 || op.step < 1)
      return Along(op.axis);
    Cut& wanted = share_.operands[0] = cut_;
    const auto own = cut_.find(axis);
    wanted[axis] =
        (own != cut_.end()
             ? own->second
             : AxisCut{op.length.offset(),
                       std::vector(ranks_, IndexSet(0, op.length.offset()))})
            .Each(extent.offset(), [&](const IndexSet& set) {
              return set.Mapped(op.start.offset(), op.step);
            });
    share_.op.reset();
  }

  void operator()(const Concat& op) {
    const int axis = static_cast<int>(op.axis);
    const auto own = cut_.find(axis);
    std::vector<AxisCut> parts;
    int64_t first = 0;
    for (size_t i = 0; own != cut_.end() && own->second.is_plain() &&
                       i < node_.operands.size();
         ++i) {
      const int64_t extent = ShapeOf(i)[axis].offset();
      parts.push_back(own->second.Each(extent, [&](const IndexSet& set) {
        return set.Within(first, first + extent);
      }));
      first += extent;
    }
    if (parts.empty() || !std::ranges::all_of(parts, &AxisCut::IsEven))
      return Along(op.axis);
    for (size_t i = 0; i < parts.size(); ++i)
      (share_.operands[i] = cut_)[axis] = parts[i];
  }

  void operator()(const Reduce& op) { Along(op.axis); }
  void operator()(const Softmax& op) { Along(op.axis); }
  void operator()(const CumSum& op) { Along(op.axis); }
  void operator()(const TopK& op) { Along(op.axis); }
  void operator()(const Scatter& op) { Along(op.axis); }

  // Indices that vary stay whole, so that all ranks meet a bad one.
  void operator()(const Gather& op) {
    if (FollowList(static_cast<int>(op.axis))) return;
    const int rank = node_.types[0].rank();
    const int data_rank = static_cast<int>(ShapeOf(0).size());
    const int64_t trailing =
        data_rank - op.axis - (std::ssize(node_.operands) - 1);
    std::erase_if(cut_, [&](const auto& entry) {
      return entry.first >= op.axis && entry.first < rank - trailing;
    });
    for (const auto& [axis, own] : cut_)
      share_.operands[0][axis < op.axis ? axis : axis + data_rank - rank] = own;
  }

  void operator()(const MatMul&) {
    const int rank = node_.types[0].rank();
    Cut rows = cut_;
    Cut columns = cut_;
    rows.erase(rank - 1);
    columns.erase(rank - 2);
    share_.operands = {ThroughBroadcast(ShapeOf(0), rank, rows),
                       ThroughBroadcast(ShapeOf(1), rank, columns)};
  }

  // Rows are cut between panels, and codes between groups.
  void operator()(Dequantize op) {
    const int rows = node_.types[0].rank() - 2;
    const int depth = rows + 1;
    std::vector<Cut> wanted(node_.operands.size());
    const auto cut_in_steps = [&](int axis, size_t operand, int64_t step) {
      const auto factors = cut_.at(axis).Factors(step);
      if (!factors || factors->second.share() != step) return false;
      wanted[operand][axis] = factors->first;
      return true;
    };
    const int64_t width = ShapeOf(0).end()[-2].offset();
    for (size_t i = 0; i < wanted.size(); ++i) {
      const int64_t span = i == 0 ? kChunkCodes : op.SpanOf(op.inputs[i - 1]);
      if (cut_.contains(rows) && !cut_in_steps(rows, i, width))
        cut_.erase(rows);
      if (cut_.contains(depth) && (i == 0 || span < op.depth) &&
          !cut_in_steps(depth, i, span))
        cut_.erase(depth);
    }
    for (size_t i = 0; i < wanted.size(); ++i) {
      for (const auto& [axis, own] : cut_) {
        if (axis < rows || wanted[i].contains(axis))
          share_.operands[i][axis] = axis < rows ? own : wanted[i][axis];
      }
    }
    if (cut_.contains(rows)) op.rows = cut_[rows].share();
    if (cut_.contains(depth)) {
      op.depth = cut_[depth].share();
      op.group = std::min(op.group, op.depth);
      op.outer_group = std::min(op.outer_group, op.depth);
    }
    share_.op = op;
  }

  template <class Other>
  void operator()(const Other&) {
    cut_.clear();
  }

 private:
  const Shape& ShapeOf(size_t operand) const {
    return region_.type(node_.operands[operand]).shape;
  }

  // For a gather by a constant list, which permutes or repeats heads.
  bool FollowList(int axis) {
    const auto* list = region_.node(node_.operands[1]).As<Constant>();
    const Dim& extent = ShapeOf(0)[axis];
    if (node_.operands.size() != 2 || list == nullptr ||
        ShapeOf(1).size() != 1 || !cut_.contains(axis) || !extent.is_constant())
      return false;
    AxisCut read{extent.offset()};
    std::vector<Extents> indices;
    for (const IndexSet& own : cut_[axis].ranks) {
      Extents& picked = indices.emplace_back(own.List());
      for (int64_t& i : picked) i = list->value.GetInt(i);
      Extents sorted = picked;
      std::ranges::sort(sorted);
      if (sorted[0] < 0 || sorted.back() >= read.extent) return false;
      sorted.erase(std::ranges::unique(sorted).begin(), sorted.end());
      read.ranks.push_back(IndexSet::Listing(sorted));
      for (int64_t& i : picked)
        i = std::ranges::lower_bound(sorted, i) - sorted.begin();
    }
    if (!read.IsEven()) return false;
    (share_.operands[0] = cut_)[axis] = std::move(read);
    share_.indices = std::move(indices);
    return true;
  }

  void Stretch() {
    for (size_t i = 0; i < node_.operands.size(); ++i)
      share_.operands[i] =
          ThroughBroadcast(ShapeOf(i), node_.types[0].rank(), cut_);
  }

  void Along(int64_t axis) {
    cut_.erase(static_cast<int>(axis));
    std::ranges::fill(share_.operands, cut_);
  }

  const Region& region_;
  const Node& node_;
  const int ranks_;
  Share& share_;
  Cut& cut_;
};

bool NumbersHeads(const Attention& op) {
  return std::ranges::any_of(op.program, [](const ScoreTerm& term) {
    return term.kind == TermKind::kHead ||
           (term.kind == TermKind::kSide && !term.of.empty());
  });
}

// Negative for an operand without heads.
int HeadAxisOf(const Node& node, size_t operand, const Type& type) {
  if (const auto* op = node.As<Attention>(); op != nullptr && operand >= 3) {
    const AttentionInput input = op->inputs[operand - 3];
    if (input == AttentionInput::kKeyLength) return -1;
    return type.rank() == 1 ? 0 : kHeadAxis;
  }
  const auto* op = node.As<LinearAttention>();
  const bool stretched = op != nullptr && op->is_recurrence() &&
                         operand < op->state_operand() && type.rank() < 4;
  return stretched ? type.rank() - 2 : kHeadAxis;
}

// For the ops whose heads keep apart, and may share those of an operand.
std::optional<Share> ByHeads(const Region& region, const Node& node,
                             std::span<const std::optional<Cut>> wanted) {
  HeadOrder order = HeadOrder::kGrouped;
  if (const auto* op = node.As<Attention>()) {
    if (NumbersHeads(*op)) return std::nullopt;
    order = op->head_order;
  } else if (const auto* linear = node.As<LinearAttention>()) {
    order = linear->head_order;
  }
  const Cut first = Dividing(wanted[0].value_or(Cut()));
  const auto heads = first.find(kHeadAxis);
  if (heads == first.end() || !heads->second.is_plain()) return std::nullopt;
  const auto put = [&](const Type& type, int axis, Cut& cut) {
    if (axis < 0 || type.shape[axis] == 1) return true;
    if (!type.shape[axis].is_constant() || type.shape[axis] == 0) return false;
    const int64_t own = type.shape[axis].offset();
    const bool grouped = order == HeadOrder::kGrouped;
    const auto factors =
        heads->second.Factors(grouped ? heads->second.extent / own : own);
    if (factors) cut[axis] = grouped ? factors->first : factors->second;
    return factors.has_value();
  };
  Share share = WholeOfNode(node);
  for (size_t i = 0; i < node.operands.size(); ++i) {
    const Type& type = region.type(node.operands[i]);
    if (!put(type, HeadAxisOf(node, i, type), share.operands[i]))
      return std::nullopt;
  }
  for (size_t i = 0; i < node.types.size(); ++i) {
    Cut& held = share.results[i];
    if (!put(node.types[i], kHeadAxis, held) ||
        Hull(held, wanted[i].value_or(held)) != held)
      return std::nullopt;
  }
  return share;
}

}  // namespace

Share WholeOfNode(const Node& node) {
  return {std::vector<Cut>(node.types.size()),
          std::vector<Cut>(node.operands.size()), node.op};
}

Share ShareOfNode(const Region& region, const Node& node, int ranks,
                  std::span<const std::optional<Cut>> wanted) {
  Share share = WholeOfNode(node);
  if (node.Is<Attention>() || node.Is<LinearAttention>() ||
      node.Is<Recurrence>())
    return ByHeads(region, node, wanted).value_or(share);
  if (node.types.size() != 1) return share;
  share.results[0] = Dividing(wanted[0].value_or(Cut()));
  std::visit(Rules(region, node, ranks, share), node.op);
  return share;
}

}  // namespace graft::sharding

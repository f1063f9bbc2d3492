#include "graft/passes/recognition/lifter.h"

#include <algorithm>

namespace graft::recognition {
namespace {

// They bound the work for one site, which keeps the pass linear.
constexpr int kMaxSteps = 1024;
constexpr int kMaxDepth = 160;
constexpr size_t kMaxJoinedParts = 8;

// Whether `line` gives `point` where `place` is zero.
bool Continues(const Term& point, const Term& line, const Affine& place) {
  if (point.form != Form::kIndex || line.form != Form::kIndex ||
      place.steps.empty())
    return false;
  const Affine gap = line.index - point.index;
  return gap == place * gap.StepOf(place.steps.rbegin()->first);
}

}  // namespace

Expr Lifter::Lift(const Element& element) {
  auto& known = lifted_[element.value];
  for (const auto& [earlier, expr] : known) {
    if (earlier == element) return expr;
  }
  std::optional<Expr> expr;
  if (++steps_ <= kMaxSteps && depth_ < kMaxDepth &&
      explorer_.IsOpen(element)) {
    ++depth_;
    expr = Expand(element);
    --depth_;
  }
  if (!expr) expr = f_.Read(element);
  f_.AddHome(*expr, element);
  known.emplace_back(element, *expr);
  return *expr;
}

std::optional<Expr> Lifter::Expand(const Element& element) {
  const Node& node = explorer_.node(element);
  if (const std::optional<Element> behind = explorer_.Behind(element))
    return Lift(*behind);
  if (const auto* cast = node.As<Cast>())
    return f_.CastTo(Lift(explorer_.Operand(element, 0)), cast->to);
  if (const auto* elementwise = node.As<Elementwise>()) {
    std::vector<Expr> of(node.operands.size());
    for (size_t i = 0; i < of.size(); ++i)
      of[i] = Lift(explorer_.Operand(element, i));
    return f_.Apply(elementwise->fn, std::move(of));
  }
  if (node.Is<Iota>()) return f_.Index(element.index[0]);
  if (const auto* size = node.As<Size>()) return f_.Index({size->value});
  if (node.Is<Constant>()) return FromConstant(element);
  if (node.Is<Concat>()) return FromConcat(element);
  if (node.Is<Gather>()) return FromGather(element);
  if (node.Is<Scatter>()) return FromScatter(element);
  if (node.Is<CumSum>()) return FromCumSum(element);
  return std::nullopt;
}

Expr Lifter::FromBand(const Element& element, const Band& band) {
  const DType type = region_.type(element.value).dtype;
  const Affine& column = element.index[band.column_axis];
  const Affine ahead = column - element.index[band.row_axis];
  Expr inside = f_.Test(ahead * -1 + band.upper);
  if (band.lower) {
    Expr near = f_.Test(ahead + -*band.lower);
    if (band.prefix > 0)
      near =
          f_.Apply(Fn::kOr, {near, f_.Test(column * -1 + (band.prefix - 1))});
    inside = f_.Apply(Fn::kAnd, {inside, near});
  }
  return f_.Where(
      inside, band.inside ? f_.Number(type, *band.inside) : f_.Read(element),
      band.outside);
}

std::optional<Expr> Lifter::FromConstant(const Element& element) {
  const Tensor& tensor = explorer_.node(element).As<Constant>()->value;
  // An index cannot hold every u64.
  if (tensor.dtype() == DType::kU64 && tensor.LargestFinite() >= 0x1p63)
    return std::nullopt;
  const auto at = [&](int64_t flat) {
    return IsInteger(tensor.dtype())
               ? f_.Index({tensor.GetInt(flat)}, tensor.dtype())
               : f_.Number(tensor.dtype(), tensor.GetDouble(flat));
  };
  Affine flat;
  for (size_t axis = 0; axis < element.index.size(); ++axis)
    flat = flat * tensor.shape()[axis] + element.index[axis];
  if (flat.is_number() &&
      Range{0, tensor.size() - 1}.Contains(flat.offset.offset()))
    return at(flat.offset.offset());
  const Pattern& pattern = constants_.Inspect(tensor);
  if (pattern.uniform) return at(0);
  if (pattern.band) return FromBand(element, *pattern.band);
  if (!pattern.ramp) return std::nullopt;
  Affine value{pattern.ramp->first};
  for (size_t axis = 0; axis < element.index.size(); ++axis)
    value = value + element.index[axis] * pattern.ramp->steps[axis];
  if (!value.valid()) return std::nullopt;
  return f_.Index(value, tensor.dtype());
}

// A selection among the parts. Each is worked out beyond its own extent too, so
// none may read a tensor.
std::optional<Expr> Lifter::FromConcat(const Element& element) {
  const Node& node = explorer_.node(element);
  if (node.operands.size() > kMaxJoinedParts || element.vars() == 0)
    return std::nullopt;
  const int64_t axis = node.As<Concat>()->axis;
  Dim start = node.types[0].shape[axis];
  std::optional<Expr> later;
  Affine in_later;
  for (auto part = node.operands.rbegin(); part != node.operands.rend();
       ++part) {
    const Dim& width = region_.type(*part).shape[axis];
    if (width == 0) continue;
    start = start - width;
    Element own{*part, element.index};
    const Affine place = element.index[axis] + start * -1;
    if (!place.valid()) return std::nullopt;
    if (width != 1) own.index[axis] = place;
    if (width == 1) own.index[axis] = {};
    const Expr value = Lift(own);
    if (f_[value].reads) return std::nullopt;
    if (!later) later = value;
    if (width != 1 || !Continues(f_[value], f_[*later], place))
      later = f_.Select(f_.Test(in_later), *later, value);
    in_later = place;
  }
  explorer_.Pass(element);
  return later;
}

std::optional<Expr> Lifter::FromGather(const Element& element) {
  const Node& node = explorer_.node(element);
  const Gather& gather = *node.As<Gather>();
  const Shape& shape = region_.type(node.operands[0]).shape;
  const int64_t count = std::ssize(node.operands) - 1;
  const int64_t trailing = std::ssize(shape) - gather.axis - count;
  const auto picks_end = element.index.end() - trailing;
  std::vector<Expr> index;
  bool affine = true;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (axis < gather.axis || axis >= gather.axis + count) {
      index.push_back(f_.Index(axis < gather.axis
                                   ? element.index[axis]
                                   : picks_end[axis - gather.axis - count]));
      continue;
    }
    const Value picks = node.operands[1 + axis - gather.axis];
    const Shape& own = region_.type(picks).shape;
    Element pick{picks, {picks_end - std::ssize(own), picks_end}};
    for (size_t i = 0; i < own.size(); ++i) {
      if (own[i] == 1) pick.index[i] = {};
    }
    index.push_back(f_.CastTo(Lift(pick), DType::kI64));
    const Term& term = f_[index.back()];
    affine = affine && term.form == Form::kIndex &&
             space_.Within(term.index, shape[axis]);
  }
  explorer_.Pass(element);
  if (!affine) return f_.Read(node.operands[0], std::move(index), gather.wrap);
  Element picked{node.operands[0], {}};
  for (const Expr along : index) picked.index.push_back(f_[along].index);
  return Lift(picked);
}

// An assignment to a slice that is the whole tensor.
std::optional<Expr> Lifter::FromScatter(const Element& element) {
  const Node& node = explorer_.node(element);
  const Scatter& scatter = *node.As<Scatter>();
  if (scatter.kind != ScatterKind::kReplace || !explorer_.AxesOf(element) ||
      region_.type(node.operands[1]).shape != node.types[0].shape)
    return std::nullopt;
  const Term& target = f_[Lift({node.operands[1], element.index})];
  if (target.form != Form::kIndex ||
      target.index != element.index[scatter.axis])
    return std::nullopt;
  explorer_.Pass(element);
  return Lift({node.operands[2], element.index});
}

// Running sums of one integer count.
std::optional<Expr> Lifter::FromCumSum(const Element& element) {
  const Node& node = explorer_.node(element);
  const Dim& extent = InnerExtent(region_, node);
  if (!IsInteger(node.types[0].dtype) || !space_.has_room() ||
      !space_.Within(element.index[node.As<CumSum>()->axis], extent))
    return std::nullopt;
  const Vars along = space_.Axis(element.value.node, -1, extent);
  const Expr step = Lift(explorer_.Open(element, space_.Position(along))[0]);
  if (f_[step].cases != 1) return std::nullopt;
  const Expr count = f_.Index(element.index[node.As<CumSum>()->axis] + Dim(1));
  return f_.Apply(Fn::kMul, {f_.CastTo(count, f_[step].type), step});
}

}  // namespace graft::recognition

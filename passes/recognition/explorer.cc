#include "graft/passes/recognition/explorer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace graft::recognition {
namespace {

// Keeps the pass linear when many sites share one long chain.
constexpr int kMaxPath = 64;
// The most heads that a gather or a concat is searched for repeats over.
constexpr int64_t kMaxRepeatTable = 1024;

}  // namespace

std::vector<Affine> Unbroadcast(std::span<const Affine> index,
                                std::span<const Dim> shape) {
  std::vector<Affine> result(index.end() - std::ssize(shape), index.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) result[axis] = {};
  }
  return result;
}

VarSet Element::vars() const {
  VarSet set = 0;
  for (const Affine& along : index) set |= along.vars();
  return set;
}

std::optional<double> UniformConstant(const Region& region, Value value) {
  const Node* node = &region.node(value);
  for (int step = 0; step < kMaxPath && node->IsLayout(); ++step)
    node = &region.node(node->operands[0]);
  const auto* constant = node->As<Constant>();
  if (constant == nullptr || constant->value.size() != 1) return std::nullopt;
  return constant->value.GetDouble(0);
}

bool IsPrecisionCast(const Region& region, const Node& node) {
  return node.Is<Cast>() && IsArithmeticFloat(node.types[0].dtype) &&
         IsArithmeticFloat(region.type(node.operands[0]).dtype);
}

bool IsReduction(const Node& node, Reduction kind) {
  return node.Is<Reduce>() && node.As<Reduce>()->kind == kind;
}

bool IsProduct(const Node& node) {
  return node.Is<MatMul>() || IsReduction(node, Reduction::kSum);
}

namespace {

int64_t InnerAxis(const Node& node) {
  if (const auto* reduce = node.As<Reduce>()) return reduce->axis;
  return node.Is<CumSum>() ? node.As<CumSum>()->axis : node.As<Softmax>()->axis;
}

}  // namespace

const Dim& InnerExtent(const Region& region, const Node& node) {
  const Shape& shape = region.type(node.operands[0]).shape;
  return node.Is<MatMul>() ? shape.back() : shape[InnerAxis(node)];
}

void Explorer::PassBetween(Value first, Value last) {
  const Node& at = region_.node(last);
  if (last.node <= first.node || (!at.Is<Elementwise>() && !at.Is<Cast>()) ||
      !passed_.insert(last.node).second)
    return;
  for (const Value operand : at.operands) PassBetween(first, operand);
}

Element Explorer::Operand(const Element& element, size_t operand) {
  Pass(element);
  const Value value = node(element).operands[operand];
  return {value, Unbroadcast(element.index, region_.type(value).shape)};
}

// From the last axis on, result axes are merged until the next operand axis can
// be divided off.
std::optional<Element> Explorer::BehindReshape(const Element& element) {
  const Shape shape = space_.Known(node(element).types[0].shape);
  const Value operand = node(element).operands[0];
  const Shape from = space_.Known(region_.type(operand).shape);
  std::vector<Affine> index(from.size());
  size_t next = shape.size();
  Affine carried;
  Dim room = 1;
  for (size_t axis = from.size(); axis-- > 0;) {
    if (from[axis] == 1) continue;
    while (room != from[axis] &&
           (room == 1 || !DivideExactly(room, from[axis]))) {
      if (next == 0) return std::nullopt;
      if (shape[--next] == 1) continue;
      carried = room == 1 ? element.index[next]
                          : element.index[next] * room + carried;
      room = room * shape[next];
    }
    if (room == from[axis]) {
      index[axis] = std::exchange(carried, {});
      room = 1;
      continue;
    }
    const auto parts = space_.Divide(carried, from[axis]);
    if (!parts) return std::nullopt;
    std::tie(carried, index[axis]) = *parts;
    room = *DivideExactly(room, from[axis]);
  }
  while (next > 0) room = room * shape[--next];
  if (room != 1) return std::nullopt;
  return Element{operand, std::move(index)};
}

// table[index], for a table that counts up in runs and starts over.
std::optional<Affine> Explorer::LookUp(const Extents& table,
                                       const Affine& index) {
  const int64_t run = std::find_if(table.begin(), table.end(),
                                   [](int64_t entry) { return entry != 0; }) -
                      table.begin();
  const int64_t highest = *std::max_element(table.begin(), table.end());
  if (run == 0 || highest >= std::ssize(table)) return std::nullopt;
  for (int64_t i = 0; i < std::ssize(table); ++i) {
    if (table[i] != i / run % (highest + 1)) return std::nullopt;
  }
  const auto runs = space_.Divide(index, run);
  if (!runs) return std::nullopt;
  const auto laps = space_.Divide(runs->first, highest + 1);
  return laps ? std::optional(laps->second) : std::nullopt;
}

// The parts are one tensor, or equal slices of one.
std::optional<Element> Explorer::BehindRepeatedParts(const Element& element) {
  const Node& concat = node(element);
  const int64_t axis = concat.As<Concat>()->axis;
  const Dim& width = region_.type(concat.operands[0]).shape[axis];
  Element whole{{}, element.index};
  Extents table;
  for (const Value part : concat.operands) {
    const auto* slice = region_.node(part).As<Slice>();
    const bool cut =
        slice != nullptr && slice->axis == axis && slice->step == 1;
    const Value base = cut ? region_.node(part).operands[0] : part;
    const std::optional<Dim> place =
        DivideExactly(cut ? slice->start : 0, width);
    if ((whole.value.valid() && base != whole.value) || !place ||
        !place->is_constant() || region_.type(part).shape[axis] != width)
      return std::nullopt;
    whole.value = base;
    table.push_back(place->offset());
  }
  const auto parts = space_.Divide(element.index[axis], width);
  const std::optional<Affine> place =
      parts ? LookUp(table, parts->first) : std::nullopt;
  if (!place) return std::nullopt;
  whole.index[axis] = *place * width + parts->second;
  for (const Value part : concat.operands) {
    if (part != whole.value) passed_.insert(part.node);
  }
  return whole;
}

std::optional<Element> Explorer::BehindConcat(const Element& element) {
  const Node& concat = node(element);
  if (std::ssize(concat.operands) > kMaxRepeatTable) return std::nullopt;
  const int64_t axis = concat.As<Concat>()->axis;
  std::vector<Affine> index = element.index;
  for (const Value part : concat.operands) {
    const Dim& width = region_.type(part).shape[axis];
    if (space_.Within(index[axis], width)) return Element{part, index};
    index[axis] = index[axis] + width * -1;
  }
  return BehindRepeatedParts(element);
}

std::optional<Element> Explorer::BehindGather(const Element& element) {
  const Node& gather = node(element);
  const auto* picks = region_.node(gather.operands[1]).As<Constant>();
  if (gather.operands.size() != 2 || picks == nullptr ||
      picks->value.shape().size() != 1 ||
      !Range{1, kMaxRepeatTable}.Contains(picks->value.size()))
    return std::nullopt;
  Extents table(picks->value.size());
  for (int64_t i = 0; i < std::ssize(table); ++i)
    table[i] = picks->value.GetInt(i);
  const int64_t axis = gather.As<Gather>()->axis;
  Element picked{gather.operands[0], element.index};
  const std::optional<Affine> place = LookUp(table, element.index[axis]);
  if (!place || !space_.Within(*place, region_.type(picked.value).shape[axis]))
    return std::nullopt;
  picked.index[axis] = *place;
  return picked;
}

std::optional<Element> Explorer::Behind(const Element& element) {
  if (!IsOpen(element)) return std::nullopt;
  const Node& at = node(element);
  std::optional<Element> result;
  if (at.Is<Broadcast>()) {
    result = Operand(element, 0);
  } else if (const auto* transpose = at.As<Transpose>()) {
    result = {at.operands[0], std::vector<Affine>(element.index.size())};
    for (size_t axis = 0; axis < element.index.size(); ++axis)
      result->index[transpose->order[axis]] = element.index[axis];
  } else if (const auto* slice = at.As<Slice>()) {
    result = {at.operands[0], element.index};
    result->index[slice->axis] =
        element.index[slice->axis] * slice->step + space_.Known(slice->start);
  } else if (at.Is<Reshape>()) {
    result = BehindReshape(element);
    if (!result)
      space_.LearnFromReshape(region_.type(at.operands[0]).shape,
                              at.types[0].shape);
  } else if (at.Is<Concat>()) {
    result = BehindConcat(element);
  } else if (at.Is<Gather>()) {
    result = BehindGather(element);
  }
  if (!result ||
      !std::all_of(result->index.begin(), result->index.end(),
                   [](const Affine& along) { return along.valid(); }))
    return std::nullopt;
  Pass(element);
  return result;
}

std::vector<Element> Explorer::Open(const Element& element,
                                    const Affine& inner) {
  Pass(element);
  const Node& at = node(element);
  if (!at.Is<MatMul>()) {
    Element read{at.operands[0], element.index};
    read.index[InnerAxis(at)] = inner;
    return {read};
  }
  std::vector<Element> factors;
  for (const size_t side : {0, 1}) {
    std::vector<Affine> index = element.index;
    index[index.size() - 1 - side] = inner;
    const Value operand = at.operands[side];
    factors.push_back(
        {operand, Unbroadcast(index, region_.type(operand).shape)});
  }
  return factors;
}

// Behind a multiplication by a constant, which joins `scale`.
std::optional<Element> Explorer::BehindScale(const Element& element,
                                             double& scale) {
  const Node& at = node(element);
  if (!IsOpen(element) || !IsArithmeticFloat(at.types[0].dtype))
    return std::nullopt;
  std::optional<double> factor;
  size_t operand = 0;
  if (at.Is(Fn::kNeg)) {
    factor = -1;
  } else if (at.Is(Fn::kMul) || at.Is(Fn::kDiv)) {
    factor = UniformConstant(region_, at.operands[1]);
    if (factor && at.Is(Fn::kDiv)) factor = 1 / *factor;
    if (!factor && at.Is(Fn::kMul))
      factor = UniformConstant(region_, at.operands[operand++]);
  }
  if (!factor || !std::isfinite(*factor)) return std::nullopt;
  scale *= *factor;
  return Operand(element, operand);
}

std::optional<Summand> Explorer::OpenProduct(const Element& element,
                                             const Affine& inner) {
  const Node& sum = node(element);
  if (!IsOpen(element) || !IsArithmeticFloat(sum.types[0].dtype))
    return std::nullopt;
  if (sum.Is<MatMul>()) {
    const std::vector<Element> factors = Open(element, inner);
    return Summand{{factors[0], factors[1]}};
  }
  if (!IsReduction(sum, Reduction::kSum)) return std::nullopt;
  Element at = Open(element, inner)[0];
  double gain = 1;
  for (int step = 0; step < kMaxPath && IsOpen(at); ++step) {
    std::optional<Element> next = Behind(at);
    if (!next) next = BehindScale(at, gain);
    if (!next && IsPrecisionCast(region_, node(at))) next = Operand(at, 0);
    if (next) {
      at = *std::move(next);
    } else if (node(at).Is(Fn::kMul)) {
      return Summand{{Operand(at, 0), Operand(at, 1)}, gain};
    } else {
      break;
    }
  }
  return std::nullopt;
}

std::optional<Axes> Explorer::AxesOf(const Element& element) const {
  std::optional<Source> source = SliceOf(element);
  if (!source || !source->cuts.empty()) return std::nullopt;
  return std::move(source->axes);
}

std::optional<Source> Explorer::SliceOf(const Element& element) const {
  const Shape& shape = region_.type(element.value).shape;
  Source source{element.value};
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    const Affine& along = element.index[axis];
    std::optional<Vars> digits = space_.Digits(along, shape[axis]);
    if (!digits) {
      int64_t step = 0;
      Vars used;
      for (const auto& [var, own] : along.steps) {
        used.push_back(var);
        if (own.is_constant()) step = std::gcd(step, own.offset());
      }
      step = std::max<int64_t>(step, 1);
      Affine place{0, along.steps};
      for (auto& [var, own] : place.steps)
        own = DivideExactly(own, step).value_or(0);
      digits = space_.Digits(place, space_.Extent(used));
      source.cuts.push_back({axis, along.offset, space_.Extent(used), step});
    }
    if (!digits || (SetOf(*digits) & source.vars()) != 0) return std::nullopt;
    source.axes.push_back(*digits);
  }
  return source;
}

std::optional<Source> Explorer::Trace(const Element& element, Scales scales,
                                      Cuts cuts) {
  const DType wanted = region_.type(element.value).dtype;
  std::vector<std::pair<Element, double>> stops = {{element, 1}};
  Element at = element;
  double scale = 1;
  for (int step = 0; step < kMaxPath && IsOpen(at); ++step) {
    const Node& producer = node(at);
    // A value that was rounded on its way is not one that was not.
    const bool rounds =
        IsHalf(producer.types[0].dtype) && producer.types[0].dtype != wanted;
    std::optional<Element> next = Behind(at);
    if (!next && scales == Scales::kCollect) next = BehindScale(at, scale);
    if (!next && IsPrecisionCast(region_, producer) && !rounds)
      next = Operand(at, 0);
    if (!next) break;
    at = *std::move(next);
    const DType dtype = region_.type(at.value).dtype;
    if (dtype == wanted || (wanted == DType::kF32 && IsHalf(dtype)))
      stops.emplace_back(at, scale);
  }
  // The earliest of those without repeats, and if possible a whole one.
  const auto rank = [](const Source& source) {
    return std::pair(std::popcount(source.vars()), !source.cuts.empty());
  };
  std::optional<Source> best;
  for (auto stop = stops.rbegin(); stop != stops.rend(); ++stop) {
    std::optional<Source> source = SliceOf(stop->first);
    if (!source || (cuts == Cuts::kRefuse && !source->cuts.empty())) continue;
    source->scale = stop->second;
    if (!best || rank(*source) < rank(*best)) best = std::move(source);
  }
  return best;
}

}  // namespace graft::recognition

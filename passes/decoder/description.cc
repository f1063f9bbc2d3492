#include "graft/passes/decoder/description.h"

#include <algorithm>
#include <deque>

#include "graft/passes/decoder/binding.h"

namespace graft::dependence {
namespace {

using Kind = Factor::Kind;

// The case as a tensor sees it that may lack either token.
Case Projected(const Description& tensor, Case where) {
  for (const int slot : {0, 1}) {
    if (tensor.Tokens(slot) != nullptr) continue;
    where.places[slot] = Place::kLive;
    where.order = 0;
  }
  return where;
}

// Joins neighbouring plain factors of constant extent, so that equal axes have
// equal factors.
template <class Factors>
Factors Coalesced(const Factors& factors) {
  const auto joins = [](const Factor& factor) {
    return factor.is_plain() && factor.extent.is_constant();
  };
  Factors result;
  for (const Factor& factor : factors) {
    if (result.empty() || !joins(factor) || !joins(result.back())) {
      result.push_back(factor);
    } else {
      result.back().kind = std::max(result.back().kind, factor.kind);
      result.back().extent = result.back().extent * factor.extent;
    }
  }
  return result;
}

std::optional<Layout> Regrouped(const Layout& layout, const Shape& shape) {
  std::deque<Factor> rest;
  for (const Axis& axis : layout)
    rest.insert(rest.end(), axis.begin(), axis.end());
  rest = Coalesced(rest);
  Layout result;
  for (Dim wanted : shape) {
    Axis& axis = result.emplace_back();
    while (wanted != 1) {
      if (rest.empty()) return std::nullopt;
      Factor& next = rest.front();
      if (const std::optional<Dim> left = DivideExactly(wanted, next.extent)) {
        wanted = *left;
        axis.push_back(next);
        rest.pop_front();
        continue;
      }
      const std::optional<Dim> kept = DivideExactly(next.extent, wanted);
      if (!kept || !next.is_plain()) return std::nullopt;
      axis.push_back({next.kind, std::exchange(wanted, 1)});
      next.extent = *kept;
    }
  }
  return rest.empty() ? std::optional(result) : std::nullopt;
}

bool Repeats(const Axis& axis) {
  return std::ranges::all_of(
      axis, [](const Factor& factor) { return factor.kind == Kind::kRepeats; });
}

// Builds the layout of a broadcast, one axis after another.
class Aligner {
 public:
  Aligner(const Frame& frame, std::span<Description> operands)
      : frame_(frame), operands_(operands) {}

  Axis Merge(size_t axis) {
    std::vector<Description*> varying;
    Axis merged;
    for (Description& operand : operands_) {
      const Axis& own = operand.layout[axis];
      if (!Repeats(own)) varying.push_back(&operand);
      if (Repeats(merged) && !own.empty()) merged = own;
    }
    if (varying.empty()) return merged;
    const auto fits = [&](const Description* operand) {
      return std::ranges::equal(operand->layout[axis], merged, {},
                                &Factor::extent, &Factor::extent);
    };
    if (!std::ranges::all_of(varying, fits)) {
      for (Description* operand : varying) frame_.Blur(*operand, axis);
      return PlainAxis(ExtentOf(merged));
    }
    for (size_t i = 0; i < merged.size(); ++i)
      merged[i] = MergeFactor(varying, axis, i);
    return merged;
  }

 private:
  Factor MergeFactor(const std::vector<Description*>& varying, size_t axis,
                     size_t index) {
    Factor merged = varying[0]->layout[axis][index];
    bool agree = true;
    for (const Description* operand : varying) {
      const Factor& own = operand->layout[axis][index];
      if (merged.kind == Kind::kRepeats) merged = own;
      agree &= own.kind == Kind::kRepeats ||
               (own.kind == merged.kind && own.start == merged.start &&
                own.end == merged.end && own.unknown == merged.unknown);
    }
    if (!agree || (merged.kind == Kind::kRows && has_rows_) ||
        (merged.kind == Kind::kTokens && tokens_ == 2)) {
      for (Description* operand : varying) frame_.Blur(*operand, axis, index);
      return {Kind::kPlain, merged.extent};
    }
    has_rows_ |= merged.kind == Kind::kRows;
    if (merged.kind != Kind::kTokens) return merged;
    merged.slot = tokens_++;
    for (Description* operand : varying) {
      const Factor& own = operand->layout[axis][index];
      if (own.kind == Kind::kTokens && own.slot != merged.slot)
        operand->SwapSlots();
    }
    return merged;
  }

  const Frame& frame_;
  std::span<Description> operands_;
  bool has_rows_ = false;
  int tokens_ = 0;
};

}  // namespace

Axis PlainAxis(const Dim& extent, Kind kind) {
  return extent == 1 ? Axis() : Axis{{kind, extent}};
}

Dim ExtentOf(const Axis& axis) {
  Dim extent = 1;
  for (const Factor& factor : axis) extent = extent * factor.extent;
  return extent;
}

const Factor* Description::Tokens(int slot) const {
  for (const Axis& axis : layout) {
    for (const Factor& factor : axis) {
      if (factor.kind == Kind::kTokens && factor.slot == slot) return &factor;
    }
  }
  return nullptr;
}

bool Description::HasRows() const {
  return std::ranges::any_of(layout, [](const Axis& axis) {
    return std::ranges::count(axis, Kind::kRows, &Factor::kind) > 0;
  });
}

void Description::SwapSlots() {
  for (Axis& axis : layout) {
    for (Factor& factor : axis) factor.slot = 1 - factor.slot;
  }
  const std::map<std::string, Dim> swap = {{PositionSymbol(0), Position(1)},
                                           {PositionSymbol(1), Position(0)}};
  const auto before = std::exchange(elements, {});
  for (int i = 0; i < Case::kCount; ++i) {
    if (const std::optional<Element>& element = before[i])
      elements[Case::Numbered(i).Swapped().number()] =
          element->Substitute(swap);
  }
}

Dim Frame::Exact(const Dim& size) const {
  if (size.is_constant()) return size;
  const Dim columns = Dim::Symbol(kLength) + (padded ? Dim::Symbol(kPad) : 0);
  const Dim simple = size.Simplify(ranges).Substitute(request_sizes);
  if (added == 1)
    return simple.Substitute({{kPastSymbol, columns - 1}, {kNewSymbol, 1}});
  return simple.Substitute({{kNewSymbol, columns - Dim::Symbol(kPastSymbol)}});
}

Dim Frame::Column(int slot) const {
  return Position(slot) + (padded ? Dim::Symbol(kPad) : 0);
}

Dim Frame::IndexOn(const Factor& factor) const {
  return factor.kind == Kind::kRows ? Dim::Symbol(kRow)
                                    : Column(factor.slot) - Exact(factor.start);
}

Factor Frame::TokenFactor(const Dim& start, const Dim& extent) const {
  return {Kind::kTokens, extent, start,
          ProveLessEqual(start + extent, total, ranges) ? Factor::End::kNothing
                                                        : Factor::End::kRoom};
}

std::optional<Axis> Frame::GuessAxis(const Dim& extent) const {
  if (extent == 1) return Axis();
  if (extent == added) return Axis{TokenFactor(past, extent)};
  if (extent == total || (room > 0 && extent == room))
    return Axis{TokenFactor(0, extent)};
  if (extent == rows) return Axis{{Kind::kRows, rows}};
  for (const Dim& tokens : {added, total}) {
    if (extent == rows * tokens)
      return Axis{{Kind::kRows, rows}, TokenFactor(total - tokens, tokens)};
  }
  return std::nullopt;
}

std::vector<Case> Frame::Cases(const Description& tensor) const {
  const std::array tokens = {tensor.Tokens(0), tensor.Tokens(1)};
  const auto has = [&](const Factor* factor, Place place) {
    if (place == Place::kLive) return true;
    return factor != nullptr &&
           (place == Place::kPadding ? padded
                                     : factor->end != Factor::End::kNothing);
  };
  std::vector<Case> cases;
  for (int i = 0; i < Case::kCount; ++i) {
    const Case where = Case::Numbered(i);
    if (has(tokens[0], where.places[0]) && has(tokens[1], where.places[1]) &&
        (where.order == 0 || (tokens[0] != nullptr && tokens[1] != nullptr)))
      cases.push_back(where);
  }
  return cases;
}

Element Frame::At(const Description& tensor, Case where) const {
  if (const auto& element = tensor.elements[Projected(tensor, where).number()])
    return *element;
  Element unknown{.magnitude = Magnitude::Any()};
  AddTokenInfluences(unknown);
  unknown.influences.Add(Influence::kOtherRows, node);
  return unknown;
}

Description Frame::Describe(
    Layout layout, const std::function<Element(const Case&)>& element) const {
  Description result{std::move(layout)};
  for (const Case& where : Cases(result))
    result.elements[where.number()] = element(where);
  return result;
}

void Frame::AddTokenInfluences(Element& element) const {
  element = element.Inexact(node);
  element.influences.Add(Influence::kSplit, node);
  element.influences.Add(Influence::kLater, node);
  if (padded) element.influences.Add(Influence::kPadding, node);
}

void Frame::Blur(Description& tensor, size_t axis, size_t factor) const {
  const Factor lost = tensor.layout[axis][factor];
  if (lost.is_plain()) return;
  Layout layout = tensor.layout;
  layout[axis][factor] = {Kind::kPlain, lost.extent};
  const std::vector<Case> cases = Cases(tensor);
  Element all = At(tensor, cases[0]);
  for (const Case& where : cases) all = Either(all, At(tensor, where), node);
  tensor = Describe(std::move(layout), [&](const Case& where) {
    if (all.number) return all;
    if (lost.kind == Kind::kTokens) {
      Element element = all;
      AddTokenInfluences(element);
      return element;
    }
    // Rows without padding have their positions and their length in common.
    Element element = padded ? all : At(tensor, where);
    if (!padded && element.exact() &&
        (element.number || !element.integer->Uses(kRow)))
      return element;
    element = element.Inexact(node);
    element.influences.Add(Influence::kOtherRows, node);
    return element;
  });
}

void Frame::Blur(Description& tensor, size_t axis) const {
  for (size_t i = 0; i < tensor.layout[axis].size(); ++i) Blur(tensor, axis, i);
  tensor.layout[axis] = PlainAxis(ExtentOf(tensor.layout[axis]));
}

Layout Frame::Align(std::span<Description> operands) const {
  size_t rank = 0;
  for (const Description& operand : operands)
    rank = std::max(rank, operand.layout.size());
  for (Description& operand : operands) {
    operand.layout.insert(operand.layout.begin(), rank - operand.layout.size(),
                          Axis());
  }
  Aligner aligner(*this, operands);
  Layout layout;
  for (size_t axis = 0; axis < rank; ++axis)
    layout.push_back(aligner.Merge(axis));
  return layout;
}

Description Frame::Reshaped(Description tensor, const Shape& shape) const {
  if (std::optional<Layout> layout = Regrouped(tensor.layout, shape)) {
    tensor.layout = *std::move(layout);
    return tensor;
  }
  // Rows that lead both shapes stay whole, whatever becomes of the rest.
  const bool led = !tensor.layout.empty() && !tensor.layout[0].empty() &&
                   tensor.layout[0][0].kind == Kind::kRows && !shape.empty();
  const std::optional<Dim> rest =
      led ? DivideExactly(shape[0], rows) : std::nullopt;
  for (size_t axis = 0; axis < tensor.layout.size(); ++axis) {
    for (size_t i = rest && axis == 0 ? 1 : 0; i < tensor.layout[axis].size();
         ++i)
      Blur(tensor, axis, i);
  }
  tensor.layout.clear();
  for (const Dim& extent : shape) tensor.layout.push_back(PlainAxis(extent));
  if (rest) {
    Axis& first = tensor.layout[0] = PlainAxis(*rest);
    first.insert(first.begin(), {Kind::kRows, rows});
  }
  return tensor;
}

}  // namespace graft::dependence

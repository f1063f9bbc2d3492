#include <algorithm>

#include "graft/passes/decoder/rules.h"

namespace graft::dependence {
namespace {

const Factor* OnlyTokens(const Axis& axis) {
  return axis.size() == 1 && axis[0].kind == Factor::Kind::kTokens ? axis.data()
                                                                   : nullptr;
}

bool IsUniform(const Axis& axis) {
  return std::ranges::all_of(axis, [](const Factor& factor) {
    return factor.kind == Factor::Kind::kRepeats;
  });
}

// Puts rows or tokens on a plain axis, if its extent suggests some and the
// tensor has room for them.
bool Adopt(const Frame& frame, Description& x, size_t axis) {
  const Dim extent = ExtentOf(x.layout[axis]);
  std::optional<Axis> guess = frame.GuessAxis(extent);
  if (!guess) return false;
  const int slot = x.Tokens(0) == nullptr ? 0 : 1;
  for (Factor& factor : *guess) {
    factor.slot = slot;
    if (factor.kind == Factor::Kind::kRows ? x.HasRows()
                                           : x.Tokens(slot) != nullptr)
      return false;
  }
  Layout layout = x.layout;
  layout[axis] = *guess;
  x = frame.Describe(std::move(layout),
                     [&](const Case& where) { return frame.At(x, where); });
  return true;
}

// For an axis of rows and tokens alone.
Dim IndexAlong(const Frame& frame, const Axis& axis) {
  Dim index;
  for (const Factor& factor : axis)
    index = index * frame.Exact(factor.extent) + frame.IndexOn(factor);
  return index;
}

bool IsEverywhere(const Frame& frame, const Description& x, const Dim& value) {
  return std::ranges::all_of(frame.Cases(x), [&](const Case& where) {
    return frame.At(x, where).integer == value;
  });
}

// Which element is taken depends on `index`.
void ChargeFor(const Frame& frame, Description& x, const Dim& index) {
  for (std::optional<Element>& element : x.elements) {
    if (element && !element->exact())
      element->influences.AddOf(index, frame.node);
  }
}

// Whether the tokens start a constant number of columns before the call's, and
// an element may be counted to a later token than the one that it comes from.
bool LooksBack(const Frame& frame, const Description& x, const Factor& tokens) {
  const Dim lag = frame.past - tokens.start;
  return lag.is_constant() && lag.offset() > 0 && !frame.padded &&
         tokens.unknown == 0 && tokens.end == Factor::End::kNothing &&
         x.Tokens(1 - tokens.slot) == nullptr && !frame.At(x, {}).exact();
}

// One column of a tensor without other tokens, where that can be followed.
std::optional<Element> OneColumn(const Frame& frame, const Description& x,
                                 const Factor& tokens, const Dim& column) {
  if (x.Tokens(1 - tokens.slot) != nullptr) return std::nullopt;
  Element live = frame.At(x, {});
  const char* position = PositionSymbol(tokens.slot);
  if (column == frame.total - 1) {
    if (!live.exact()) live.influences.Add(Influence::kLater, frame.node);
    return live.Substitute({{position, Dim::Symbol(kLength) - 1}});
  }
  if (!live.exact() || frame.Cases(x).size() > 1) return std::nullopt;
  return live.Substitute({{position, frame.Exact(column)}});
}

// A factor of `axis`, which a gather reads, for each factor of `index`, if
// every element reads its own row and token.
std::optional<Layout> ReadsOwn(const Frame& frame, const Axis& axis,
                               const Description& index) {
  if (std::ranges::any_of(axis, &Factor::is_plain)) return std::nullopt;
  const auto tokens =
      std::ranges::find(axis, Factor::Kind::kTokens, &Factor::kind);
  const bool rows =
      std::ranges::count(axis, Factor::Kind::kRows, &Factor::kind) > 0;
  if (std::ranges::count(axis, Factor::Kind::kTokens, &Factor::kind) > 1 ||
      (rows && !index.HasRows()))
    return std::nullopt;
  for (const int slot : {0, 1}) {
    Axis seen = axis;
    for (Factor& factor : seen) factor.slot = slot;
    // An index outside the factor would wrap, or reach another row.
    const Factor* own = index.Tokens(slot);
    if (tokens != axis.end() &&
        (own == nullptr ||
         !ProveLessEqual(tokens->start, own->start, frame.ranges) ||
         (axis.size() > 1 &&
          !ProveLessEqual(own->start + own->extent,
                          tokens->start + tokens->extent, frame.ranges))))
      continue;
    if (!IsEverywhere(frame, index, IndexAlong(frame, seen))) continue;
    Layout layout = index.layout;
    for (Axis& each : layout) {
      for (Factor& factor : each) {
        if (tokens != axis.end() && factor.kind == Factor::Kind::kTokens &&
            factor.slot == slot) {
          factor.slot = tokens->slot;
        } else if (!rows || factor.kind != Factor::Kind::kRows) {
          factor = {Factor::Kind::kRepeats, factor.extent};
        }
      }
    }
    return layout;
  }
  return std::nullopt;
}

// Adds the rows and tokens of `from` to a layout of the same extents, unless
// it has some in their place.
bool Overlay(Layout& layout, const Layout& from) {
  Layout result = layout;
  for (size_t axis = 0; axis < from.size(); ++axis) {
    for (size_t i = 0; i < from[axis].size(); ++i) {
      if (from[axis][i].is_plain()) continue;
      if (!result[axis][i].is_plain()) return false;
      result[axis][i] = from[axis][i];
    }
  }
  layout = std::move(result);
  return true;
}

// The columns of each part, if the parts follow each other along the tokens.
std::optional<std::vector<Factor>> Columns(const Frame& frame,
                                           std::span<const Description> parts,
                                           int64_t axis) {
  const auto has_tokens = [&](const Description& part) {
    return OnlyTokens(part.layout[axis]) != nullptr;
  };
  if (std::ranges::none_of(parts, has_tokens)) return std::nullopt;
  Dim next = has_tokens(parts[0]) ? parts[0].layout[axis][0].start : 0;
  std::vector<Factor> columns;
  for (const Description& part : parts) {
    const Axis& own = part.layout[axis];
    Factor& range =
        columns.emplace_back(frame.TokenFactor(next, ExtentOf(own)));
    if (has_tokens(part)) {
      if (own[0].start != next || own[0].unknown > 0 ||
          own[0].end != Factor::End::kNothing)
        return std::nullopt;
    } else if (next == frame.total && range.extent.is_constant() &&
               std::ranges::all_of(own, &Factor::is_plain)) {
      range.end = Factor::End::kExtra;
    } else if (!IsUniform(own) || range.end != Factor::End::kNothing) {
      return std::nullopt;
    }
    next = next + range.extent;
  }
  return columns;
}

// Whether a part in these columns can have elements in a case.
bool Reaches(const Frame& frame, const Factor& columns, int slot,
             const Factor* other, const Case& where) {
  if ((where.places[slot] == Place::kSpare) !=
      (columns.end == Factor::End::kExtra))
    return false;
  const bool before =
      other != nullptr && ProveLessEqual(columns.start + columns.extent,
                                         other->start, frame.ranges);
  return !before || where.places != Case().places ||
         where.order == (slot == 0 ? -1 : 1);
}

Description JoinColumns(const Frame& frame, std::vector<Description> parts,
                        const std::vector<Factor>& columns, int64_t axis,
                        Seam seam) {
  Factor joined = columns.back();
  joined.extent = joined.start + joined.extent - columns[0].start;
  joined.start = columns[0].start;
  for (Description& part : parts) {
    Axis& own = part.layout[axis];
    const Factor* tokens = OnlyTokens(own);
    if (tokens != nullptr) joined.slot = tokens->slot;
    own = tokens != nullptr ? Axis{joined} : Axis();
  }
  const Description result{frame.Align(parts)};
  const Factor* tokens = OnlyTokens(result.layout[axis]);
  return frame.Describe(result.layout, [&](const Case& where) {
    std::optional<Element> element;
    bool mixed = false;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (tokens != nullptr && !Reaches(frame, columns[i], tokens->slot,
                                        result.Tokens(1 - tokens->slot), where))
        continue;
      const Element own = frame.At(parts[i], where);
      mixed |= element && !element->SameAs(own);
      element = element ? Either(*element, own, frame.node) : own;
    }
    if (!element) return frame.At({}, {});
    if (mixed && seam == Seam::kOther) frame.AddTokenInfluences(*element);
    if (mixed && seam == Seam::kBeforeWrite)
      element->influences.Add(Influence::kUnwritten, frame.node);
    return *element;
  });
}

// Whether a scatter puts each new token's update in that token's column.
bool WritesNewColumns(const Frame& frame, std::span<const Description> operands,
                      const Scatter& op) {
  const Factor* room = OnlyTokens(operands[0].layout[op.axis]);
  const Description& indices = operands[1];
  if (op.kind != ScatterKind::kReplace || room == nullptr || room->start != 0)
    return false;
  if (frame.added == 1 && indices.layout[op.axis].empty())
    return IsEverywhere(frame, indices, frame.Exact(frame.past));
  const auto is_new = [&](const Description& operand) {
    const Factor* tokens = OnlyTokens(operand.layout[op.axis]);
    return tokens != nullptr && tokens->start == frame.past &&
           tokens->extent == frame.added;
  };
  return is_new(indices) && is_new(operands[2]) &&
         IsEverywhere(frame, indices,
                      frame.Column(indices.layout[op.axis][0].slot));
}

}  // namespace

Description OfIota(const Frame& frame, const Dim& length) {
  const std::optional<Axis> axis = frame.GuessAxis(length);
  return frame.Describe({axis.value_or(PlainAxis(length))}, [&](const Case&) {
    if (axis) return Element::Integer(IndexAlong(frame, *axis));
    Element element;
    element.influences.AddOf(frame.Exact(length), frame.node);
    return element;
  });
}

Description OfBroadcast(const Frame& frame, Description x, const Shape& shape) {
  x.layout.insert(x.layout.begin(), shape.size() - x.layout.size(), Axis());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (!x.layout[axis].empty()) continue;
    x.layout[axis] = PlainAxis(shape[axis], Factor::Kind::kRepeats);
    if (!shape[axis].is_constant()) Adopt(frame, x, axis);
  }
  return x;
}

Description OfSlice(const Frame& frame, Description x, const Slice& op) {
  const Axis axis = x.layout[op.axis];
  if (op.start == 0 && op.step == 1 && op.length == ExtentOf(axis)) return x;
  Layout layout = x.layout;
  if (IsUniform(axis)) {
    x.layout[op.axis] = PlainAxis(op.length, Factor::Kind::kRepeats);
    return x;
  }
  if (const Factor* tokens = OnlyTokens(axis); tokens && op.step == 1) {
    const Dim skipped = op.start.Simplify(frame.ranges);
    Dim start = tokens->start + skipped;
    // A tap of a short convolution.
    if (op.length == frame.added && op.length != 1 && skipped.is_constant() &&
        LooksBack(frame, x, *tokens))
      start = frame.past;
    if (op.length != 1) {
      layout[op.axis] = {frame.TokenFactor(start, op.length)};
      layout[op.axis][0].slot = tokens->slot;
      layout[op.axis][0].unknown = std::max<int64_t>(
          tokens->unknown -
              std::max<int64_t>(skipped.Bounds(frame.ranges).min, 0),
          0);
      return frame.Describe(
          layout, [&](const Case& where) { return frame.At(x, where); });
    }
    if (const std::optional<Element> one =
            OneColumn(frame, x, *tokens, start)) {
      layout[op.axis] = {};
      return frame.Describe(layout, [&](const Case&) { return *one; });
    }
  }
  // What is left is a table, of which each element reads one entry.
  frame.Blur(x, op.axis);
  x.layout[op.axis] = PlainAxis(op.length);
  if (!op.length.is_constant() && Adopt(frame, x, op.axis)) {
    ChargeFor(
        frame, x,
        frame.Exact(op.start) + IndexAlong(frame, x.layout[op.axis]) * op.step);
  } else {
    ChargeFor(frame, x, frame.Exact(op.start));
    ChargeFor(frame, x, frame.Exact(op.length));
  }
  return x;
}

Description OfGather(const Frame& frame, Description data,
                     std::vector<Description> indices, int64_t axis) {
  const Layout shared = frame.Align(indices);
  Layout middle = shared;
  for (Axis& each : middle) {
    for (Factor& factor : each)
      factor = {Factor::Kind::kRepeats, factor.extent};
  }
  std::vector<Description> operands(1);
  for (size_t i = 0; i < indices.size(); ++i) {
    Description index = frame.Describe(
        shared, [&](const Case& where) { return frame.At(indices[i], where); });
    const Axis read = data.layout[axis + i];
    const std::optional<Layout> own = ReadsOwn(frame, read, index);
    if (!read.empty() && !(own && Overlay(middle, *own))) {
      frame.Blur(data, axis + i);
      ChargeFor(frame, data, frame.Exact(ExtentOf(read)));
    } else {
      index = frame.Describe(shared, [](const Case&) { return Element(); });
    }
    index.layout.resize(shared.size() + data.layout.size() - axis -
                        indices.size());
    operands.push_back(std::move(index));
  }
  const auto first = data.layout.begin() + axis;
  data.layout.insert(data.layout.erase(first, first + std::ssize(indices)),
                     middle.begin(), middle.end());
  operands[0] = std::move(data);
  return frame.Describe(frame.Align(operands), [&](const Case& where) {
    Element element = frame.At(operands[0], where);
    for (size_t i = 1; i < operands.size() && !element.exact(); ++i) {
      element.influences.Add(
          frame.At(operands[i], where).Inexact(frame.node).influences);
    }
    return element;
  });
}

// A window counts to its last token.
std::optional<Description> OfWindows(const Frame& frame, Description data,
                                     const View& places, int64_t axis) {
  const Factor* tokens = OnlyTokens(data.layout[axis]);
  if (tokens == nullptr || !LooksBack(frame, data, *tokens))
    return std::nullopt;
  Layout windows;
  std::optional<int> along;
  Dim last = places.offset;
  for (int i = 0; i < places.rank(); ++i) {
    const Dim& stride = places.strides[i];
    windows.push_back(PlainAxis(places.shape[i]));
    if (!along && stride == 1 && !places.shape[i].is_constant()) {
      along = i;
    } else if (stride.is_constant() && stride.offset() >= 0 &&
               places.shape[i].is_constant()) {
      last = last + stride * (places.shape[i] - 1);
    } else {
      return std::nullopt;
    }
  }
  if (!along || !last.is_constant()) return std::nullopt;
  const int64_t unknown = std::max<int64_t>(-places.offset.offset(), 0);
  if (!ProveLessEqual(tokens->start + last + unknown, frame.past, frame.ranges))
    return std::nullopt;
  windows[*along] = {
      frame.TokenFactor(tokens->start + last, places.shape[*along])};
  windows[*along][0].slot = tokens->slot;
  windows[*along][0].unknown = unknown;
  Layout layout = data.layout;
  layout.insert(layout.erase(layout.begin() + axis), windows.begin(),
                windows.end());
  return frame.Describe(
      layout, [&](const Case& where) { return frame.At(data, where); });
}

Description OfConcat(const Frame& frame, std::vector<Description> parts,
                     int64_t axis, Seam seam) {
  if (parts.size() == 1) return parts[0];
  if (const auto columns = Columns(frame, parts, axis))
    return JoinColumns(frame, std::move(parts), *columns, axis, seam);
  Shape extents;
  Dim extent;
  for (Description& part : parts) {
    extent = extent + extents.emplace_back(ExtentOf(part.layout[axis]));
    frame.Blur(part, axis);
    part.layout[axis] = {};
  }
  Layout layout = frame.Align(parts);
  layout[axis] = PlainAxis(extent);
  Description result = frame.Describe(layout, [&](const Case& where) {
    Element element = frame.At(parts[0], where);
    for (const Description& part : parts)
      element = Either(element, frame.At(part, where), frame.node);
    return element;
  });
  for (const Dim& each : extents) ChargeFor(frame, result, frame.Exact(each));
  return result;
}

Description OfScatter(const Frame& frame, std::vector<Description> operands,
                      const Scatter& op, Seam seam) {
  if (seam == Seam::kCache && WritesNewColumns(frame, operands, op)) {
    operands.erase(operands.begin() + 1);
    for (Factor& factor : operands[1].layout[op.axis]) {
      const int slot = factor.slot;
      factor = operands[0].layout[op.axis][0];
      factor.slot = slot;
    }
    const Layout layout = frame.Align(operands);
    const Factor* tokens = OnlyTokens(layout[op.axis]);
    return frame.Describe(layout, [&](const Case& where) {
      Element element = frame.At(operands[0], where);
      if (tokens != nullptr && where.places[tokens->slot] == Place::kSpare)
        return element;
      element.influences.Remove(Influence::kUnwritten);
      return Either(element, frame.At(operands[1], where), frame.node);
    });
  }
  const Dim extent = ExtentOf(operands[0].layout[op.axis]);
  const Dim count = ExtentOf(operands[1].layout[op.axis]);
  for (Description& operand : operands) {
    frame.Blur(operand, op.axis);
    operand.layout[op.axis] = {};
  }
  Layout layout = frame.Align(operands);
  layout[op.axis] = PlainAxis(extent);
  return frame.Describe(layout, [&](const Case& where) {
    Element element = Either(frame.At(operands[0], where),
                             frame.At(operands[2], where), frame.node)
                          .Inexact(frame.node);
    if (op.kind != ScatterKind::kReplace &&
        (element.magnitude.low || element.magnitude.high))
      element.magnitude = Magnitude::Any();
    element.influences.Add(
        frame.At(operands[1], where).Inexact(frame.node).influences);
    element.influences.AddOf(frame.Exact(extent), frame.node);
    element.influences.AddOf(frame.Exact(count), frame.node);
    return element;
  });
}

}  // namespace graft::dependence

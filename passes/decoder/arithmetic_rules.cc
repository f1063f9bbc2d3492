#include <algorithm>
#include <limits>

#include "graft/passes/decoder/rules.h"

namespace graft::dependence {
namespace {

// A reduction over one factor of tokens. Where the tensor has another, that is
// the query, and a key that the query must not see has to be neutral.
class TokenReduction {
 public:
  TokenReduction(const Frame& frame, const Description& x, const Factor& keys,
                 Reduction kind, DType dtype)
      : frame_(frame),
        x_(x),
        keys_(keys),
        other_(1 - keys.slot),
        has_query_(x.Tokens(other_) != nullptr),
        whole_(keys.start == 0 &&
               (keys.extent == frame.room ||
                ProveLessEqual(frame.total, keys.extent, frame.ranges))),
        kind_(kind),
        dtype_(dtype),
        own_(frame.At(x, {})) {}

  Element For(const Case& result) const {
    std::vector<Case> cases = frame_.Cases(x_);
    std::erase_if(cases, [&](const Case& where) {
      return where.places[other_] != result.places[other_];
    });
    if (std::optional<Element> exact = Constant(cases)) return *exact;
    if (std::optional<Element> exact = OfLength(cases)) return *exact;
    const bool live = result.places[other_] == Place::kLive;
    Element sum = (live ? own_ : frame_.At(x_, cases[0])).Inexact(frame_.node);
    for (const Case& where : cases) {
      const Element term = frame_.At(x_, where);
      if (live && IsNeutral(term)) continue;
      sum.influences.Add(term.Inexact(frame_.node).influences);
      if (const std::optional<Influence> seen = Intrusion(where))
        sum.influences.Add(*seen, frame_.node);
      // Each case of a query that is not live has a key in it.
      if (kind_ != Reduction::kMax) {
        sum.magnitude = sum.magnitude | term.magnitude;
      } else if (live) {
        sum.magnitude = sum.magnitude | Greater(own_.magnitude, term.magnitude);
      } else {
        sum.magnitude = Greater(sum.magnitude, term.magnitude);
      }
    }
    if (!has_query_) sum.influences.Add(Influence::kLater, frame_.node);
    if (!whole_) frame_.AddTokenInfluences(sum);
    return sum;
  }

 private:
  // What a key brings in unless it is neutral.
  std::optional<Influence> Intrusion(const Case& where) const {
    const Place place = where.places[keys_.slot];
    if (place == Place::kPadding) return Influence::kPadding;
    const bool later = place == Place::kSpare
                           ? keys_.end != Factor::End::kExtra
                           : where.order == (keys_.slot == 0 ? 1 : -1);
    return later ? std::optional(Influence::kLater) : std::nullopt;
  }

  // A finite fill loses only to a key that is seen, such as the query's own.
  bool IsNeutral(const Element& term) const {
    if (kind_ == Reduction::kSum) return term.number == 0;
    if (dtype_ == DType::kBool)
      return term.number == (kind_ == Reduction::kMax ? 0 : 1);
    return kind_ == Reduction::kMax &&
           (term.number == -std::numeric_limits<double>::infinity() ||
            (term.magnitude.only_low() && !term.may_be_nan() &&
             !own_.magnitude.low));
  }

  std::optional<Element> Constant(const std::vector<Case>& cases) const {
    const Element first = frame_.At(x_, cases[0]);
    const bool same = std::ranges::all_of(cases, [&](const Case& where) {
      return frame_.At(x_, where).SameAs(first);
    });
    const bool kept =
        kind_ != Reduction::kSum || first.number == 0 || first.is_nan();
    return first.number && same && kept ? std::optional(first) : std::nullopt;
  }

  // The sum of a mask is the length, and the greatest position is one less.
  std::optional<Element> OfLength(const std::vector<Case>& cases) const {
    if (has_query_ || !own_.integer) return std::nullopt;
    const Dim length = Dim::Symbol(kLength);
    const char* position = PositionSymbol(keys_.slot);
    if (kind_ == Reduction::kSum && whole_ && own_.number &&
        SizeOf(dtype_) >= 4 &&
        std::ranges::all_of(cases, [&](const Case& where) {
          return where.places[keys_.slot] == Place::kLive ||
                 IsNeutral(frame_.At(x_, where));
        }))
      return Element::Integer(*own_.integer * length);
    if (kind_ == Reduction::kMax && cases.size() == 1 &&
        keys_.start + keys_.extent == frame_.total &&
        (!own_.integer->Uses(position) ||
         !(*own_.integer - Position(keys_.slot)).Uses(position)))
      return own_.Substitute({{position, length - 1}});
    return std::nullopt;
  }

  const Frame& frame_;
  const Description& x_;
  const Factor keys_;
  const int other_;
  const bool has_query_;
  const bool whole_;  // The keys are all the tokens so far.
  const Reduction kind_;
  const DType dtype_;
  const Element own_;  // Of the query's own key, or of any live one.
};

// The result depends on how many elements there are.
Element Counted(const Frame& frame, const Element& element, const Dim& count) {
  if (element.number == 0 || element.is_nan()) return element;
  Element result = element.Inexact(frame.node);
  result.influences.AddOf(frame.Exact(count), frame.node);
  return result;
}

// Not for kArgMax.
void ReduceFactor(const Frame& frame, Description& x, int64_t axis,
                  size_t index, Reduction kind, DType dtype) {
  if (x.layout[axis][index].kind == Factor::Kind::kRows)
    frame.Blur(x, axis, index);
  const Factor factor = x.layout[axis][index];
  Layout layout = x.layout;
  layout[axis].erase(layout[axis].begin() + index);
  const bool mean = kind == Reduction::kMean;
  if (!factor.is_plain()) {
    const TokenReduction reduction(frame, x, factor,
                                   mean ? Reduction::kSum : kind, dtype);
    x = frame.Describe(std::move(layout), [&](const Case& where) {
      const Element element = reduction.For(where);
      return mean ? Counted(frame, element, factor.extent) : element;
    });
    return;
  }
  x = frame.Describe(std::move(layout), [&](const Case& where) {
    const Element element = frame.At(x, where);
    return element.exact() && kind != Reduction::kSum
               ? element
               : Counted(frame, element, factor.extent);
  });
}

}  // namespace

Description OfElementwise(const Frame& frame, Fn fn,
                          std::vector<Description> operands, DType result) {
  std::vector<Element> elements(operands.size());
  return frame.Describe(frame.Align(operands), [&](const Case& where) {
    for (size_t i = 0; i < operands.size(); ++i)
      elements[i] = frame.At(operands[i], where);
    return Apply(fn, elements, {frame.node, result, where});
  });
}

Description OfCast(const Frame& frame, const Description& x, DType to) {
  return frame.Describe(x.layout, [&](const Case& where) {
    return Convert(frame.At(x, where), {frame.node, to, where});
  });
}

Description OfReduce(const Frame& frame, Description x, const Reduce& op,
                     DType dtype) {
  if (op.kind == Reduction::kArgMax)
    return OfWholeAxis(frame, std::move(x), op.axis, 1);
  for (size_t i = x.layout[op.axis].size(); i-- > 0;)
    ReduceFactor(frame, x, op.axis, i, op.kind, dtype);
  return x;
}

Description OfCumSum(const Frame& frame, Description x, int64_t axis) {
  const Axis along = x.layout[axis];
  if (along.size() != 1 || along[0].kind != Factor::Kind::kTokens ||
      along[0].start != 0 || x.Tokens(1 - along[0].slot) != nullptr) {
    frame.Blur(x, axis);
    return frame.Describe(x.layout, [&](const Case& where) {
      Element sum = Counted(frame, frame.At(x, where), ExtentOf(along));
      if (sum.magnitude.low || sum.magnitude.high)
        sum.magnitude = Magnitude::Any();
      return sum;
    });
  }
  const int slot = along[0].slot;
  Case padding;
  padding.places[slot] = Place::kPadding;
  const bool skips = !frame.padded || frame.At(x, padding).number == 0;
  const Element live = frame.At(x, {});
  return frame.Describe(x.layout, [&](const Case& where) {
    const Place place = where.places[slot];
    if (skips && place == Place::kPadding) return Element::Number(0);
    if (skips && place == Place::kLive && live.number && live.integer)
      return Element::Integer(*live.integer * (Position(slot) + 1));
    Element sum = Either(live, frame.At(x, where), frame.node);
    sum = sum.Inexact(frame.node);
    if (sum.magnitude.low || sum.magnitude.high)
      sum.magnitude = Magnitude::Any();
    if (!skips) sum.influences.Add(Influence::kPadding, frame.node);
    return sum;
  });
}

// As it is defined, so that one that is written out is proved alike.
Description OfSoftmax(const Frame& frame, const Description& x, int64_t axis,
                      DType dtype) {
  const Description greatest =
      OfReduce(frame, x, {Reduction::kMax, axis}, dtype);
  const Description weights = OfElementwise(
      frame, Fn::kExp, {OfElementwise(frame, Fn::kSub, {x, greatest}, dtype)},
      dtype);
  Description result = OfElementwise(
      frame, Fn::kDiv,
      {weights, OfReduce(frame, weights, {Reduction::kSum, axis}, dtype)},
      dtype);
  for (std::optional<Element>& element : result.elements) {
    if (element) element->magnitude = {};
  }
  return result;
}

// The sum of [..., m, k, 1] times [..., 1, k, n].
Description OfMatMul(const Frame& frame, Description left, Description right,
                     DType dtype) {
  left.layout.emplace_back();
  right.layout.emplace(right.layout.end() - 2);
  Description terms = OfElementwise(frame, Fn::kMul,
                                    {std::move(left), std::move(right)}, dtype);
  const int64_t depth = std::ssize(terms.layout) - 2;
  Description result =
      OfReduce(frame, std::move(terms), {Reduction::kSum, depth}, dtype);
  result.layout.erase(result.layout.begin() + depth);
  for (std::optional<Element>& element : result.elements) {
    if (element && !element->exact()) element->magnitude = {};
  }
  return result;
}

Description OfWholeAxis(const Frame& frame, Description x, int64_t axis,
                        const Dim& extent) {
  const Dim before = ExtentOf(x.layout[axis]);
  frame.Blur(x, axis);
  x.layout[axis] = PlainAxis(extent);
  return frame.Describe(x.layout, [&](const Case& where) {
    Element result{.influences =
                       frame.At(x, where).Inexact(frame.node).influences};
    result.influences.AddOf(frame.Exact(before), frame.node);
    result.influences.AddOf(frame.Exact(extent), frame.node);
    return result;
  });
}

std::vector<Description> OfRecurrence(const Frame& frame,
                                      std::vector<Description> operands) {
  const Layout state = operands[Recurrence::kState].layout;
  const Dim channels = ExtentOf(state[3]);
  for (Description& x : operands) x = OfWholeAxis(frame, x, 3, channels);
  operands[Recurrence::kState] =
      OfWholeAxis(frame, operands[Recurrence::kState], 2, 1);
  Description output =
      frame.Describe(frame.Align(operands), [&](const Case& where) {
        Element element;
        for (const Description& x : operands)
          element.influences.Add(
              frame.At(x, where).Inexact(frame.node).influences);
        if (frame.padded)
          element.influences.Add(Influence::kPadding, frame.node);
        return element;
      });
  const Axis& tokens = output.layout[2];
  const bool in_order =
      tokens.size() == 1 && tokens[0].kind == Factor::Kind::kTokens &&
      tokens[0].start == frame.past && tokens[0].extent == frame.added &&
      output.Tokens(1 - tokens[0].slot) == nullptr;
  if (!in_order) {
    for (size_t axis = 0; axis < output.layout.size(); ++axis)
      frame.Blur(output, axis);
    for (std::optional<Element>& element : output.elements) {
      if (element) frame.AddTokenInfluences(*element);
    }
  }
  return {output, frame.Describe(state, [&](const Case&) {
            return frame.At(output, {});
          })};
}

Description OfUnknown(const Frame& frame, const Shape& shape) {
  Layout layout;
  for (const Dim& extent : shape) layout.push_back(PlainAxis(extent));
  return frame.Describe(std::move(layout),
                        [&](const Case&) { return frame.At({}, {}); });
}

}  // namespace graft::dependence

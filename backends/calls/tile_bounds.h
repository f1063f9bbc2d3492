// Bounds on the scores of a tile, which prove that it has no weight, or that
// bias, mask and program only scale it. The CPU and CUDA kernels both compile
// this file. Each brings a `survey` of the call's tensors:
//
//   Bounds Elements(int tensor, const Box&): of those in the box.
//   double Products(const Box&): at least the size of any query times key.
//   Bounds Program(const TilePlace&, Bounds score): of the program's result.
#pragma once

#include "graft/backends/calls/score_bounds.h"

namespace graft::attention {

struct Span {
  int first = 0;
  int last = 0;

  Bounds bounds() const { return bounds::Between(first, last); }
};

// Indices along batch, head, query and key.
struct Box {
  Span along[4];  // NOLINT(modernize-avoid-c-arrays)

  bool single() const {
    bool one = true;
    for (const Span& span : along) one &= span.first == span.last;
    return one;
  }
  Int64 FirstOffset(const Strided& tensor) const {
    return along[0].first * tensor.batch + along[1].first * tensor.head +
           along[2].first * tensor.token + along[3].first * tensor.channel;
  }
};

struct TilePlace {
  Box box;
  Bounds position;
};

inline TilePlace PlaceOf(const Params& p, const Request& request, Span heads,
                         Span queries, Span keys) {
  return {{{{request.index, request.index}, heads, queries, keys}},
          {static_cast<double>(Position(p, request, queries.first)),
           static_cast<double>(Position(p, request, queries.last))}};
}

// The tensors that act on scores are numbered: the sides, then these.
inline constexpr int kBiasTensor = kSides;
inline constexpr int kMaskTensor = kSides + 1;
inline constexpr int kScoreTensors = kSides + 2;

inline const Strided& ScoreTensor(const Params& p, int tensor) {
  if (tensor < kSides) return p.sides[tensor].at;
  return tensor == kBiasTensor ? p.bias : p.mask;
}

// A tensor with an element for each score costs more to survey than it saves.
inline bool IsWorthASurvey(const Strided& tensor) {
  return tensor.data != nullptr &&
         (tensor.head == 0 || tensor.token == 0 || tensor.channel == 0);
}

// The part of a tensor that broadcasts to a box of scores.
inline Box PartOf(const Strided& tensor, const Box& box) {
  return {{tensor.batch != 0 ? box.along[0] : Span{},
           tensor.head != 0 ? box.along[1] : Span{},
           tensor.token != 0 ? box.along[2] : Span{},
           tensor.channel != 0 ? box.along[3] : Span{}}};
}

// The part of a side that a look-up at such indices can read.
inline Box PartOf(const Side& side, Bounds batch, Bounds head, Bounds query,
                  Bounds key) {
  const auto clamped = [](Bounds index, int last) {
    const auto clamp = [&](double i) {
      return static_cast<int>(bounds::Greater(bounds::Lesser(i, last), 0));
    };
    return Span{clamp(index.low), clamp(index.high)};
  };
  return PartOf(side.at,
                {{clamped(batch, side.last[0]), clamped(head, side.last[1]),
                  clamped(query, side.last[2]), clamped(key, side.last[3])}});
}

// The scores before causal and window apply, if no product is larger in size
// than `products`. The gain is on the product times the call's scale.
template <class Survey>
Bounds BoundScores(const Params& p, const TilePlace& at, double products,
                   Survey& survey) {
  using namespace bounds;  // NOLINT(google-build-using-namespace)
  // The excess covers the rounding of the sums, and of a fast tanh.
  double size = products * Greater(p.scale, -p.scale) * 1.01;
  const bool capped = p.softcap > 0 && size < Infinite();
  if (capped) size = Lesser(size + 1e-3, 1.01 * p.softcap);
  Bounds x = real::Rounded({-size, size, p.softcap > 0 ? 0.0 : 1.0});
  if (p.alibi.data != nullptr) {
    const Span heads = at.box.along[1];
    const Bounds ahead = whole::sub_of(at.box.along[3].bounds(), at.position);
    Bounds added = {Infinite(), -Infinite()};
    for (int head = heads.first; head <= heads.last; ++head)
      added = Hull(added, real::mul_of(ahead, Exactly(p.alibi.At(head))));
    x = real::Rounded(whole::add_of(x, added));
  }
  if (p.bias.data != nullptr)
    x = real::add_of(
        x, real::Rounded(survey.Elements(kBiasTensor, PartOf(p.bias, at.box))));
  if (p.mask.data != nullptr) {
    const Bounds mask = survey.Elements(kMaskTensor, PartOf(p.mask, at.box));
    x = select_of(Apply(kCast, kBool, kF32, mask), x,
                  real::Rounded(Exactly(p.mask_fill)));
  }
  Bounds result = survey.Program(at, {x.low, x.high, 1});
  result.gain *= x.gain;
  return result;
}

// What to multiply the products of a tile by, in place of all work on its
// scores; 0 if that does not do.
inline float PlainScale(const Params& p, Bounds scores) {
  const double scale = scores.gain * p.scale;
  return scale > 1e-20 && scale < 1e20 ? static_cast<float>(scale) : 0;
}

// The exponential of anything lower is 0 in f32.
inline constexpr double kUnderflow = -104;

// Whether scores up to `high` have no weight in a row whose greatest score is
// at least `floor`. The margin allows for another order of roundings.
inline bool IsNegligible(double high, double floor) {
  return high == -bounds::Infinite() ||
         high - kUnderflow + 1e-5 * bounds::Greater(floor, -floor) < floor;
}

// A floor for a row's greatest score, from the keys that masks usually show it:
// the first, the last, and its own by either alignment.
template <class Survey>
double BoundGreatest(const Params& p, const Request& request, int head,
                     int query, Survey& survey) {
  const KeySpan visible = VisibleKeys(p, request, query);
  double floor = -bounds::Infinite();
  for (int probe = 0; probe < 4; ++probe) {
    const Int64 wanted = probe == 0   ? Position(p, request, query)
                         : probe == 1 ? visible.begin
                         : probe == 2 ? visible.end - 1
                                      : query;
    if (wanted < visible.begin || wanted >= visible.end) continue;
    const int key = static_cast<int>(wanted);
    const TilePlace at =
        PlaceOf(p, request, {head, head}, {query, query}, {key, key});
    const Bounds score = BoundScores(p, at, survey.Products(at.box), survey);
    floor = bounds::Greater(floor, score.low);
    if (score.high > kUnderflow) break;  // No fill hides it.
  }
  return floor;
}

}  // namespace graft::attention

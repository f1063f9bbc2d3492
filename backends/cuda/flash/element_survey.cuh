// The part of a survey (see tile_bounds.h) that needs no launch of its own.
#pragma once

#include "graft/backends/calls/tile_bounds.h"
#include "graft/backends/cuda/tile/scalar.cuh"

namespace graft::cuda {

using attention::Bounds;
using attention::Box;
using attention::TilePlace;
namespace bounds = attention::bounds;

// It reads single elements. `Whole::Range` bounds larger boxes.
template <class Config, class Whole>
class ElementSurvey {
 public:
  explicit ElementSurvey(const attention::Params& p) : p_(p) {}

  Bounds Elements(int tensor, const Box& box) const {
    if (!box.single()) return whole().Range(tensor, box);
    const attention::Strided& at = ScoreTensor(p_, tensor);
    const double x =
        Config::WithElements(tensor, at.data, [&](const auto* all) {
          return static_cast<double>(Widen(all[box.FirstOffset(at)]));
        });
    return x == x ? bounds::Exactly(x) : bounds::Anything();
  }

  Bounds Program(const TilePlace& at, Bounds score) const {
    return Config::BoundProgram(p_, at, score, *this);
  }

 private:
  const Whole& whole() const { return static_cast<const Whole&>(*this); }

  const attention::Params& p_;
};

template <class Config>
struct IndexSurvey : ElementSurvey<Config, IndexSurvey<Config>> {
  using ElementSurvey<Config, IndexSurvey>::ElementSurvey;

  static Bounds Range(int, const Box&) { return bounds::Anything(); }
};

}  // namespace graft::cuda

// Finds the tiles of a block that have no weight, and those that need no bias,
// mask or program.
#pragma once

#include <vector>

#include "graft/backends/calls/program_bounds.h"
#include "graft/backends/cpu/flash/block.h"

namespace graft::cpu {

class TileSurvey {
 public:
  struct Finding {
    bool negligible = false;
    float plain_scale = 0;  // See attention::PlainScale.
  };

  // `queries` and `states` have a row for each of the block's.
  void Start(const attention::Call& call, const Block& block, Matrix queries,
             const SoftmaxState* states);
  Finding Examine(const KeyTiles::Tile& tile);

  // As tile_bounds.h asks.
  attention::Bounds Elements(int tensor, const attention::Box& box);
  double Products(const attention::Box& box);
  attention::Bounds Program(const attention::TilePlace& at,
                            attention::Bounds score);

 private:
  attention::Bounds Term(const ScoreTerm& term, const attention::TilePlace& at,
                         attention::Bounds score);
  bool Outweighed(double high);

  const attention::Call* call_ = nullptr;
  Block block_;
  Matrix queries_;
  const SoftmaxState* states_ = nullptr;
  // These two are NaN until they are needed.
  double query_norm_ = 0;
  std::array<double, kBlockRows> floors_ = {};
  std::vector<attention::Bounds> terms_;
  Scratch row_;
};

}  // namespace graft::cpu

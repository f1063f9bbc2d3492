#include "graft/backends/cpu/flash/survey.h"

#include <cmath>

#include "graft/backends/cpu/vector/row_tile.h"

namespace graft::cpu {
namespace {

using attention::Bounds;
using attention::Box;
using attention::Span;
using attention::TilePlace;
namespace bounds = attention::bounds;

constexpr double kNotYet = std::numeric_limits<double>::quiet_NaN();
// With fewer rows, the norm of a key costs about as much as its scores.
constexpr int kLeastRowsForNorms = 8;
// A look-up that can reach more elements is not bounded.
constexpr int64_t kMostSurveyed = int64_t{kBlockRows} * kTile;

// These loops keep a sum for each lane, so that the compiler can use vectors.
using LaneFloats = std::array<float, kLanes>;

// Infinite for NaN. The row is padded with zeros.
double Norm(const float* row, int width) {
  LaneFloats squares = {};
  for (int first = 0; first < width; first += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      squares[i] += row[first + i] * row[first + i];
  }
  // The excess stands for squares that underflow.
  double sum = 1e-30;
  for (const float part : squares) sum += part;
  return std::isnan(sum) ? bounds::Infinite() : std::sqrt(sum);
}

// It overwrites the row's padding.
Bounds Extremes(float* row, int count) {
  std::fill(row + count, row + Padded(count), row[0]);
  LaneFloats least;
  least.fill(row[0]);
  LaneFloats greatest = least;
  std::array<int, kLanes> nan = {};
  for (int first = 0; first < count; first += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      const float x = row[first + i];
      least[i] = x < least[i] ? x : least[i];
      greatest[i] = x > greatest[i] ? x : greatest[i];
      nan[i] |= static_cast<int>(std::isnan(x));
    }
  }
  if (std::ranges::max(nan) != 0) return bounds::Anything();
  return {std::ranges::min(least), std::ranges::max(greatest)};
}

int SizeOfSpan(Span span) { return span.last - span.first + 1; }

}  // namespace

void TileSurvey::Start(const attention::Call& call, const Block& block,
                       Matrix queries, const SoftmaxState* states) {
  call_ = &call;
  block_ = block;
  queries_ = queries;
  states_ = states;
  query_norm_ = kNotYet;
  floors_.fill(kNotYet);
}

Bounds TileSurvey::Elements(int tensor, const Box& box) {
  const attention::Strided& at = ScoreTensor(call_->params, tensor);
  const DType dtype = *ScoreTensorType(*call_, tensor);
  const auto& [batches, heads, queries, keys] = box.along;
  const int count = SizeOfSpan(keys);
  const double rows =
      static_cast<double>(SizeOfSpan(heads)) * SizeOfSpan(queries);
  if (dtype == DType::kF64 || batches.first != batches.last ||
      rows * count > kMostSurveyed || (!IsWorthASurvey(at) && !box.single()))
    return bounds::Anything();
  float* row = row_.Take(1, count).data;
  Bounds all = {bounds::Infinite(), -bounds::Infinite()};
  for (int head = 0; head < SizeOfSpan(heads); ++head) {
    for (int query = 0; query < SizeOfSpan(queries); ++query) {
      const int64_t offset =
          box.FirstOffset(at) + head * at.head + query * at.token;
      Widen(dtype, Address(at, dtype, offset), at.channel, count, row);
      all = bounds::Hull(all, Extremes(row, count));
    }
  }
  // Floats hold only so large integers exactly.
  return IsFloat(dtype) ? all : bounds::whole::Within(all, 0x1p24);
}

double TileSurvey::Products(const Box& box) {
  const attention::Params& p = call_->params;
  const int width = call_->head_dim;
  if (block_.rows < kLeastRowsForNorms && !box.single())
    return bounds::Infinite();
  float* row = row_.Take(1, width).data;
  std::fill(row, row + Padded(width), 0);
  if (std::isnan(query_norm_)) {
    query_norm_ = 0;
    for (int i = 0; i < block_.rows; ++i)
      query_norm_ = std::max(query_norm_, Norm(queries_[i], width));
  }
  double key_norm = 0;
  for (int key = box.along[3].first; key <= box.along[3].last; ++key) {
    Widen(call_->cache_dtype,
          Address(p.key, call_->cache_dtype,
                  CacheOffset(p, p.key, block_.request, block_.kv_head, key)),
          p.key.channel, width, row);
    key_norm = std::max(key_norm, Norm(row, width));
  }
  return query_norm_ * key_norm;
}

Bounds TileSurvey::Term(const ScoreTerm& term, const TilePlace& at,
                        Bounds score) {
  const bounds::Type type = attention::BoundsType(term.type);
  const auto cast = [&](Bounds x) {
    return bounds::Apply(bounds::kCast, type, bounds::kI64, x);
  };
  std::array<Bounds, 4> of;
  for (size_t i = 0; i < term.of.size(); ++i) of[i] = terms_[term.of[i]];
  switch (term.kind) {
    case TermKind::kScore:
      return score;
    case TermKind::kPosition:
      return cast(at.position);
    case TermKind::kConstant:
      return cast(bounds::Exactly(attention::ValueOf(term)));
    case TermKind::kSide: {
      const attention::Side& side = call_->params.sides[term.side];
      return bounds::Apply(
          bounds::kCast, type, bounds::kF32,
          Elements(static_cast<int>(term.side),
                   term.of.empty() ? PartOf(side.at, at.box)
                                   : PartOf(side, of[0], of[1], of[2], of[3])));
    }
    case TermKind::kCast:
    case TermKind::kApply:
      return bounds::Apply(
          attention::BoundsOperation(term), type,
          attention::BoundsType(call_->program[term.of.back()].type), of[0],
          of[1], of[2]);
    case TermKind::kBatch:
    case TermKind::kHead:
    case TermKind::kQuery:
    case TermKind::kKey:
      break;
  }
  return at.box.along[attention::AxisOf(term.kind)].bounds();
}

Bounds TileSurvey::Program(const TilePlace& at, Bounds score) {
  terms_.clear();
  for (const ScoreTerm& term : call_->program)
    terms_.push_back(Term(term, at, score));
  return terms_.empty() ? score : terms_.back();
}

// Whether every row has a score beside which those up to `high` have no weight.
bool TileSurvey::Outweighed(double high) {
  const attention::Params& p = call_->params;
  for (int row = 0; row < block_.rows; ++row) {
    if (attention::IsNegligible(high, states_[row].greatest)) continue;
    if (std::isnan(floors_[row]))
      floors_[row] = BoundGreatest(p, block_.request, block_.Head(p, row),
                                   block_.Token(p, row), *this);
    if (!attention::IsNegligible(high, floors_[row])) return false;
  }
  return true;
}

TileSurvey::Finding TileSurvey::Examine(const KeyTiles::Tile& tile) {
  const attention::Params& p = call_->params;
  const int head = block_.kv_head * p.head_step;
  const Span queries = {block_.Token(p, 0), block_.Token(p, block_.rows - 1)};
  const Span keys = {tile.first, tile.first + tile.count - 1};
  // One corner, with a product of 0, tells which proof is worth trying.
  const Bounds corner = BoundScores(
      p,
      PlaceOf(p, block_.request, {head, head}, {queries.first, queries.first},
              {keys.last, keys.last}),
      0, *this);
  const bool low = corner.high < attention::kUnderflow;
  if (!low && corner.gain == 0) return {};
  const TilePlace at =
      PlaceOf(p, block_.request, {head, head + (p.group - 1) * p.group_step},
              queries, keys);
  const Bounds scores = BoundScores(
      p, at,
      low && !std::isinf(corner.high) ? Products(at.box) : bounds::Infinite(),
      *this);
  return {low && scores.high < bounds::Infinite() && Outweighed(scores.high),
          PlainScale(p, scores)};
}

}  // namespace graft::cpu

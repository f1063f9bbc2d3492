// Arithmetic on one attention score, which kernels compile in.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "graft/ir/elementwise.h"

namespace graft {

inline constexpr int kMaxScoreTerms = 256;
inline constexpr int kMaxScoreSides = 6;

enum class TermKind : uint8_t {
  kScore,  // f32: the score so far.
  // Its indices, and its query's position among the keys; i32 or i64.
  kBatch,
  kHead,
  kQuery,
  kKey,
  kPosition,
  kConstant,  // `value`
  // An element of side tensor number `side`, converted to the term's type.
  // Without `of` the tensor broadcasts against the scores. Otherwise `of` names
  // an integer for each of its four axes, which is clamped to that axis.
  kSide,
  kCast,   // Of one term, as the op.
  kApply,  // `fn` of the terms in `of`, as the op.
};

constexpr auto EnumNames(TermKind) {
  return std::array{"score",    "batch",    "head", "query", "key",
                    "position", "constant", "side", "cast",  "apply"};
}

struct ScoreTerm {
  TermKind kind = TermKind::kScore;
  DType type = DType::kF32;  // bool, i32, i64 or f32.
  Fn fn = Fn::kAdd;
  std::vector<int64_t> of;  // Earlier terms, by number.
  double value = 0;
  int64_t side = 0;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"kind", &ScoreTerm::kind},
                      Attribute{"type", &ScoreTerm::type},
                      Attribute{"fn", &ScoreTerm::fn},
                      Attribute{"of", &ScoreTerm::of},
                      Attribute{"value", &ScoreTerm::value},
                      Attribute{"side", &ScoreTerm::side}};
  }
  bool operator==(const ScoreTerm&) const = default;
};

// The last term, an f32, is the new score; -inf hides the key. An empty program
// leaves the score as it is.
using ScoreProgram = std::vector<ScoreTerm>;

// `scores` is [batch, heads, queries, keys].
absl::Status CheckScoreProgram(const ScoreProgram& program, OperandTypes sides,
                               const Shape& scores);

}  // namespace graft

// The op that picks the next token.
#pragma once

#include "graft/ir/attribute.h"

namespace graft {

// sample(logits, temperature, top_p, top_k, seed, draw) gives an i64 token for
// each row of `logits`, which is [rows, vocabulary] of f16, bf16 or f32. The
// other operands are [rows]: two of f32, then three of i64. A last one of f32,
// min_p, may follow.
//
// NaN counts as -inf, and -inf is never picked: a row with nothing else gives
// -1. Unless the temperature is
// positive and top_k is not 1, the token is the first of the greatest logits.
// Otherwise a token weighs exp((logit - greatest) / temperature), or 1 if its
// logit is the greatest. A positive top_k keeps that many of the greatest
// logits. A top_p below 1 then keeps the fewest of the greatest that hold that
// share of their weight. Both also keep each logit that equals a kept one. Of
// those, min_p drops the tokens that weigh less than it and than 1.
//
// The token is where the running sum of the kept weights, in token order, first
// exceeds u times their total. u is the first 53 bits of Philox4x32-10, for the
// key `seed` and the counter `draw + offset`, over 2^53.
struct Sample {
  static constexpr std::string_view kName = "sample";
  static constexpr int kArity = kVariadic;
  enum Operand : uint8_t {
    kLogits,
    kTemperature,
    kTopP,
    kTopK,
    kSeed,
    kDraw,
    kMinP
  };
  Dim offset;
  // A row with NaN or +inf, as an overflow leaves them, gives -1 too.
  bool strict = false;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"offset", &Sample::offset},
                      Attribute{"strict", &Sample::strict}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

}  // namespace graft

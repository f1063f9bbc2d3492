// The explicit attention op.
#pragma once

#include <array>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "graft/ir/attribute.h"
#include "graft/ir/score_program.h"

namespace graft {

// The optional operands that follow query, key and value.
enum class AttentionInput : uint8_t {
  kBias,       // Float, rank 4, broadcasts to [batch, heads, queries, keys].
  kMask,       // Bool, likewise. True keeps the score.
  kKeyLength,  // i32 or i64, [] or [batch]: live keys. The rest is never read.
  kSinks,      // f32 [heads]: one more logit in the denominator.
  kAlibi,      // f32 [heads]: adds slope * (key - position).
  kSide,       // Rank 4, any type, for the score program. It may repeat.
  // i32 or i64 [batch, 1 or kv_heads, queries, n]: the keys that each query
  // sees. One that is listed twice counts twice, and an entry that names no
  // live key, such as -1, is skipped. Only sinks and a key length go with it.
  kKeyList,
};

constexpr auto EnumNames(AttentionInput) {
  return std::array{"bias",  "mask", "key_length", "sinks",
                    "alibi", "side", "key_list"};
}

// The KV head that query head h reads.
enum class HeadOrder : uint8_t {
  kGrouped,  // h / (heads / kv_heads)
  kTiled,    // h % kv_heads
};

constexpr auto EnumNames(HeadOrder) { return std::array{"grouped", "tiled"}; }

// The output of a row whose scores are all -inf.
enum class EmptyRow : uint8_t {
  kZero,
  kNan,
  kMean,         // The mean of the live values.
  kGuarded,      // Zero, as is any row whose softmax is NaN.
  kGuardedMean,  // The mean; any other row whose softmax is NaN is zero.
};

constexpr auto EnumNames(EmptyRow) {
  return std::array{"zero", "nan", "mean", "guarded", "guarded_mean"};
}

// query [batch, heads, queries, d], key [batch, kv_heads, keys, d] and value
// [batch, kv_heads, keys, dv] give [batch, heads, queries, dv], in at least f32
// arithmetic. With L live keys, query i of n is at position L - n + i + offset.
// Scores pass through scale, softcap, ALiBi, bias, mask, the program, then
// causal and window.
struct Attention {
  static constexpr std::string_view kName = "attention";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  std::vector<AttentionInput> inputs;
  double scale = 1;
  double softcap = 0;  // If positive, s becomes softcap * tanh(s / softcap).
  // The score where the mask is false.
  double mask_fill = -std::numeric_limits<double>::infinity();
  bool causal = false;      // Hides keys after the position.
  int64_t window = 0;       // If positive, hides keys up to position - window.
  int64_t kept_prefix = 0;  // This many first keys are exempt from the window.
  Dim offset;
  ScoreProgram program;
  HeadOrder head_order = HeadOrder::kGrouped;
  EmptyRow empty_row = EmptyRow::kZero;
  // The kernel that runs the op. Planning sets it and ignores what it was.
  std::string kernel;
  // Adds a result [batch, heads, queries, 2] in at least f32: the logarithm of
  // each row's denominator, then what rounding took from it. Beside a low fill
  // that rest is all that tells rows apart. A row of -inf gives -inf and 0.
  bool log_sum_exp = false;
  // A key is its value followed by its row of the key operand, which is
  // [batch, kv_heads, keys, d - dv].
  bool latent = false;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"scale", &Attention::scale},
                      Attribute{"inputs", &Attention::inputs},
                      Attribute{"softcap", &Attention::softcap},
                      Attribute{"mask_fill", &Attention::mask_fill},
                      Attribute{"causal", &Attention::causal},
                      Attribute{"window", &Attention::window},
                      Attribute{"kept_prefix", &Attention::kept_prefix},
                      Attribute{"offset", &Attention::offset},
                      Attribute{"program", &Attention::program},
                      Attribute{"head_order", &Attention::head_order},
                      Attribute{"empty_row", &Attention::empty_row},
                      Attribute{"log_sum_exp", &Attention::log_sum_exp},
                      Attribute{"latent", &Attention::latent},
                      Attribute{"kernel", &Attention::kernel}};
  }
  // The type of the output, and the types of all results.
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
  absl::StatusOr<std::vector<Type>> InferResults(OperandTypes operands) const;

  bool averages_empty_rows() const {
    return empty_row == EmptyRow::kMean || empty_row == EmptyRow::kGuardedMean;
  }
  bool guards_nan() const {
    return empty_row == EmptyRow::kGuarded ||
           empty_row == EmptyRow::kGuardedMean;
  }

  // The entry of `operands` that is `input`, or null if the op has none.
  template <class Operands>
  auto Find(AttentionInput input, const Operands& operands) const {
    return FindOptional(inputs, input, operands);
  }
  // The entries of `operands` that are side tensors, in their order.
  template <class Operands>
  auto Sides(const Operands& operands) const {
    std::vector<std::remove_cvref_t<decltype(operands[0])>> sides;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == AttentionInput::kSide) sides.push_back(operands[3 + i]);
    }
    return sides;
  }
};

}  // namespace graft

// Quantised weights, in the one layout that kernels read.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "graft/ir/attribute.h"

namespace graft {

// What a code stands for.
enum class Codebook : uint8_t {
  kInteger,  // Itself, without a sign.
  kE2M1,     // fp4.
  kE4M3,     // fp8.
  kIq4,      // One of the 16 unevenly spaced integers of GGUF's IQ4 formats.
};

constexpr auto EnumNames(Codebook) {
  return std::array{"integer", "e2m1", "e4m3", "iq4"};
}

float ValueOfCode(Codebook codebook, uint8_t code);

// The numbers that turn codes into weights. The outer ones serve several
// groups, as the super-blocks of GGUF's K formats do.
enum class GroupInput : uint8_t {
  kScales,
  kZeros,
  kMinima,
  kOuterScales,
  kOuterMinima
};

constexpr auto EnumNames(GroupInput) {
  return std::array{"scales", "zeros", "minima", "outer_scales",
                    "outer_minima"};
}

inline constexpr size_t kGroupInputs = EnumNames(GroupInput{}).size();

// Rows lie side by side in panels, and their codes follow each other in chunks.
inline constexpr int kPanelRows = 16;
inline constexpr int kChunkCodes = 32;
// A row has this many neighbouring codes in as many bytes.
inline constexpr int kStepCodes = 4;
inline constexpr int kChunkSteps = kChunkCodes / kStepCodes;

// A code's low bits lie in a first plane, and any others in a second.
constexpr int LowBits(int bits) { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }

constexpr bool IsCodeWidth(int64_t bits) {
  return bits >= 2 && bits <= 8 && bits != 7;
}

// dequantize(codes, ...) gives matrices [..., rows, depth], each element being
//   (value - zero - zeros) * (scales * outer_scales) - minima * outer_minima
// in f32, rounded once. An input that is absent is left out.
//
// The codes are u8[..., panels, chunks, bits, width, 4], and row r is number
// r % width of panel r / width. A plane of b bits takes b lines of a chunk:
// code 4 * s + j is in byte j of its line s / (8 / b), from bit b * (s % (8 /
// b)) on. The other inputs are [..., panels, groups, width].
struct Dequantize {
  static constexpr std::string_view kName = "dequantize";
  static constexpr int kArity = kVariadic;
  static constexpr bool kHasDecomposition = true;
  Codebook codebook = Codebook::kInteger;
  int64_t rows = 0;
  int64_t depth = 0;
  // Codes that share their inputs: 16, or a multiple of 32.
  int64_t group = kChunkCodes;
  int64_t outer_group = 0;  // A multiple of `group`.
  int64_t zero = 0;
  std::vector<GroupInput> inputs;  // The operands after the codes.
  DType to = DType::kF32;
  // The format's own runtime rounds the other side of a product to 8 bits, with
  // a scale for each group, so a kernel may too.
  bool narrows = false;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"codebook", &Dequantize::codebook},
                      Attribute{"rows", &Dequantize::rows},
                      Attribute{"depth", &Dequantize::depth},
                      Attribute{"group", &Dequantize::group},
                      Attribute{"outer_group", &Dequantize::outer_group},
                      Attribute{"zero", &Dequantize::zero},
                      Attribute{"inputs", &Dequantize::inputs},
                      Attribute{"to", &Dequantize::to},
                      Attribute{"narrows", &Dequantize::narrows}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;

  // The codes that one number of this input serves.
  int64_t SpanOf(GroupInput input) const {
    return input >= GroupInput::kOuterScales ? outer_group : group;
  }
  // Its entry of `operands`; null if the op has none.
  template <class Operands>
  auto Find(GroupInput input, Operands& operands) const
      -> decltype(&operands[0]) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == input) return &operands[1 + i];
    }
    return nullptr;
  }
};

// The axes of the codes after the leading ones.
inline constexpr int kCodeAxes = 5;

}  // namespace graft

#include "graft/frontends/quantised/ggml_blocks.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "graft/frontends/quantised/panels.h"
#include "graft/ir/storage.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::quantised {
namespace {

using enum GroupInput;
using Bytes = const uint8_t*;

float HalfAt(Bytes bytes) {
  Float16 half;
  std::memcpy(&half, bytes, sizeof(half));
  return static_cast<float>(half);
}

// Fills bits kFrom and up of `count` codes, the lower ones first. Each run of
// kRun bytes has kRun codes in its lowest kBits bits, the next above, and so
// on.
template <int kBits, int kRun, int kFrom = 0>
void Deal(Bytes from, int count, uint8_t* codes) {
  constexpr uint64_t kMask = 0x0101010101010101U * ((1U << kBits) - 1);
  for (const uint8_t* end = codes + count; codes < end; from += kRun) {
    for (int shift = 0; shift < 8; shift += kBits) {
      for (int i = 0; i < kRun; i += 8, codes += 8) {
        uint64_t fields = 0;
        uint64_t lower = 0;
        std::memcpy(&fields, from + i, 8);
        if (kFrom > 0) std::memcpy(&lower, codes, 8);
        fields = lower | (fields >> shift & kMask) << kFrom;
        std::memcpy(codes, &fields, 8);
      }
    }
  }
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int kBits, bool kHasMinimum>
void ReadSmall(Bytes block, const CodedRow& to) {
  to[kScales][0] = HalfAt(block);
  if (kHasMinimum) to[kMinima][0] = -HalfAt(block + 2);
  const Bytes fifth = block + (kHasMinimum ? 4 : 2);
  Deal<4, 16>(fifth + (kBits == 5 ? 4 : 0), 32, to.codes);
  for (int i = 0; kBits == 5 && i < 32; ++i)
    to.codes[i] |= (fifth[i / 8] >> i % 8 & 1) << 4;
}

void ReadQ8(Bytes block, const CodedRow& to) {
  to[kScales][0] = HalfAt(block);
  std::array<uint8_t, 32> codes;
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = block[2 + i] ^ 0x80;
  std::ranges::copy(codes, to.codes);
}

void ReadMxfp4(Bytes block, const CodedRow& to) {
  to[kScales][0] = std::ldexp(1.0F, block[0] - 127);
  Deal<4, 16>(block + 1, 32, to.codes);
}

void ReadQ2K(Bytes block, const CodedRow& to) {
  for (int i = 0; i < 16; ++i) {
    to[kScales][i] = static_cast<float>(block[i] & 15);
    to[kMinima][i] = static_cast<float>(block[i] >> 4);
  }
  Deal<2, 32>(block + 16, 256, to.codes);
  to[kOuterScales][0] = HalfAt(block + 80);
  to[kOuterMinima][0] = HalfAt(block + 82);
}

void ReadQ3K(Bytes block, const CodedRow& to) {
  Deal<2, 32>(block + 32, 256, to.codes);
  Deal<1, 32, 2>(block, 256, to.codes);
  for (int i = 0; i < 16; ++i) {
    const int low = block[96 + i % 8] >> i / 8 * 4 & 15;
    const int high = block[104 + i % 4] >> i / 4 * 2 & 3;
    to[kScales][i] = static_cast<float>(low + 16 * high - 32);
  }
  to[kOuterScales][0] = HalfAt(block + 108);
}

// Q4_K and Q5_K. Twelve bytes hold the scales and minima, of 6 bits each.
template <int kBits>
void ReadWithMinima(Bytes block, const CodedRow& to) {
  to[kOuterScales][0] = HalfAt(block);
  to[kOuterMinima][0] = HalfAt(block + 2);
  for (const int part : {0, 1}) {
    float* numbers = to[part == 0 ? kScales : kMinima];
    for (int i = 0; i < 4; ++i) {
      const int own = block[4 + 4 * part + i];
      numbers[i] = static_cast<float>(own % 64);
      numbers[4 + i] = static_cast<float>((own >> 6 << 4) +
                                          (block[12 + i] >> 4 * part & 15));
    }
  }
  Deal<4, 32>(block + (kBits == 5 ? 48 : 16), 256, to.codes);
  if (kBits == 5) Deal<1, 32, 4>(block + 16, 256, to.codes);
}

void ReadQ6K(Bytes block, const CodedRow& to) {
  Deal<4, 64>(block, 256, to.codes);
  Deal<2, 32, 4>(block + 128, 256, to.codes);
  for (int i = 0; i < 16; ++i)
    to[kScales][i] = static_cast<int8_t>(block[192 + i]);
  to[kOuterScales][0] = HalfAt(block + 208);
}

void ReadIq4Xs(Bytes block, const CodedRow& to) {
  to[kOuterScales][0] = HalfAt(block);
  for (int i = 0; i < 8; ++i) {
    const int low = block[4 + i / 2] >> i % 2 * 4 & 15;
    const int high = block[2 + i / 4] >> i % 4 * 2 & 3;
    to[kScales][i] = static_cast<float>(low + 16 * high - 32);
  }
  Deal<4, 16>(block + 8, 256, to.codes);
}

struct BlockFormat {
  std::string_view name;
  int64_t bytes;
  CodeFormat format;
  void (*read)(Bytes block, const CodedRow& to);

  int64_t elements() const {
    return std::max(format.group, format.outer_group);
  }
};

const std::vector<BlockFormat>& BlockFormats() {
  using Inputs = std::map<GroupInput, DType>;
  constexpr Codebook kInt = Codebook::kInteger;
  constexpr DType kHalf = DType::kF16;
  static const Inputs kPlain = {{kScales, kHalf}};
  static const Inputs kShifted = {{kScales, kHalf}, {kMinima, kHalf}};
  static const Inputs kNested = {{kScales, DType::kI8}, {kOuterScales, kHalf}};
  static const Inputs kBoth = {{kScales, DType::kI8},
                               {kMinima, DType::kI8},
                               {kOuterScales, kHalf},
                               {kOuterMinima, kHalf}};
  static const std::vector<BlockFormat> kAll = {
      {"q4_0", 18, {kInt, 4, 32, 0, 8, kPlain}, ReadSmall<4, false>},
      {"q4_1", 20, {kInt, 4, 32, 0, 0, kShifted}, ReadSmall<4, true>},
      {"q5_0", 22, {kInt, 5, 32, 0, 16, kPlain}, ReadSmall<5, false>},
      {"q5_1", 24, {kInt, 5, 32, 0, 0, kShifted}, ReadSmall<5, true>},
      {"q8_0", 34, {kInt, 8, 32, 0, 128, kPlain}, ReadQ8},
      {"q2_k", 84, {kInt, 2, 16, 256, 0, kBoth}, ReadQ2K},
      {"q3_k", 110, {kInt, 3, 16, 256, 4, kNested}, ReadQ3K},
      {"q4_k", 144, {kInt, 4, 32, 256, 0, kBoth}, ReadWithMinima<4>},
      {"q5_k", 176, {kInt, 5, 32, 256, 0, kBoth}, ReadWithMinima<5>},
      {"q6_k", 210, {kInt, 6, 16, 256, 32, kNested}, ReadQ6K},
      {"iq4_nl",
       18,
       {Codebook::kIq4, 4, 32, 0, 0, kPlain},
       ReadSmall<4, false>},
      {"iq4_xs", 136, {Codebook::kIq4, 4, 32, 256, 0, kNested}, ReadIq4Xs},
      {"mxfp4",
       17,
       {Codebook::kE2M1, 4, 32, 0, 0, {{kScales, DType::kBF16}}},
       ReadMxfp4},
  };
  return kAll;
}

absl::StatusOr<const BlockFormat*> FormatNamed(std::string_view name) {
  const std::vector<BlockFormat>& all = BlockFormats();
  const auto found = std::ranges::find(all, name, &BlockFormat::name);
  if (found != all.end()) return &*found;
  return Unimplemented(
      "the GGUF format {} is not supported; those that are: {}", Quote(name),
      Join(all, ", ",
           [](const BlockFormat& x) { return std::string(x.name); }));
}

void ReadRow(const BlockFormat& format, Bytes from, int64_t blocks,
             CodedRow to) {
  std::array<int64_t, kGroupInputs> steps = {};
  for (const auto& [input, dtype] : format.format.inputs)
    steps[static_cast<size_t>(input)] =
        format.elements() / format.format.SpanOf(input);
  for (; blocks-- > 0; from += format.bytes, to.codes += format.elements()) {
    format.read(from, to);
    for (size_t i = 0; i < kGroupInputs; ++i) to.inputs[i] += steps[i];
  }
}

}  // namespace

std::string GgmlTypeName(int64_t number) {
  static constexpr std::array kNames = {
      "f32",   "f16",   "q4_0",    "q4_1",   "",        "",      "q5_0",
      "q5_1",  "q8_0",  "q8_1",    "q2_k",   "q3_k",    "q4_k",  "q5_k",
      "q6_k",  "q8_k",  "iq2_xxs", "iq2_xs", "iq3_xxs", "iq1_s", "iq4_nl",
      "iq3_s", "iq2_s", "iq4_xs",  "i8",     "i16",     "i32",   "i64",
      "f64",   "iq1_m", "bf16",    "",       "",        "",      "tq1_0",
      "tq2_0", "",      "",        "",       "mxfp4",   "nvfp4", "q1_0",
      "q2_0"};
  return number >= 0 && number < std::ssize(kNames) && *kNames[number] != 0
             ? kNames[number]
             : std::to_string(number);
}

absl::StatusOr<int64_t> BlockedBytes(std::string_view format,
                                     const Extents& shape) {
  GRAFT_ASSIGN_OR_RETURN(const BlockFormat* blocks, FormatNamed(format));
  const Dim count = ElementCount({shape.begin(), shape.end()});
  if (shape.empty() || std::ssize(shape) > kMaxRank || !(count * 8).valid() ||
      std::ranges::min(shape) < 0 || shape.back() > kMaxSymbolValue ||
      shape.back() % blocks->elements() != 0) {
    return InvalidArgument("[{}] is not made of the blocks of {} that {} has",
                           Join(shape, ","), blocks->elements(), format);
  }
  return count.offset() / blocks->elements() * blocks->bytes;
}

absl::StatusOr<Tensor> FromBlocks(std::string_view format, const Tensor& bytes,
                                  DType dtype, const Extents& shape,
                                  bool narrows) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t needed, BlockedBytes(format, shape));
  if (bytes.byte_size() != needed) {
    return InvalidArgument("[{}] in {} takes {} bytes, not {}",
                           Join(shape, ","), format, needed, bytes.byte_size());
  }
  if (needed == 0) return Tensor(dtype, shape);
  const BlockFormat* blocks = *FormatNamed(format);
  const int64_t count = shape.back() / blocks->elements();
  const auto open = [=]() -> RowReader {
    const Tensor copy = bytes.CopyLater(DType::kU8, {needed});
    copy.data();
    return [=](std::span<const int64_t> rows, const CodedRow* to) {
      for (const int64_t row : rows)
        ReadRow(*blocks,
                static_cast<Bytes>(copy.data()) + row * count * blocks->bytes,
                count, *to++);
    };
  };
  const RowSource source{
      blocks->format, narrows,
      fmt::format("{} {} {}", bytes.identity(), format, count), nullptr, open};
  const int64_t last = std::ssize(shape) - 1;
  const auto along = [=](int64_t axis) {
    return axis == last ? std::optional(source) : std::nullopt;
  };
  return AsTensor({source.key, along}, last, dtype, shape);
}

}  // namespace graft::quantised

#include "graft/backends/cuda/product/packed_format.h"

#include <numeric>

#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// Each value, in units, plus 128, as a byte of four words.
void AddTable(ConfigText& text, Codebook codebook) {
  const bool halves = codebook == Codebook::kE2M1;
  text.AddFlags({{"HasTable", halves || codebook == Codebook::kIq4},
                 {"HalvesTable", halves}});
  for (int word = 0; word < 4; ++word) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) {
      const float value = ValueOfCode(codebook, 4 * word + i);
      bytes |= static_cast<uint32_t>(value * (halves ? 2.F : 1.F) + 128)
               << 8 * i;
    }
    text.AddFunction(fmt::format(
        "  static constexpr unsigned kTable{} = {:#x};\n", word, bytes));
  }
}

}  // namespace

PackedFormat::PackedFormat(Dequantize op, const Instruction& instruction,
                           std::span<const size_t> operands)
    : op_(std::move(op)),
      bits_(instruction.inputs[operands[0]].shape.end()[-3].offset()) {
  for (const size_t operand : operands)
    types_.push_back(instruction.inputs[operand].dtype);
}

int64_t PackedFormat::SlabBytes(int64_t depth) const {
  int64_t bytes = depth * bits_ * kPanelRows / 8;
  for (size_t i = 0; i < op_.inputs.size(); ++i) {
    const int64_t span = op_.SpanOf(op_.inputs[i]);
    const int64_t lines = span >= op_.depth ? 1 : depth / std::gcd(span, depth);
    bytes += lines * kPanelRows * SizeOf(types_[i + 1]);
  }
  return CeilDiv(bytes, 128) * 128;
}

bool PackedFormat::ScalesInHalves() const {
  if (op_.to != DType::kF16) return op_.to == DType::kBF16;
  // Others may be too small for f16.
  const auto* scales = op_.Find(GroupInput::kScales, types_);
  return scales != nullptr && *scales == DType::kF16 &&
         op_.Find(GroupInput::kOuterScales, types_) == nullptr;
}

int64_t PackedFormat::Block(int64_t most) const {
  return std::gcd(std::gcd(most, CeilDiv(op_.depth, kChunkCodes) * kChunkCodes),
                  op_.group >= op_.depth ? 0 : op_.group);
}

// Each block costs a conversion to floats, which a single chunk does not repay.
bool PackedFormat::SuitsDigits(int64_t block) const {
  return bits_ < 8 && block > kChunkCodes && Terms() == 1;
}

void PackedFormat::AddTo(ConfigText& text, const Use& use) const {
  text.AddTypes({{"Half", op_.to == DType::kF16 ? DType::kF16 : DType::kBF16}});
  text.AddIntegers({{"Bits", bits_},
                    {"Group", op_.group},
                    {"Zero", op_.zero},
                    {"Terms", Terms()},
                    {"SlabBytes", SlabBytes(use.slab_depth)},
                    {"MostHeld", use.most_held}});
  text.AddFlags({{"IsE4M3", op_.codebook == Codebook::kE4M3},
                 {"ForWarpgroups", use.warpgroups},
                 {"ForDigits", use.digits},
                 {"InBulk", use.bulk}});
  AddTable(text, op_.codebook);
  constexpr std::array kNames = {"Scales", "Zeros", "Minima", "OuterScales",
                                 "OuterMinima"};
  static_assert(kNames.size() == kGroupInputs);
  for (size_t i = 0; i < kGroupInputs; ++i) {
    const auto input = static_cast<GroupInput>(i);
    const size_t at = std::ranges::find(op_.inputs, input) - op_.inputs.begin();
    text.AddFunction(fmt::format("  using {} = {};\n", kNames[i],
                                 at == op_.inputs.size()
                                     ? "NoInput"
                                     : fmt::format("GroupNumbers<{}, {}, {}>",
                                                   DeviceType(types_[at + 1]),
                                                   op_.SpanOf(input), at + 1)));
  }
}

std::string PanelAddress(InstructionWriter& writer,
                         std::span<const size_t> operands, Coordinates leading,
                         const std::string& column) {
  leading.push_back(fmt::format("({} / {})", column, kPanelRows));
  std::string choice;
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool last = i + 1 == operands.size();
    if (!last) choice += fmt::format("operand == {} ? ", i);
    choice +=
        fmt::format("static_cast<const void*>(&{}){}",
                    writer.Input(operands[i], leading), last ? "" : " : ");
  }
  return "(" + choice + ")";
}

}  // namespace graft::cuda

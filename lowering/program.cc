#include "graft/lowering/program.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

std::vector<View> Instruction::Outputs() const {
  std::vector<View> views = {output};
  views.insert(views.end(), more_outputs.begin(), more_outputs.end());
  return views;
}

std::vector<View> Instruction::Views() const {
  std::vector<View> views = Outputs();
  views.insert(views.begin(), inputs.begin(), inputs.end());
  return views;
}

absl::Status Program::Admits(const SymbolValues& sizes) const {
  for (const auto& [name, range] : symbols) {
    const auto found = sizes.find(name);
    if (found == sizes.end())
      return InvalidArgument("no input gives the size {}", QuoteIfNeeded(name));
    if (!range.Contains(found->second)) {
      return OutOfRange("size {} is {}, outside the planned {}",
                        QuoteIfNeeded(name), found->second, range.ToString());
    }
  }
  for (const SizeCheck& check : checks) {
    if (check.non_negative.Evaluate(sizes).value_or(-1) >= 0) continue;
    SymbolValues shown = sizes;
    shown.erase(kDrawSymbol);
    shown.erase(kSeedSymbol);
    return InvalidArgument(
        "{}, with {}", check.message, Join(shown, ", ", [](const auto& size) {
          return fmt::format("{} = {}", QuoteIfNeeded(size.first), size.second);
        }));
  }
  return absl::OkStatus();
}

Instruction AttentionOfAppend(const Instruction& append) {
  const auto& fused = std::get<FusedRegion>(append.op);
  return {std::visit([](const auto& op) { return InstructionOp(op); },
                     fused.attention),
          append.label,
          {append.inputs.begin() + std::ssize(fused.region.parameters()),
           append.inputs.end()},
          append.output};
}

std::optional<Instruction> PackedCallOf(const Instruction& instruction) {
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused != nullptr &&
      std::holds_alternative<VarlenAttention>(fused->attention))
    return AttentionOfAppend(instruction);
  if (std::holds_alternative<VarlenAttention>(instruction.op))
    return instruction;
  return std::nullopt;
}

}  // namespace graft

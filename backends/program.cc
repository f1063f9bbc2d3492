#include "graft/backends/program.h"

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {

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
    return InvalidArgument(
        "{}, with {}", check.message, Join(sizes, ", ", [](const auto& size) {
          return fmt::format("{} = {}", QuoteIfNeeded(size.first), size.second);
        }));
  }
  return absl::OkStatus();
}

absl::Status IndexError(const Step& step, int64_t index, int64_t extent) {
  if (std::holds_alternative<Attention>(step.op)) {
    return InvalidArgument("{}: key_length {} is outside 0..{}", step.label,
                           index, extent);
  }
  return InvalidArgument("{}: index {} is outside an axis of {} entries",
                         step.label, index, extent);
}

}  // namespace graft

#include "graft/ir/support/text.h"

#include <absl/strings/ascii.h>
#include <spdlog/fmt/fmt.h>

#include <algorithm>

namespace graft {

std::string Quote(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (absl::ascii_iscntrl(c)) {
      quoted += fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
      continue;
    }
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += c;
  }
  return quoted + '"';
}

bool IsIdentifierChar(char c) {
  return absl::ascii_isalnum(c) || c == '_' || c == '.';
}

std::string QuoteIfNeeded(std::string_view name) {
  const bool plain = !name.empty() && !absl::ascii_isdigit(name[0]) &&
                     name[0] != '.' &&
                     std::all_of(name.begin(), name.end(), IsIdentifierChar);
  return plain ? std::string(name) : Quote(name);
}

std::string BytesText(int64_t bytes) {
  const auto count = static_cast<double>(bytes);
  if (count >= 1e9) return fmt::format("{:.1f} GB", count / 1e9);
  if (count >= 1e6) return fmt::format("{:.1f} MB", count / 1e6);
  return fmt::format("{:.1f} kB", count / 1e3);
}

}  // namespace graft

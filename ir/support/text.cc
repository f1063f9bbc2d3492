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

}  // namespace graft

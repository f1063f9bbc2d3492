// Writing a file whole that is too large to be held in memory.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include <filesystem>
#include <string_view>

namespace graft {

using Append = absl::FunctionRef<absl::Status(std::string_view)>;
using Contents = absl::FunctionRef<absl::Status(Append)>;

// As WriteFileAtomically. If `contents` fails, the file stays as it was.
absl::Status StreamFileAtomically(const std::filesystem::path& path,
                                  Contents contents,
                                  const std::filesystem::path& like = {});

}  // namespace graft

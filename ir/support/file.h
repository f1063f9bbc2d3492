// Whole-file reading and writing.
#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

namespace graft {

// A file mapped read-only; `bytes` is valid while a copy of `owner` lives.
struct MappedFile {
  std::shared_ptr<const void> owner;
  std::string_view bytes;
};

absl::StatusOr<MappedFile> MapFile(const std::filesystem::path& path);

// If `owner` is that of a MappedFile, takes these bytes of it out of the
// resident set. They can still be read.
void ReleasePages(const std::shared_ptr<const void>& owner,
                  std::string_view bytes);

// Writes the pieces in order. The file appears whole, or stays as it was.
absl::Status WriteFileAtomically(const std::filesystem::path& path,
                                 std::span<const std::string_view> pieces);

}  // namespace graft

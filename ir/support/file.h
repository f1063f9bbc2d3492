// Reading files that others may change, and writing files whole.
#pragma once

#include <absl/status/statusor.h>
#include <sys/stat.h>

#include <atomic>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace graft {

// A regular file, read in parts. What was read of it can be trusted once
// CheckUnchanged has passed.
class InputFile {
 public:
  static absl::StatusOr<std::shared_ptr<InputFile>> Open(
      const std::filesystem::path& path);
  // One that is these bytes, which must outlive what is read of it.
  static std::shared_ptr<InputFile> InMemory(std::filesystem::path name,
                                             std::string_view bytes);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile() { Close(); }

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const { return opened_.st_size; }

  // From any thread. After a failure `to` holds zeros and the check fails.
  void Read(int64_t offset, std::span<char> to) const;
  // Up to `count` bytes from `offset` on.
  std::string Text(int64_t offset, int64_t count) const;
  absl::Status CheckUnchanged() const;
  // Gives the descriptor back. Each later call opens the file by its name.
  void Close();
  // Whether `path` leads to this file, by any link.
  bool IsAt(const std::filesystem::path& path) const;

 private:
  explicit InputFile(std::filesystem::path path) : path_(std::move(path)) {}

  std::filesystem::path path_;
  std::optional<std::string_view> memory_;
  int descriptor_ = -1;
  struct stat opened_ = {};
  mutable std::atomic<int> read_error_ = 0;
};

// The files that one job reads, however many they are.
class InputFiles {
 public:
  InputFiles() = default;
  // For a job that has this one file in memory, and may open no other.
  InputFiles(const std::filesystem::path& name, std::string_view bytes)
      : only_(InputFile::InMemory(name, bytes)) {}

  bool is_in_memory() const { return only_ != nullptr; }
  absl::StatusOr<std::shared_ptr<const InputFile>> Open(
      const std::filesystem::path& path);
  absl::Status CheckUnchanged() const;
  // Refuses an output that would replace one of them.
  absl::Status CheckSpared(const std::filesystem::path& output) const;

  // `result`, unless a file has changed, which also explains any other error.
  template <class T>
  absl::StatusOr<T> Checked(absl::StatusOr<T> result) const {
    if (absl::Status status = CheckUnchanged(); !status.ok()) return status;
    return result;
  }

 private:
  std::shared_ptr<const InputFile> only_;
  std::vector<std::shared_ptr<const InputFile>> files_;
};

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// $GRAFT_CACHE_DIR, else graft under $XDG_CACHE_HOME or ~/.cache; else empty.
std::filesystem::path CacheFolder();

// Where the links that `path` ends in lead. Nothing need be there. The name of
// an open descriptor, such as /dev/stdout, leads no further than /proc.
std::filesystem::path FollowLinks(std::filesystem::path path);

// Says beforehand what would keep WriteFileAtomically from starting.
absl::Status CheckWritable(const std::filesystem::path& path);

// Writes the pieces in order, through any links. The file appears whole, or
// stays as it was. It keeps its owner and permissions; a new one takes those of
// `like`, if that exists. A pipe, a terminal or an open descriptor is written
// to as it is.
absl::Status WriteFileAtomically(const std::filesystem::path& path,
                                 std::span<const std::string_view> pieces,
                                 const std::filesystem::path& like = {});

}  // namespace graft

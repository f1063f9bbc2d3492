#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

// A model may have a file for each tensor, and a process 1,024 descriptors.
constexpr size_t kMostOpenFiles = 32;
// In place of an errno: the file is no longer the one that was opened.
constexpr int kFileChanged = -1;

absl::Status ReadError(const std::filesystem::path& path, int error) {
  return {error == ENOENT ? absl::StatusCode::kNotFound
                          : absl::StatusCode::kFailedPrecondition,
          fmt::format("cannot read {}: {}", path.string(),
                      error == kFileChanged
                          ? "it changed while it was being read"
                          : std::generic_category().message(error))};
}

int OpenToRead(const std::filesystem::path& path) {
  // O_NONBLOCK: opening a pipe that nobody writes to must not hang.
  return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

bool IsSameFile(const struct stat& a, const struct stat& b) {
  return a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

bool IsSameVersion(const struct stat& a, const struct stat& b) {
  return IsSameFile(a, b) && a.st_size == b.st_size &&
         a.st_mtim.tv_sec == b.st_mtim.tv_sec &&
         a.st_mtim.tv_nsec == b.st_mtim.tv_nsec;
}

// 0, or what went wrong.
int ReadAll(int file, int64_t offset, std::span<char> to) {
  while (!to.empty()) {
    const ssize_t count = pread(file, to.data(), to.size(), offset);
    if (count == 0) return kFileChanged;
    if (count < 0 && errno != EINTR) return errno;
    if (count < 0) continue;
    to = to.subspan(count);
    offset += count;
  }
  return 0;
}

}  // namespace

absl::StatusOr<std::shared_ptr<InputFile>> InputFile::Open(
    const std::filesystem::path& path) {
  std::shared_ptr<InputFile> file(new InputFile(path));
  file->descriptor_ = OpenToRead(path);
  if (file->descriptor_ < 0 || fstat(file->descriptor_, &file->opened_) != 0)
    return ReadError(path, errno);
  if (!S_ISREG(file->opened_.st_mode))
    return InvalidArgument("cannot read {}: not a regular file", path.string());
  return file;
}

std::shared_ptr<InputFile> InputFile::InMemory(std::filesystem::path name,
                                               std::string_view bytes) {
  std::shared_ptr<InputFile> file(new InputFile(std::move(name)));
  file->memory_ = bytes;
  file->opened_.st_size = std::ssize(bytes);
  return file;
}

void InputFile::Read(int64_t offset, std::span<char> to) const {
  if (memory_) {
    memory_->copy(to.data(), to.size(), std::min(offset, size()));
    return;
  }
  const bool reopens = descriptor_ < 0;
  const int file = reopens ? OpenToRead(path_) : descriptor_;
  const int error = file < 0 ? errno : ReadAll(file, offset, to);
  if (reopens && file >= 0) close(file);
  if (error == 0) return;
  read_error_ = error;
  std::ranges::fill(to, 0);
}

std::string InputFile::Text(int64_t offset, int64_t count) const {
  std::string text(std::max<int64_t>(std::min(count, size() - offset), 0), 0);
  Read(offset, text);
  return text;
}

absl::Status InputFile::CheckUnchanged() const {
  struct stat now = {};
  if ((descriptor_ < 0 ? stat(path_.c_str(), &now)
                       : fstat(descriptor_, &now)) != 0)
    return ReadError(path_, errno);
  if (!IsSameVersion(now, opened_)) return ReadError(path_, kFileChanged);
  return read_error_ == 0 ? absl::OkStatus() : ReadError(path_, read_error_);
}

void InputFile::Close() {
  if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
}

bool InputFile::IsAt(const std::filesystem::path& path) const {
  struct stat there = {};
  return stat(path.c_str(), &there) == 0 && IsSameFile(there, opened_);
}

absl::StatusOr<std::shared_ptr<const InputFile>> InputFiles::Open(
    const std::filesystem::path& path) {
  if (only_ != nullptr) {
    if (path == only_->path()) return only_;
    return InvalidArgument(
        "a model in memory cannot read {}; give those tensors as weights",
        path.filename().string());
  }
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<InputFile> file,
                         InputFile::Open(path));
  if (files_.size() >= kMostOpenFiles) file->Close();
  return files_.emplace_back(file);
}

absl::Status InputFiles::CheckUnchanged() const {
  for (const auto& file : files_) GRAFT_RETURN_IF_ERROR(file->CheckUnchanged());
  return absl::OkStatus();
}

absl::Status InputFiles::CheckSpared(
    const std::filesystem::path& output) const {
  for (const auto& file : files_) {
    if (file->IsAt(output)) {
      return InvalidArgument("cannot write {}: it would replace the input {}",
                             output.string(), file->path().string());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path) {
  GRAFT_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  std::string text = file->Text(0, file->size());
  GRAFT_RETURN_IF_ERROR(file->CheckUnchanged());
  return text;
}

}  // namespace graft

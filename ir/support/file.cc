#include "graft/ir/support/file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <random>
#include <system_error>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

absl::Status SystemError(std::string_view action,
                         const std::filesystem::path& path) {
  const int error = errno;
  return {error == ENOENT ? absl::StatusCode::kNotFound
                          : absl::StatusCode::kFailedPrecondition,
          fmt::format("cannot {} {}: {}", action, path.string(),
                      std::generic_category().message(error))};
}

struct Unmapper {
  size_t size;

  void operator()(void* data) const { munmap(data, size); }
};

bool WriteAll(int file, std::span<const std::string_view> pieces) {
  for (std::string_view rest : pieces) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return false;
      if (written > 0) rest.remove_prefix(written);
    }
  }
  return true;
}

constexpr const char* kOpenFiles = "/proc/self/fd";

bool GiveName(int file, const std::filesystem::path& name) {
  return linkat(AT_FDCWD, fmt::format("{}/{}", kOpenFiles, file).c_str(),
                AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

absl::StatusOr<MappedFile> MapFile(const std::filesystem::path& path) {
  // O_NONBLOCK: opening a pipe that nobody writes to must not hang.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return SystemError("read", path);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info = {};
  if (fstat(file, &info) != 0) return SystemError("read", path);
  if (!S_ISREG(info.st_mode)) {
    return InvalidArgument("cannot read {}: not a regular file", path.string());
  }
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return MappedFile{};
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) return SystemError("map", path);
  return MappedFile{std::shared_ptr<void>(data, Unmapper{size}),
                    {static_cast<const char*>(data), size}};
}

void ReleasePages(const std::shared_ptr<const void>& owner,
                  std::string_view bytes) {
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  if (bytes.size() < page || std::get_deleter<Unmapper>(owner) == nullptr)
    return;
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % page;
  madvise(const_cast<char*>(bytes.data()) - before, before + bytes.size(),
          MADV_DONTNEED);
}

absl::Status WriteFileAtomically(const std::filesystem::path& path,
                                 std::span<const std::string_view> pieces) {
  std::error_code ignored;
  const std::filesystem::file_status existing =
      std::filesystem::status(path, ignored);
  if (std::filesystem::exists(existing) &&
      !std::filesystem::is_regular_file(existing)) {
    return InvalidArgument("cannot write {}: not a regular file",
                           path.string());
  }
  const std::filesystem::path draft =
      path.parent_path() /
      fmt::format(".graft-{}-{:08x}.tmp", getpid(), std::random_device()());
  // Where the file system allows it, the draft has no name until it is whole,
  // so a process that is killed leaves nothing behind.
  int file = access(kOpenFiles, F_OK) != 0
                 ? -1
                 : open((path.parent_path() / ".").c_str(),
                        O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
  const bool nameless = file >= 0;
  if (!nameless)
    file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return SystemError("write", path);
  absl::Status status;
  if (!WriteAll(file, pieces) || fsync(file) != 0 ||
      (nameless && !GiveName(file, draft)) ||
      rename(draft.c_str(), path.c_str()) != 0) {
    status = SystemError("write", path);
    unlink(draft.c_str());
  }
  close(file);
  return status;
}

}  // namespace graft

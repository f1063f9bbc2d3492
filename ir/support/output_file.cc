#include "graft/ir/support/output_file.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <random>
#include <system_error>

#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOpenFiles = "/proc/self/fd";
constexpr const char* kAccessList = "system.posix_acl_access";
constexpr int kMostLinks = 40;  // As in Linux.

absl::Status WriteError(const fs::path& path) {
  const int error = errno;
  return {error == ENOENT ? absl::StatusCode::kNotFound
                          : absl::StatusCode::kFailedPrecondition,
          fmt::format("cannot write {}: {}", path.string(),
                      error == ENXIO ? "nothing reads from it"
                                     : std::generic_category().message(error))};
}

fs::path FolderOf(const fs::path& path) { return path.parent_path() / "."; }

bool IsInProc(const fs::path& path) {
  struct statfs system = {};
  return statfs(FolderOf(path).c_str(), &system) == 0 &&
         system.f_type == PROC_SUPER_MAGIC;
}

// What is written to, and not replaced. `target` is past its links.
bool IsStream(const fs::path& target) {
  std::error_code ignored;
  return IsInProc(target) || fs::is_fifo(target, ignored) ||
         fs::is_character_file(target, ignored);
}

absl::Status WriteAll(const fs::path& path, int file, Contents contents) {
  return contents([&](std::string_view rest) {
    while (!rest.empty()) {
      const ssize_t written = write(file, rest.data(), rest.size());
      if (written < 0 && errno != EINTR) return WriteError(path);
      if (written > 0) rest.remove_prefix(written);
    }
    return absl::OkStatus();
  });
}

absl::Status WriteStream(const fs::path& path, Contents contents) {
  // O_NONBLOCK: opening a pipe that nobody reads must not hang.
  const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return WriteError(path);
  const absl::Cleanup closer = [file] { close(file); };
  return fcntl(file, F_SETFL, O_APPEND) == 0 ? WriteAll(path, file, contents)
                                             : WriteError(path);
}

// Gives a private `file` the readers of another, as far as this process may,
// and never more. Some file systems have no owners or modes to set.
void CopyAccess(const fs::path& from, const struct stat& info, int file) {
  if (fchown(file, info.st_uid, info.st_gid) != 0 &&
      fchown(file, static_cast<uid_t>(-1), info.st_gid) != 0) {
    // The group is another one now, and gets what everybody does.
    const mode_t others = info.st_mode & S_IRWXO;
    fchmod(file, (info.st_mode & S_IRWXU) | others << 3 | others);
    return;
  }
  std::string list(XATTR_SIZE_MAX, 0);
  const ssize_t size =
      getxattr(from.c_str(), kAccessList, list.data(), list.size());
  if (size > 0) {
    fsetxattr(file, kAccessList, list.data(), size, 0);  // Sets the mode too.
  } else {
    fremovexattr(file, kAccessList);
    fchmod(file, info.st_mode & ACCESSPERMS);
  }
}

bool GiveName(int file, const fs::path& name) {
  return linkat(AT_FDCWD, fmt::format("{}/{}", kOpenFiles, file).c_str(),
                AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

}  // namespace

fs::path CacheFolder() {
  for (const auto& [variable, below] : {std::pair("GRAFT_CACHE_DIR", ""),
                                        {"XDG_CACHE_HOME", "graft"},
                                        {"HOME", ".cache/graft"}}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') return fs::path(root) / below;
  }
  return {};
}

fs::path FollowLinks(fs::path path) {
  std::error_code error;
  for (int links = 0; links < kMostLinks && !IsInProc(path); ++links) {
    const fs::path next = fs::read_symlink(path, error);
    if (error) break;
    path = path.parent_path() / next;
  }
  return path;
}

absl::Status CheckWritable(const fs::path& path) {
  const auto allowed = [](const fs::path& where) {
    return faccessat(AT_FDCWD, where.c_str(), W_OK, AT_EACCESS) == 0;
  };
  // A rename could replace a read-only file, but that is how users guard one.
  const bool exists = allowed(path);
  if (!exists && (errno != ENOENT || path.empty())) return WriteError(path);
  const fs::path target = FollowLinks(path);
  if (exists && IsStream(target)) return absl::OkStatus();
  std::error_code ignored;
  if (exists && !fs::is_regular_file(target, ignored)) {
    return InvalidArgument("cannot write {}: not a regular file",
                           path.string());
  }
  return allowed(FolderOf(target)) ? absl::OkStatus() : WriteError(path);
}

absl::Status WriteFileAtomically(const fs::path& path,
                                 std::span<const std::string_view> pieces,
                                 const fs::path& like) {
  const auto contents = [&](Append append) {
    for (const std::string_view piece : pieces)
      GRAFT_RETURN_IF_ERROR(append(piece));
    return absl::OkStatus();
  };
  return StreamFileAtomically(path, contents, like);
}

absl::Status StreamFileAtomically(const fs::path& path, Contents contents,
                                  const fs::path& like) {
  GRAFT_RETURN_IF_ERROR(CheckWritable(path));
  const fs::path target = FollowLinks(path);
  if (IsStream(target)) return WriteStream(path, contents);
  std::error_code ignored;
  const fs::path& earlier = fs::exists(target, ignored) ? target : like;
  struct stat info = {};
  const bool inherits =
      stat(earlier.c_str(), &info) == 0 && S_ISREG(info.st_mode);
  const mode_t mode = inherits ? 0600 : 0666;
  const fs::path draft =
      target.parent_path() /
      fmt::format(".graft-{}-{:08x}.tmp", getpid(), std::random_device()());
  // Where the file system allows it, the draft has no name until it is whole,
  // so a process that is killed leaves nothing behind.
  int file = access(kOpenFiles, F_OK) != 0
                 ? -1
                 : open(FolderOf(target).c_str(),
                        O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
  const bool nameless = file >= 0;
  if (!nameless)
    file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (file < 0) return WriteError(path);
  if (inherits) CopyAccess(earlier, info, file);
  absl::Status status = WriteAll(path, file, contents);
  if (status.ok() &&
      (fsync(file) != 0 || (nameless && !GiveName(file, draft)) ||
       rename(draft.c_str(), target.c_str()) != 0))
    status = WriteError(path);
  if (!status.ok()) unlink(draft.c_str());
  close(file);
  return status;
}

}  // namespace graft

// The kernels on disk. It needs NVRTC, but no GPU.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/jit/compiler.h"
#include "graft/tests/support/testing.h"

namespace graft::test {
namespace {

// Starts a process that exits with 0 if it gets `expected` through the cache.
pid_t StartCompiler(const std::filesystem::path& folder,
                    const std::string& expected,
                    const std::function<void()>& prepare) {
  const pid_t child = fork();
  if (child != 0) return child;
  prepare();
  const absl::StatusOr<std::string> image =
      cuda::CompileCached(cuda::AdvanceSource({0}).text, {90}, folder);
  _exit(image.ok() && *image == expected ? 0 : 1);
}

int EndOf(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

std::string FreshImage() {
  return Must(cuda::Compile(cuda::AdvanceSource({0}).text, {90})).image;
}

// A write past the limit kills the process, unless it ignores the signal.
void LimitFiles() {
  const rlimit bytes = {100, 100};
  const rlimit none = {0, 0};
  setrlimit(RLIMIT_FSIZE, &bytes);
  setrlimit(RLIMIT_CORE, &none);
}

TEST(KernelCacheTest, EntriesAreKeyedReusedAndRepaired) {
  const TemporaryFolder folder;
  const std::string source = cuda::AdvanceSource({0}).text;
  const std::string image =
      Must(cuda::CompileCached(source, {90}, folder.path()));
  const std::filesystem::path entry = folder.Files().at(0);
  const uintmax_t size = std::filesystem::file_size(entry);

  const auto old =
      std::filesystem::last_write_time(entry) - std::chrono::hours(1);
  std::filesystem::last_write_time(entry, old);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  EXPECT_EQ(std::filesystem::last_write_time(entry), old);

  std::fstream(entry).seekp(200).write("damage", 6);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  std::filesystem::resize_file(entry, 10);
  EXPECT_EQ(Must(cuda::CompileCached(source, {90}, folder.path())), image);
  EXPECT_EQ(std::filesystem::file_size(entry), size);

  ASSERT_OK(cuda::CompileCached(source, {80}, folder.path()));
  ASSERT_OK(cuda::CompileCached(cuda::AdvanceSource({0, 1}).text, {90},
                                folder.path()));
  EXPECT_EQ(folder.Files().size(), 3);
}

TEST(KernelCacheTest, AFolderThatCannotBeMadeOnlyCostsTime) {
  const TemporaryFolder folder;
  EXPECT_OK(cuda::CompileCached(cuda::AdvanceSource({0}).text, {90},
                                folder.Write("file", "") / "cache"));
}

TEST(KernelCacheTest, ProcessesThatRaceLeaveOneEntry) {
  const TemporaryFolder folder;
  const std::string image = FreshImage();
  std::array<pid_t, 4> children = {};
  for (pid_t& child : children)
    child = StartCompiler(folder.path(), image, [] {});
  for (const pid_t child : children) EXPECT_EQ(EndOf(child), 0);
  EXPECT_EQ(folder.Files().size(), 1);
}

TEST(KernelCacheTest, AProcessKilledAsItWritesLeavesNoEntry) {
  const TemporaryFolder folder;
  const std::string image = FreshImage();
  const int end = EndOf(StartCompiler(folder.path(), image, [] {
    std::signal(SIGXFSZ, SIG_DFL);
    LimitFiles();
  }));
  EXPECT_TRUE(WIFSIGNALED(end));
  for (const std::filesystem::path& file : folder.Files())
    EXPECT_NE(file.extension(), ".kernel");
  EXPECT_EQ(EndOf(StartCompiler(folder.path(), image, [] {})), 0);
}

TEST(KernelCacheTest, AFullDiskOnlyCostsTime) {
  const TemporaryFolder folder;
  EXPECT_EQ(EndOf(StartCompiler(folder.path(), FreshImage(),
                                [] {
                                  std::signal(SIGXFSZ, SIG_IGN);
                                  LimitFiles();
                                })),
            0);
  EXPECT_THAT(folder.Files(), testing::IsEmpty());
}

TEST(KernelCacheTest, AReadOnlyFolderOnlyCostsTime) {
  const TemporaryFolder folder;
  std::filesystem::permissions(folder.path(), std::filesystem::perms{0555});
  EXPECT_EQ(EndOf(StartCompiler(folder.path(), FreshImage(),
                                [] {
                                  // Root may write anywhere.
                                  constexpr uid_t kNobody = 65534;
                                  if (geteuid() == 0 && seteuid(kNobody) != 0)
                                    _exit(2);
                                })),
            0);
  EXPECT_THAT(folder.Files(), testing::IsEmpty());
}

}  // namespace
}  // namespace graft::test

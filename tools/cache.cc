// `graft cache`.
#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/commands.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

constexpr const char* kKernelKind = "kernels";
// Each is a folder of entries. Earlier releases made the exports.
constexpr std::array kEntryKinds = {"graphs", "tokenizers", "weights",
                                    "exports"};

struct CacheEntry {
  std::string kind;
  std::string name;
  std::vector<std::filesystem::path> paths;
  uintmax_t bytes = 0;
};

// The cache folder may be one that holds the user's own files too. Only what is
// named as Graft names it is listed, and so deleted.
bool EndsInDigest(std::string_view name, size_t digits) {
  return name.size() >= digits &&
         name.substr(name.size() - digits)
                 .find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::vector<std::filesystem::path> PathsIn(
    const std::filesystem::path& folder) {
  std::error_code ignored;
  std::vector<std::filesystem::path> paths(
      std::filesystem::directory_iterator(folder, ignored), {});
  std::ranges::sort(paths);
  return paths;
}

uintmax_t BytesUnder(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::is_symlink(path, error)) return 0;
  uintmax_t bytes = std::filesystem::file_size(path, error);
  if (error) bytes = 0;
  for (const auto& inner : PathsIn(path)) bytes += BytesUnder(inner);
  return bytes;
}

std::vector<CacheEntry> EntriesOf(const std::filesystem::path& cache) {
  if (cache.empty()) return {};
  std::vector<CacheEntry> entries;
  for (const char* kind : kEntryKinds) {
    for (const std::filesystem::path& path : PathsIn(cache / kind)) {
      const std::string name = path.filename().string();
      if (EndsInDigest(name, 16) && name.rfind('-') == name.size() - 17)
        entries.push_back({kind, name, {path}, BytesUnder(path)});
    }
  }
  CacheEntry kernels{kKernelKind};
  for (const std::filesystem::path& path : PathsIn(cache)) {
    if (path.extension() != ".kernel" ||
        !EndsInDigest(path.stem().string(), 32))
      continue;
    kernels.paths.push_back(path);
    kernels.bytes += BytesUnder(path);
  }
  kernels.name = fmt::format("{} compiled", kernels.paths.size());
  if (!kernels.paths.empty()) entries.push_back(kernels);
  return entries;
}

void PrintEntries(const std::vector<CacheEntry>& entries, const char* verb,
                  const Arguments& arguments) {
  const auto megabytes = [](uintmax_t bytes) {
    return fmt::format("{:.1f} MB", static_cast<double>(bytes) / 1e6);
  };
  std::vector<Row> rows = {{"kind", "name", "size"}};
  Json list = Json::array();
  uintmax_t total = 0;
  for (const auto& [kind, name, paths, bytes] : entries) {
    rows.push_back({kind, Printable(name), megabytes(bytes)});
    list.push_back({{"kind", kind}, {"name", name}, {"bytes", bytes}});
    total += bytes;
  }
  const std::string folder = CacheFolder().string();
  if (arguments.json)
    return PrintJson({{"folder", folder}, {"bytes", total}, {"entries", list}});
  if (!entries.empty()) {
    PrintTable(rows);
    fmt::print("\n");
  }
  fmt::print("{} {} in {}\n", megabytes(total), verb, Printable(folder));
}

}  // namespace

absl::Status ListCache(const Arguments& arguments) {
  PrintEntries(EntriesOf(CacheFolder()), "kept", arguments);
  return absl::OkStatus();
}

absl::Status ClearCache(const Arguments& arguments) {
  std::vector<CacheEntry> entries = EntriesOf(CacheFolder());
  for (const std::string& word : arguments.kept) {
    if (word != kKernelKind && std::ranges::count(kEntryKinds, word) == 0 &&
        std::ranges::count(entries, word, &CacheEntry::name) == 0) {
      return InvalidArgument("{} is no name in the list, nor one of {}, {}",
                             Quote(word), Join(kEntryKinds, ", "), kKernelKind);
    }
  }
  std::erase_if(entries, [&](const CacheEntry& entry) {
    return !arguments.kept.empty() &&
           std::ranges::count(arguments.kept, entry.kind) == 0 &&
           std::ranges::count(arguments.kept, entry.name) == 0;
  });
  for (const CacheEntry& entry : entries) {
    for (const std::filesystem::path& path : entry.paths) {
      std::error_code error;
      std::filesystem::remove_all(path, error);
      if (error)
        return InvalidArgument("cannot delete {}: {}", path.string(),
                               error.message());
    }
  }
  PrintEntries(entries, "deleted", arguments);
  return absl::OkStatus();
}

}  // namespace graft::tools

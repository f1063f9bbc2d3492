#pragma once

#include "graft/ir/support/file.h"
#include "graft/ir/support/status.h"
#include "graft/ir/tensor.h"

namespace graft {

// Some bytes of a model or tensor file, which need not have been read.
struct FileRange {
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;
  int64_t size = 0;

  // The whole file.
  static absl::StatusOr<FileRange> Open(const std::filesystem::path& path,
                                        InputFiles& files) {
    constexpr std::string_view kLfsPointer = "version https://git-lfs";
    GRAFT_ASSIGN_OR_RETURN(const auto file, files.Open(path));
    if (file->Text(0, kLfsPointer.size()) == kLfsPointer) {
      return InvalidArgument(
          "{}: this is a Git LFS pointer; fetch the file with `git lfs pull`",
          path.string());
    }
    return FileRange{file, 0, file->size()};
  }

  FileRange Part(int64_t first, int64_t count) const {
    return {file, offset + first, count};
  }
  std::string Text() const { return file->Text(offset, size); }
  // A deferred one.
  absl::StatusOr<Tensor> AsTensor(DType dtype, Extents shape) const {
    return Tensor::Deferred(dtype, std::move(shape), size,
                            [*this](int64_t first, std::span<char> to) {
                              file->Read(offset + first, to);
                            });
  }
};

}  // namespace graft

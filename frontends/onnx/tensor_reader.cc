#include "graft/frontends/onnx/tensor_reader.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "onnx.pb.h"

namespace graft::onnx {
namespace {

namespace fs = std::filesystem;

bool IsInside(const fs::path& path, const fs::path& folder) {
  return !folder.empty() &&
         std::mismatch(folder.begin(), folder.end(), path.begin(), path.end())
                 .first == folder.end();
}

// Where the external data of a model in `folder` may lie. All are real paths.
std::vector<fs::path> DataFolders(const fs::path& model,
                                  const fs::path& folder) {
  std::error_code error;
  std::vector<fs::path> folders = {folder,
                                   fs::canonical(model, error).parent_path()};
  // The files of CACHE/models--A--B/snapshots/... are links to that
  // repository's blobs, which may be links to those that the whole cache
  // shares.
  for (fs::path up = folder; up.has_filename(); up = up.parent_path()) {
    const fs::path repository = up.parent_path();
    if (up.filename() != "snapshots" ||
        !absl::StrContains(repository.filename().string(), "--"))
      continue;
    folders.push_back(repository / "blobs");
    const fs::path shared = repository.parent_path() / "blobs";
    if (fs::exists(shared / ".huggingface-shared-blobs", error))
      folders.push_back(fs::canonical(shared, error));
  }
  return folders;
}

template <class Field>
std::string_view BytesOf(const Field& field) {
  return {reinterpret_cast<const char*>(field.data()),
          field.size() * sizeof(field[0])};
}

}  // namespace

absl::StatusOr<DType> ToDType(int64_t onnx_type) {
  switch (onnx_type) {
    case pb::TensorProto::BOOL:
      return DType::kBool;
    case pb::TensorProto::INT8:
      return DType::kI8;
    case pb::TensorProto::INT32:
      return DType::kI32;
    case pb::TensorProto::INT64:
      return DType::kI64;
    case pb::TensorProto::INT16:
      return DType::kI16;
    case pb::TensorProto::UINT8:
      return DType::kU8;
    case pb::TensorProto::UINT16:
      return DType::kU16;
    case pb::TensorProto::UINT32:
      return DType::kU32;
    case pb::TensorProto::UINT64:
      return DType::kU64;
    case pb::TensorProto::FLOAT8E4M3FN:
      return DType::kF8E4M3;
    case pb::TensorProto::FLOAT16:
      return DType::kF16;
    case pb::TensorProto::BFLOAT16:
      return DType::kBF16;
    case pb::TensorProto::FLOAT:
      return DType::kF32;
    case pb::TensorProto::DOUBLE:
      return DType::kF64;
    default:
      return Unimplemented(
          "element type {} ({}) is not supported", onnx_type,
          pb::TensorProto::DataType_Name(static_cast<int>(onnx_type)));
  }
}

absl::StatusOr<Tensor> TensorReader::Read(const pb::TensorProto& proto) {
  if (const auto found = read_.find(&proto); found != read_.end())
    return found->second;
  GRAFT_ASSIGN_OR_RETURN(Tensor tensor, Decode(proto));
  return read_[&proto] = std::move(tensor);
}

absl::StatusOr<Tensor> TensorReader::Decode(const pb::TensorProto& proto) {
  GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(proto.data_type()));
  const Extents shape(proto.dims().begin(), proto.dims().end());
  if (proto.data_location() == pb::TensorProto::EXTERNAL)
    return stand_in_ ? stand_in_(dtype, shape)
                     : ReadExternal(proto, dtype, shape);
  if (const auto found = raw_.find(&proto); found != raw_.end())
    return found->second.AsTensor(dtype, shape);
  const auto view = [&](std::string_view bytes) {
    return Tensor::FromBytes(dtype, shape, bytes, model_);
  };
  if (proto.has_raw_data()) return view(proto.raw_data());
  if (dtype == DType::kF32) return view(BytesOf(proto.float_data()));
  if (dtype == DType::kF64) return view(BytesOf(proto.double_data()));
  if (dtype == DType::kI64) return view(BytesOf(proto.int64_data()));
  // The other types keep each element's bits in the low bytes of a word.
  auto packed = std::make_shared<std::string>();
  const auto pack = [&](const auto& words) {
    for (const auto& word : words)
      packed->append(reinterpret_cast<const char*>(&word), SizeOf(dtype));
  };
  dtype == DType::kU32 || dtype == DType::kU64 ? pack(proto.uint64_data())
                                               : pack(proto.int32_data());
  return Tensor::FromBytes(dtype, shape, *packed, packed);
}

absl::StatusOr<FileRange> TensorReader::Open(const std::string& location) {
  const fs::path relative = fs::path(location).lexically_normal();
  if (const auto found = opened_.find(relative); found != opened_.end())
    return found->second;
  absl::Status outside = InvalidArgument(
      "external data {} is outside the model's folder", Quote(location));
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..")
    return outside;
  std::error_code error;
  const fs::path folder = fs::weakly_canonical(
      fs::absolute(model_path_, error).parent_path(), error);
  const fs::path real = fs::weakly_canonical(folder / relative, error);
  if (std::ranges::none_of(
          DataFolders(model_path_, folder),
          [&](const fs::path& allowed) { return IsInside(real, allowed); }))
    return outside;
  GRAFT_ASSIGN_OR_RETURN(FileRange file, FileRange::Open(real, files_));
  return opened_[relative] = std::move(file);
}

absl::StatusOr<Tensor> TensorReader::ReadExternal(const pb::TensorProto& proto,
                                                  DType dtype, Extents shape) {
  std::map<std::string, std::string> fields = {{"offset", "0"}};
  for (const auto& entry : proto.external_data())
    fields[entry.key()] = entry.value();
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, Open(fields["location"]));
  const Dim needed =
      ElementCount(Shape(shape.begin(), shape.end())) * SizeOf(dtype);
  fields.try_emplace("length", needed.ToString());
  int64_t offset = 0;
  int64_t length = 0;
  if (!absl::SimpleAtoi(fields["offset"], &offset) ||
      !absl::SimpleAtoi(fields["length"], &length) || offset < 0 ||
      length < 0 || length > file.size - offset) {
    return InvalidArgument(
        "offset {} and length {} are outside the {} bytes of {}",
        Quote(fields["offset"]), Quote(fields["length"]), file.size,
        Quote(fields["location"]));
  }
  GRAFT_ASSIGN_OR_RETURN(const Tensor tensor,
                         file.Part(offset, length).AsTensor(dtype, shape));
  return external_
      .try_emplace({file.file.get(), offset, dtype, std::move(shape)}, tensor)
      .first->second;
}

}  // namespace graft::onnx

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

// In the order of DType.
constexpr std::array kElementTypes = {
    pb::TensorProto::BOOL,         pb::TensorProto::INT8,
    pb::TensorProto::INT32,        pb::TensorProto::INT64,
    pb::TensorProto::FLOAT8E4M3FN, pb::TensorProto::FLOAT16,
    pb::TensorProto::BFLOAT16,     pb::TensorProto::FLOAT,
    pb::TensorProto::DOUBLE,       pb::TensorProto::UINT8,
    pb::TensorProto::INT16,        pb::TensorProto::UINT16,
    pb::TensorProto::UINT32,       pb::TensorProto::UINT64};
static_assert(kElementTypes.size() == kDTypeTraits.size());

}  // namespace

absl::StatusOr<DType> ToDType(int64_t onnx_type) {
  const auto* found = std::ranges::find(kElementTypes, onnx_type);
  if (found != kElementTypes.end())
    return static_cast<DType>(found - kElementTypes.begin());
  return Unimplemented(
      "element type {} ({}) is not supported", onnx_type,
      pb::TensorProto::DataType_Name(static_cast<int>(onnx_type)));
}

int32_t ToElementType(DType dtype) {
  return kElementTypes[static_cast<size_t>(dtype)];
}

std::optional<quantised::NumberType> NarrowType(int64_t onnx_type) {
  using enum quantised::NumberType::Kind;
  static const std::map<int64_t, quantised::NumberType> kTypes = {
      {pb::TensorProto::UINT2, {kUnsigned, 2}},
      {pb::TensorProto::INT2, {kSigned, 2}},
      {pb::TensorProto::UINT4, {kUnsigned, 4}},
      {pb::TensorProto::INT4, {kSigned, 4}},
      {pb::TensorProto::FLOAT4E2M1, {kE2M1, 4}},
      {pb::TensorProto::FLOAT8E8M0, {kE8M0}},
      {pb::TensorProto::FLOAT8E5M2, {kE5M2}},
      {pb::TensorProto::FLOAT8E4M3FNUZ, {kE4M3Fnuz}},
      {pb::TensorProto::FLOAT8E5M2FNUZ, {kE5M2Fnuz}}};
  const auto found = kTypes.find(onnx_type);
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

absl::Status TensorReader::Replace(const pb::GraphProto& graph,
                                   TensorMap weights) {
  for (const pb::TensorProto& proto : graph.initializer()) {
    const auto given = weights.extract(proto.name());
    if (given.empty()) continue;
    GRAFT_ASSIGN_OR_RETURN(const DType dtype, ToDType(proto.data_type()));
    if (const Type own{dtype, {proto.dims().begin(), proto.dims().end()}};
        own != given.mapped().type()) {
      return InvalidArgument("the weight {} is {}, but the model's is {}",
                             Quote(proto.name()),
                             given.mapped().type().ToString(), own.ToString());
    }
    read_[&proto] = given.mapped();
  }
  if (weights.empty()) return absl::OkStatus();
  return InvalidArgument("the model has no initializer {}",
                         Quote(weights.begin()->first));
}

absl::StatusOr<Tensor> TensorReader::Read(const pb::TensorProto& proto) {
  if (proto.has_data_type())
    GRAFT_RETURN_IF_ERROR(ToDType(proto.data_type()).status());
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

absl::StatusOr<Tensor> TensorReader::ReadBytes(const pb::TensorProto& proto) {
  if (const auto found = read_.find(&proto); found != read_.end())
    return found->second;
  GRAFT_ASSIGN_OR_RETURN(Tensor tensor, DecodeBytes(proto));
  return read_[&proto] = std::move(tensor);
}

absl::StatusOr<Tensor> TensorReader::DecodeBytes(const pb::TensorProto& proto) {
  const auto whole = [](const FileRange& range) {
    return range.AsTensor(DType::kU8, {range.size});
  };
  if (proto.data_location() == pb::TensorProto::EXTERNAL) {
    GRAFT_ASSIGN_OR_RETURN(const FileRange range, Locate(proto));
    return whole(range);
  }
  if (const auto found = raw_.find(&proto); found != raw_.end())
    return whole(found->second);
  const auto bytes = std::make_shared<std::string>(
      proto.has_raw_data() ? proto.raw_data()
      : NarrowType(proto.data_type())
          ? std::string(proto.int32_data().begin(), proto.int32_data().end())
          : proto.SerializeAsString());
  return Tensor::FromBytes(DType::kU8, {std::ssize(*bytes)}, *bytes, bytes);
}

absl::StatusOr<FileRange> TensorReader::Open(const std::string& location) {
  if (files_ == nullptr)
    return Unimplemented("external data {} was not loaded", Quote(location));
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
  GRAFT_ASSIGN_OR_RETURN(FileRange file, FileRange::Open(real, *files_));
  return opened_[relative] = std::move(file);
}

absl::StatusOr<FileRange> TensorReader::Locate(const pb::TensorProto& proto) {
  // Data of no stated length and of a foreign type ends with its file.
  std::optional<Dim> needed;
  if (const absl::StatusOr<DType> dtype = ToDType(proto.data_type());
      dtype.ok())
    needed = ElementCount({proto.dims().begin(), proto.dims().end()}) *
             SizeOf(*dtype);
  std::map<std::string, std::string> fields = {{"offset", "0"}};
  for (const auto& entry : proto.external_data())
    fields[entry.key()] = entry.value();
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, Open(fields["location"]));
  int64_t offset = 0;
  int64_t length = 0;
  if (!absl::SimpleAtoi(fields["offset"], &offset)) offset = -1;
  fields.try_emplace("length",
                     needed.value_or(file.size - Dim(offset)).ToString());
  if (!absl::SimpleAtoi(fields["length"], &length) || offset < 0 ||
      length < 0 || length > file.size - offset) {
    return InvalidArgument(
        "offset {} and length {} are outside the {} bytes of {}",
        Quote(fields["offset"]), Quote(fields["length"]), file.size,
        Quote(fields["location"]));
  }
  return file.Part(offset, length);
}

absl::StatusOr<Tensor> TensorReader::ReadExternal(const pb::TensorProto& proto,
                                                  DType dtype, Extents shape) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange range, Locate(proto));
  GRAFT_ASSIGN_OR_RETURN(const Tensor tensor, range.AsTensor(dtype, shape));
  return external_
      .try_emplace({range.file.get(), range.offset, dtype, std::move(shape)},
                   tensor)
      .first->second;
}

}  // namespace graft::onnx

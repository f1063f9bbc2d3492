#include "graft/frontends/safetensors.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "graft/frontends/open_files.h"
#include "graft/ir/file_range.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

using Json = nlohmann::json;

constexpr const char* kMetadataKey = "__metadata__";
// In the order of DType.
constexpr std::array kDTypeNames = {"BOOL", "I8",   "I32", "I64", "F8_E4M3",
                                    "F16",  "BF16", "F32", "F64", "U8",
                                    "I16",  "U16",  "U32", "U64"};
static_assert(kDTypeNames.size() == kDTypeTraits.size());

absl::StatusOr<Extents> ReadCounts(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  const auto is_count = [](const Json& item) {
    return item.is_number_unsigned() && item.get<int64_t>() >= 0;
  };
  if (list == entry.end() || !list->is_array() ||
      !std::all_of(list->begin(), list->end(), is_count)) {
    return InvalidArgument("{} is not a list of non-negative integers", key);
  }
  return list->get<Extents>();
}

absl::StatusOr<Tensor> ReadTensor(const Json& entry, const FileRange& data) {
  const auto dtype = entry.find("dtype");
  if (dtype == entry.end() || !dtype->is_string())
    return InvalidArgument("has no dtype");
  const auto* name = std::find(kDTypeNames.begin(), kDTypeNames.end(),
                               dtype->get<std::string>());
  if (name == kDTypeNames.end()) {
    return Unimplemented("dtype {} is not one of {}",
                         Quote(dtype->get<std::string>()),
                         Join(kDTypeNames, ", "));
  }
  GRAFT_ASSIGN_OR_RETURN(Extents shape, ReadCounts(entry, "shape"));
  GRAFT_ASSIGN_OR_RETURN(const Extents offsets,
                         ReadCounts(entry, "data_offsets"));
  if (offsets.size() != 2 || offsets[0] > offsets[1] ||
      offsets[1] > data.size) {
    return InvalidArgument("data_offsets [{}] are outside the {} bytes of data",
                           Join(offsets, ", "), data.size);
  }
  return data.Part(offsets[0], offsets[1] - offsets[0])
      .AsTensor(static_cast<DType>(name - kDTypeNames.begin()),
                std::move(shape));
}

absl::StatusOr<TensorMap> Decode(const FileRange& file) {
  uint64_t header_size = 0;
  constexpr int64_t kStart = sizeof(header_size);
  if (file.size < kStart)
    return InvalidArgument("too short for a safetensors file");
  std::memcpy(&header_size, file.Part(0, kStart).Text().data(), kStart);
  if (std::cmp_greater(header_size, file.size - kStart)) {
    return InvalidArgument(
        "not a safetensors file, or cut short: the header claims {} of {} "
        "bytes",
        header_size, file.size - kStart);
  }
  const int64_t end = kStart + static_cast<int64_t>(header_size);
  const Json header =
      Json::parse(file.Part(kStart, end - kStart).Text(), nullptr,
                  /*allow_exceptions=*/false);
  if (!header.is_object())
    return InvalidArgument("the safetensors header is not a JSON object");
  TensorMap result;
  for (const auto& item : header.items()) {
    if (item.key() == kMetadataKey) continue;
    GRAFT_ASSIGN_OR_RETURN(
        result[item.key()],
        In("tensor " + Quote(item.key()),
           ReadTensor(item.value(), file.Part(end, file.size - end))));
  }
  return result;
}

}  // namespace

absl::StatusOr<TensorMap> OpenSafetensors(const std::filesystem::path& path,
                                          InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  return files.Checked(In(path.string(), Decode(file)));
}

absl::StatusOr<TensorMap> ReadSafetensors(const std::filesystem::path& path) {
  InputFiles files;
  GRAFT_ASSIGN_OR_RETURN(TensorMap tensors, OpenSafetensors(path, files));
  for (const auto& [name, tensor] : tensors) tensor.data();
  return files.Checked<TensorMap>(std::move(tensors));
}

absl::Status WriteSafetensors(const std::filesystem::path& path,
                              const TensorMap& tensors,
                              const std::filesystem::path& like) {
  // The format allows no gaps, so widest first is what keeps tensors aligned.
  std::vector<const TensorMap::value_type*> order;
  for (const auto& entry : tensors) order.push_back(&entry);
  std::stable_sort(order.begin(), order.end(), [](auto* a, auto* b) {
    return SizeOf(a->second.dtype()) > SizeOf(b->second.dtype());
  });
  Json header = Json::object();
  std::vector<std::string_view> pieces(2);
  int64_t offset = 0;
  for (const auto* entry : order) {
    const auto& [name, tensor] = *entry;
    if (name == kMetadataKey)
      return InvalidArgument("safetensors reserves the name {}", name);
    header[name] = {{"dtype", kDTypeNames[static_cast<size_t>(tensor.dtype())]},
                    {"shape", tensor.shape()},
                    {"data_offsets", {offset, offset + tensor.byte_size()}}};
    offset += tensor.byte_size();
    pieces.push_back(tensor.bytes());
  }
  std::string text =
      header.dump(-1, ' ', false, Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const uint64_t size = text.size();
  pieces[0] = {reinterpret_cast<const char*>(&size), sizeof(size)};
  pieces[1] = text;
  return WriteFileAtomically(path, pieces, like);
}

}  // namespace graft

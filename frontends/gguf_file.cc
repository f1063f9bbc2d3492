#include "graft/frontends/gguf_file.h"

#include <absl/strings/ascii.h>

#include <bit>
#include <cstring>

#include "graft/frontends/quantised/ggml_blocks.h"
#include "graft/ir/file_range.h"
#include "graft/ir/graph.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

constexpr int64_t kMaxGgufHeaderBytes = 256 << 20;
constexpr uint64_t kLongestKeptList = 4096;
constexpr uint32_t kGgufString = 8;
constexpr uint32_t kGgufArray = 9;

// The first error sticks, and all that follows it reads as zeros.
class GgufHeader {
 public:
  explicit GgufHeader(FileRange file) : file_(std::move(file)) {}

  const absl::Status& status() const { return status_; }
  int64_t position() const { return position_; }
  std::string_view Since(int64_t first) const {
    return std::string_view(bytes_).substr(first, position_ - first);
  }

  // It holds until the next read.
  std::string_view Bytes(uint64_t count) {
    if (count > static_cast<uint64_t>(file_.size - position_))
      status_.Update(InvalidArgument("is cut short, or its header is damaged"));
    if (status_.ok() &&
        position_ + static_cast<int64_t>(count) > kMaxGgufHeaderBytes)
      status_.Update(InvalidArgument(
          "its header is above the limit of {} bytes", kMaxGgufHeaderBytes));
    if (!status_.ok()) return {};
    const int64_t first = position_;
    position_ += static_cast<int64_t>(count);
    if (const int64_t held = std::ssize(bytes_); position_ > held) {
      const int64_t wanted = std::max(position_, held + (1 << 20));
      bytes_ += file_.Part(held, std::min(wanted, file_.size) - held).Text();
    }
    return Since(first);
  }

  template <class T>
  T Read() {
    T number = {};
    const std::string_view bytes = Bytes(sizeof(T));
    if (!bytes.empty()) std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }
  std::string_view Text() { return Bytes(Read<uint64_t>()); }

  // A long list is skipped, and its length stands for it.
  nlohmann::json ReadValue(uint32_t type) {
    if (type != kGgufArray) return ReadScalar(type);
    const auto element = Read<uint32_t>();
    const auto count = Read<uint64_t>();
    nlohmann::json list = nlohmann::json::array();
    for (uint64_t i = 0; i < count && status_.ok(); ++i) {
      if (count <= kLongestKeptList) {
        list.push_back(ReadScalar(element));
      } else if (element == kGgufString) {
        Text();
      } else {
        ReadScalar(element);
      }
    }
    return count <= kLongestKeptList ? list : nlohmann::json(count);
  }

 private:
  nlohmann::json ReadScalar(uint32_t type) {
    switch (type) {
      case 0:
        return Read<uint8_t>();
      case 1:
        return Read<int8_t>();
      case 2:
        return Read<uint16_t>();
      case 3:
        return Read<int16_t>();
      case 4:
        return Read<uint32_t>();
      case 5:
        return Read<int32_t>();
      case 6:
        return Read<float>();
      case 7:
        return Read<uint8_t>() != 0;
      case kGgufString:
        return Text();
      case 10:
        return Read<uint64_t>();
      case 11:
        return Read<int64_t>();
      case 12:
        return Read<double>();
      default:
        status_.Update(
            InvalidArgument("its metadata has a value of type {}", type));
        return nullptr;
    }
  }

  FileRange file_;
  std::string bytes_;
  int64_t position_ = 0;
  absl::Status status_;
};

struct GgufEntry {
  std::string name;
  Extents shape;
  std::string type;
  uint64_t offset = 0;
};

absl::StatusOr<Tensor> TensorOfEntry(const GgufEntry& entry,
                                     const FileRange& data) {
  const std::optional<DType> plain = EnumFromName<DType>(entry.type);
  Dim bytes = ElementCount({entry.shape.begin(), entry.shape.end()}) *
              SizeOf(plain.value_or(DType::kU8));
  if (!plain) {
    GRAFT_ASSIGN_OR_RETURN(bytes,
                           quantised::BlockedBytes(entry.type, entry.shape));
  }
  const auto offset = static_cast<int64_t>(entry.offset);
  if (!bytes.valid() || offset < 0 || offset > data.size ||
      !Range{0, data.size - offset}.Contains(bytes.offset()))
    return InvalidArgument(
        "lies past the end of the file, which is cut short or damaged");
  const FileRange own = data.Part(offset, bytes.offset());
  if (plain) return own.AsTensor(*plain, entry.shape);
  GRAFT_ASSIGN_OR_RETURN(const Tensor blocks,
                         own.AsTensor(DType::kU8, {own.size}));
  return quantised::FromBlocks(entry.type, blocks, DType::kF32, entry.shape,
                               /*narrows=*/true);
}

absl::StatusOr<GgufFile> DecodeGguf(const FileRange& file) {
  GgufHeader header(file);
  if (header.Bytes(4) != "GGUF") return InvalidArgument("is not a GGUF file");
  if (const auto version = header.Read<uint32_t>();
      version != 2 && version != 3)
    return Unimplemented("is GGUF version {}, not little-endian 2 or 3",
                         version);
  auto tensors = header.Read<uint64_t>();
  GgufFile result{nlohmann::json::object()};
  Digest tokenizer;
  for (auto keys = header.Read<uint64_t>();
       keys-- > 0 && header.status().ok();) {
    const int64_t first = header.position();
    const std::string key(header.Text());
    result.metadata[key] = header.ReadValue(header.Read<uint32_t>());
    if (key.starts_with("tokenizer.")) tokenizer.Add(header.Since(first));
  }
  result.tokenizer_digest = tokenizer.Hex();
  std::vector<GgufEntry> entries;
  while (tensors-- > 0 && header.status().ok()) {
    GgufEntry& entry =
        entries.emplace_back(GgufEntry{std::string(header.Text())});
    const auto rank = header.Read<uint32_t>();
    if (rank > kMaxRank || entries.size() > kMaxNodes)
      return InvalidArgument("its list of tensors is damaged");
    for (uint32_t i = 0; i < rank; ++i)
      entry.shape.insert(entry.shape.begin(), header.Read<int64_t>());
    entry.type = quantised::GgmlTypeName(header.Read<uint32_t>());
    entry.offset = header.Read<uint64_t>();
  }
  GRAFT_RETURN_IF_ERROR(header.status());
  const nlohmann::json stated =
      result.metadata.value("general.alignment", nlohmann::json(32));
  if (!stated.is_number_integer() ||
      !std::has_single_bit(stated.get<uint32_t>()))
    return InvalidArgument("general.alignment is not a power of two");
  const int64_t start =
      std::min(RoundUp(header.position(), stated.get<uint32_t>()), file.size);
  for (const GgufEntry& entry : entries) {
    if (result.tensors.contains(entry.name))
      return InvalidArgument("has the tensor {} twice", Quote(entry.name));
    GRAFT_ASSIGN_OR_RETURN(
        result.tensors[entry.name],
        In("tensor " + Quote(entry.name),
           TensorOfEntry(entry, file.Part(start, file.size - start))));
  }
  return result;
}

absl::StatusOr<GgufFile> OpenGgufPart(const std::filesystem::path& path,
                                      InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  return files.Checked(In(path.string(), DecodeGguf(file)));
}

}  // namespace

bool IsGguf(const std::filesystem::path& path) {
  return absl::AsciiStrToLower(path.extension().string()) == ".gguf";
}

absl::StatusOr<GgufFile> OpenGguf(const std::filesystem::path& path,
                                  InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(GgufFile whole, OpenGgufPart(path, files));
  const nlohmann::json parts =
      whole.metadata.value("split.count", nlohmann::json());
  if (!parts.is_number_unsigned() || parts <= 1) return whole;
  const auto ending = [&](uint64_t part) {
    return fmt::format("-{:05}-of-{:05}.gguf", part, parts.get<uint64_t>());
  };
  std::string stem = path.string();
  if (!stem.ends_with(ending(1))) {
    return InvalidArgument(
        "{}: is one of {} parts; name the first, which ends in {}", stem,
        parts.dump(), ending(1));
  }
  stem.resize(stem.size() - ending(1).size());
  for (uint64_t part = 2; part <= parts.get<uint64_t>(); ++part) {
    GRAFT_ASSIGN_OR_RETURN(GgufFile more,
                           OpenGgufPart(stem + ending(part), files));
    whole.tensors.merge(more.tensors);
  }
  return whole;
}

}  // namespace graft

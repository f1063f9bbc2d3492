#include "graft/frontends/onnx/editing/stored_model.h"

#include <algorithm>
#include <climits>

#include "graft/ir/support/digest.h"
#include "graft/ir/support/output_file.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// So that runtimes can map large tensors, and need not copy small ones.
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kLeastAlignment = 64;
constexpr int64_t kChunkBytes = 4 << 20;
// What protobuf takes to frame a tensor's bytes, and more.
constexpr int64_t kFrameBytes = 16;

std::vector<pb::TensorProto*> TensorsIn(pb::ModelProto& model) {
  std::vector<pb::TensorProto*> tensors;
  const auto add_sparse = [&](pb::SparseTensorProto& sparse) {
    if (sparse.has_values()) tensors.push_back(sparse.mutable_values());
    if (sparse.has_indices()) tensors.push_back(sparse.mutable_indices());
  };
  const auto add_held = [&](pb::AttributeProto& attribute) {
    if (attribute.has_t()) tensors.push_back(attribute.mutable_t());
    if (attribute.has_sparse_tensor())
      add_sparse(*attribute.mutable_sparse_tensor());
    for (auto& tensor : *attribute.mutable_tensors())
      tensors.push_back(&tensor);
    std::ranges::for_each(*attribute.mutable_sparse_tensors(), add_sparse);
  };
  ForEachBody(model, [&]<class Body>(Body& body) {
    if constexpr (std::is_same_v<Body, pb::GraphProto>) {
      for (auto& tensor : *body.mutable_initializer())
        tensors.push_back(&tensor);
      std::ranges::for_each(*body.mutable_sparse_initializer(), add_sparse);
    } else {
      std::ranges::for_each(*body.mutable_attribute_proto(), add_held);
    }
    for (pb::NodeProto& node : *body.mutable_node())
      std::ranges::for_each(*node.mutable_attribute(), add_held);
  });
  return tensors;
}

class DataFile {
 public:
  // Tied weights stay one.
  void Add(pb::TensorProto& tensor, const FileRange& bytes) {
    const int64_t unit =
        bytes.size >= kPageBytes ? kPageBytes : kLeastAlignment;
    const auto [entry, added] =
        offsets_.try_emplace({bytes.file.get(), bytes.offset, bytes.size},
                             (size_ + unit - 1) / unit * unit);
    if (added) {
      parts_.emplace_back(entry->second - size_, bytes);
      size_ = entry->second + bytes.size;
    }
    tensor.set_data_location(pb::TensorProto::EXTERNAL);
    tensor.clear_external_data();
    Describe(tensor, "offset", std::to_string(entry->second));
    Describe(tensor, "length", std::to_string(bytes.size));
    tensors_.push_back(&tensor);
  }

  absl::Status Write(const std::filesystem::path& model,
                     const InputFiles& files) {
    if (tensors_.empty()) return absl::OkStatus();
    Progress progress("Writing weights", 2 * size_);
    const auto contents = [&](Append append) {
      GRAFT_RETURN_IF_ERROR(Copy(append, progress));
      return files.CheckUnchanged();
    };
    Digest digest;
    GRAFT_RETURN_IF_ERROR(contents([&](std::string_view bytes) {
      digest.Add(bytes);
      return absl::OkStatus();
    }));
    const std::string name = fmt::format("{}.{}.data", model.stem().string(),
                                         digest.Hex().substr(0, 16));
    for (pb::TensorProto* tensor : tensors_)
      Describe(*tensor, "location", name);
    const std::filesystem::path path = FollowLinks(model).parent_path() / name;
    GRAFT_RETURN_IF_ERROR(files.CheckSpared(path));
    return StreamFileAtomically(path, contents, model);
  }

 private:
  static void Describe(pb::TensorProto& tensor, const char* key,
                       const std::string& value) {
    pb::StringStringEntryProto& entry = *tensor.add_external_data();
    entry.set_key(key);
    entry.set_value(value);
  }

  absl::Status Copy(Append append, Progress& progress) const {
    for (const auto& [gap, bytes] : parts_) {
      GRAFT_RETURN_IF_ERROR(append(std::string(gap, 0)));
      for (int64_t done = 0; done < bytes.size; done += kChunkBytes) {
        const FileRange chunk =
            bytes.Part(done, std::min(kChunkBytes, bytes.size - done));
        GRAFT_RETURN_IF_ERROR(append(chunk.Text()));
        progress.Advance(chunk.size);
      }
    }
    return absl::OkStatus();
  }

  std::vector<pb::TensorProto*> tensors_;
  std::vector<std::pair<int64_t, FileRange>> parts_;  // Each after some zeros.
  std::map<std::tuple<const InputFile*, int64_t, int64_t>, int64_t> offsets_;
  int64_t size_ = 0;
};

}  // namespace

absl::StatusOr<StoredModel> StoredModel::Open(const std::filesystem::path& path,
                                              InputFiles& files) {
  GRAFT_ASSIGN_OR_RETURN(const FileRange file, FileRange::Open(path, files));
  StoredModel model(path, files);
  GRAFT_ASSIGN_OR_RETURN(model.raw_,
                         In(path.string(), ParseModel(file, *model.proto_)));
  return model;
}

// A message that an edit has made may have the address of one that it removed.
TensorReader StoredModel::Reader() const {
  RawData raw;
  for (const pb::TensorProto& data : proto_->graph().initializer()) {
    if (const auto found = raw_.find(&data); found != raw_.end())
      raw.insert(*found);
  }
  return {path_, proto_, *files_, std::move(raw), nullptr};
}

absl::StatusOr<ModelMap> StoredModel::Map() const {
  TensorReader tensors = Reader();
  return In(path_.string(), MapModel(*proto_, tensors));
}

absl::Status StoredModel::Save(const std::filesystem::path& path) && {
  TensorReader reader = Reader();
  DataFile data;
  for (pb::TensorProto* tensor : TensorsIn(*proto_)) {
    if (tensor->data_location() != pb::TensorProto::EXTERNAL) continue;
    GRAFT_ASSIGN_OR_RETURN(
        const FileRange bytes,
        In(fmt::format("{}: tensor {}", path_.string(), Quote(tensor->name())),
           reader.Locate(*tensor)));
    data.Add(*tensor, bytes);
  }
  GRAFT_RETURN_IF_ERROR(files_->CheckSpared(path));
  GRAFT_RETURN_IF_ERROR(CheckWritable(path));
  auto& initializers = *proto_->mutable_graph()->mutable_initializer();
  // A model that has outgrown one file keeps what fits.
  int64_t room = INT_MAX - 2 * static_cast<int64_t>(proto_->ByteSizeLong());
  for (pb::TensorProto& tensor : initializers) {
    const auto found = raw_.find(&tensor);
    if (found == raw_.end() ||
        tensor.data_location() == pb::TensorProto::EXTERNAL)
      continue;
    const FileRange& bytes = found->second;
    if (bytes.size < room || bytes.size < kPageBytes) {
      tensor.set_raw_data(bytes.Text());
      room -= bytes.size + kFrameBytes;
    } else {
      data.Add(tensor, bytes);
    }
  }
  if (proto_->ByteSizeLong() > INT_MAX)
    return OutOfRange(
        "cannot write {}: the model is over 2 GB without its external data",
        path.string());
  GRAFT_RETURN_IF_ERROR(files_->CheckUnchanged());
  GRAFT_RETURN_IF_ERROR(data.Write(path, *files_));
  const std::string bytes = proto_->SerializeAsString();
  return WriteFileAtomically(path, std::array<std::string_view, 1>{bytes});
}

}  // namespace graft::onnx

// An ONNX file that is edited and written anew. Its weights stay in their files
// meanwhile.
#pragma once

#include "graft/frontends/onnx/parsed_model.h"
#include "graft/frontends/onnx/protos.h"

namespace graft::onnx {

class StoredModel {
 public:
  static absl::StatusOr<StoredModel> Open(const std::filesystem::path& path,
                                          InputFiles& files);

  // An edit may remove initializers of the main graph, but not move or add any.
  pb::ModelProto& proto() { return *proto_; }
  // It holds until the next edit.
  absl::StatusOr<ModelMap> Map() const;

  // External data goes to one file beside `path`, which is named after its
  // contents and written first. So a failure leaves an earlier model there
  // intact, and no other model loses its data. None of the files that were read
  // is replaced. The model is spent.
  absl::Status Save(const std::filesystem::path& path) &&;

 private:
  StoredModel(std::filesystem::path path, InputFiles& files)
      : path_(std::move(path)), files_(&files) {}

  TensorReader Reader() const;

  std::filesystem::path path_;
  InputFiles* files_;
  std::shared_ptr<pb::ModelProto> proto_ = std::make_shared<pb::ModelProto>();
  RawData raw_;
};

}  // namespace graft::onnx

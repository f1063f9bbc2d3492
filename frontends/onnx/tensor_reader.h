#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "graft/frontends/model_file.h"
#include "graft/ir/support/file.h"
#include "graft/ir/tensor.h"

namespace graft::onnx {

namespace pb {
class AttributeProto;
class TensorProto;
}  // namespace pb

absl::StatusOr<DType> ToDType(int64_t onnx_type);

// Turns a model's TensorProtos into tensors, without copies where it can.
class TensorReader {
 public:
  // `model` owns the protos that Read is given.
  TensorReader(std::filesystem::path model_path,
               std::shared_ptr<const void> model, StandIn stand_in)
      : model_path_(std::move(model_path)),
        model_(std::move(model)),
        stand_in_(std::move(stand_in)) {}

  absl::StatusOr<Tensor> Read(const pb::TensorProto& proto);

 private:
  absl::StatusOr<Tensor> ReadExternal(const pb::TensorProto& proto, DType dtype,
                                      Extents shape);
  absl::StatusOr<MappedFile> Open(const std::string& location);

  std::filesystem::path model_path_;
  std::shared_ptr<const void> model_;
  StandIn stand_in_;
  std::map<std::string, MappedFile> files_;
};

}  // namespace graft::onnx

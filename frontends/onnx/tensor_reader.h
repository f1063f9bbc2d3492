#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>

#include "graft/frontends/onnx/model_parser.h"
#include "graft/frontends/quantised/field.h"
#include "graft/frontends/quantised/pack_weights.h"
#include "graft/ir/graph.h"
#include "graft/ir/support/file.h"
#include "graft/ir/tensor.h"

namespace graft::onnx {

namespace pb {
class AttributeProto;
class TypeProto;
class GraphProto;
}  // namespace pb

absl::StatusOr<DType> ToDType(int64_t onnx_type);
int32_t ToElementType(DType dtype);
// Of the narrow types that only quantised weights have, such as int4.
std::optional<quantised::NumberType> NarrowType(int64_t onnx_type);

// Turns a model's TensorProtos into tensors, without copies where it can.
class TensorReader {
 public:
  using Known = std::map<const pb::TensorProto*, Tensor>;
  using Packed = std::shared_ptr<quantised::PackedTensors>;

  // `model` owns the protos that Read is given, but for their `raw` data.
  TensorReader(std::filesystem::path model_path,
               std::shared_ptr<const void> model, InputFiles& files,
               RawData raw, StandIn stand_in)
      : model_path_(std::move(model_path)),
        model_(std::move(model)),
        stand_in_(std::move(stand_in)),
        files_(&files),
        raw_(std::move(raw)) {}
  // One that has what another has read, in place of the model's files.
  TensorReader(std::shared_ptr<const void> model, Known known,
               Packed packed = std::make_shared<quantised::PackedTensors>())
      : model_(std::move(model)),
        read_(std::move(known)),
        packed_(std::move(packed)) {}

  // Each weight stands in for the initializer of its name.
  absl::Status Replace(const pb::GraphProto& graph, TensorMap weights);
  absl::StatusOr<Tensor> Read(const pb::TensorProto& proto);
  // For any element type: the raw data. If there is none, that which a
  // narrow type would have, or else the whole proto.
  absl::StatusOr<Tensor> ReadBytes(const pb::TensorProto& proto);
  // Where the bytes of a tensor with external data are.
  absl::StatusOr<FileRange> Locate(const pb::TensorProto& proto);
  const Known& known() const { return read_; }

  // Only a packed form of the tensor is needed, so it need not be read itself.
  void NotePacked(const Tensor& tensor) {
    only_packed_.insert(tensor.identity());
  }
  bool IsPacked(const Tensor& tensor) const {
    return only_packed_.contains(tensor.identity());
  }
  const Packed& packed() const { return packed_; }

 private:
  absl::StatusOr<Tensor> Decode(const pb::TensorProto& proto);
  absl::StatusOr<Tensor> DecodeBytes(const pb::TensorProto& proto);
  absl::StatusOr<Tensor> ReadExternal(const pb::TensorProto& proto, DType dtype,
                                      Extents shape);
  absl::StatusOr<FileRange> Open(const std::string& location);

  std::filesystem::path model_path_;
  std::shared_ptr<const void> model_;
  StandIn stand_in_;
  InputFiles* files_ = nullptr;
  RawData raw_;
  std::map<std::filesystem::path, FileRange> opened_;
  // Tied weights may name the same bytes.
  std::map<std::tuple<const InputFile*, int64_t, DType, Extents>, Tensor>
      external_;
  // So that what must be copied is copied once.
  Known read_;
  Packed packed_ = std::make_shared<quantised::PackedTensors>();
  std::set<const void*> only_packed_;
};

}  // namespace graft::onnx

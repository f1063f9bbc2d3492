#pragma once

#include <map>
#include <string_view>

namespace graft::onnx {

namespace pb {
class ModelProto;
class TensorProto;
}  // namespace pb

// Where the `raw_data` of initializers is, in the bytes of their model.
using RawData = std::map<const pb::TensorProto*, std::string_view>;

// As ModelProto::ParseFromArray, but the `raw_data` of the main graph's
// initializers is not copied, nor even read: it is noted in `raw`.
bool ParseModel(std::string_view bytes, pb::ModelProto& model, RawData& raw);

}  // namespace graft::onnx

#pragma once

#include <map>

#include "graft/ir/file_range.h"

namespace graft::onnx {

namespace pb {
class ModelProto;
class TensorProto;
}  // namespace pb

// Where the `raw_data` of initializers is, in the file of their model.
using RawData = std::map<const pb::TensorProto*, FileRange>;

// As ModelProto::ParseFromArray, but the `raw_data` of the main graph's
// initializers is not copied, nor even read: it is noted in `raw`.
bool ParseModel(const FileRange& bytes, pb::ModelProto& model, RawData& raw);

}  // namespace graft::onnx

#pragma once

#include <map>

#include "graft/ir/file_range.h"

namespace graft::onnx {

namespace pb {
class ModelProto;
class TensorProto;
}  // namespace pb

// From this one on, an initializer that is also an input is only its default.
inline constexpr int64_t kOverridingIrVersion = 4;

// Where the `raw_data` of initializers is, in the file of their model.
using RawData = std::map<const pb::TensorProto*, FileRange>;

// As ModelProto::ParseFromArray, but the `raw_data` of the main graph's
// initializers is not copied, nor even read: it is noted in the result.
absl::StatusOr<RawData> ParseModel(const FileRange& bytes,
                                   pb::ModelProto& model);

}  // namespace graft::onnx

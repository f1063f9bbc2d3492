// `graft opt -o OUT.onnx`.
#pragma once

#include "graft/tools/commands.h"

namespace graft::tools {

absl::Status OptimiseOnnx(const Arguments& arguments);

}  // namespace graft::tools

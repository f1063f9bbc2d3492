// graft_onnx_splice.
#include "graft/runtime/onnx/splice.h"

#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"

namespace graft::c {
namespace {

absl::Status SpliceFile(const char* path, const char* output,
                        const graft_options* given, char** json) {
  GRAFT_RETURN_IF_ERROR(ClearOutput("json", json));
  GRAFT_RETURN_IF_ERROR(NotNull({{"path", path}, {"output", output}}));
  GRAFT_ASSIGN_OR_RETURN(const Options options, ReadOptions(given));
  GRAFT_ASSIGN_OR_RETURN(const SpliceReport report,
                         SpliceAttention(path, output, options.arm));
  *json = NewString(report.ToJson());
  return absl::OkStatus();
}

}  // namespace
}  // namespace graft::c

graft_status graft_onnx_splice(const char* path, const char* output,
                               const graft_options* options, char** json) {
  return graft::c::Guard(
      [&] { return graft::c::SpliceFile(path, output, options, json); });
}

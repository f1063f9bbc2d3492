#include "graft/runtime/c/generation.h"

#include "graft/passes/convert_precision.h"
#include "graft/runtime/c/tensors.h"

namespace graft::c {

absl::StatusOr<GenerativeModel> ReadGenerativeModel(const graft_model* model) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"model", model}}));
  GRAFT_RETURN_IF_ERROR(model->config.status());
  return GenerativeModel{
      .decoder = model->graph, .config = *model->config, .files = model->files};
}

absl::StatusOr<GenerativeModel> OpenGenerativeModel(const char* path,
                                                    const DLDataType* dtype) {
  GRAFT_RETURN_IF_ERROR(NotNull({{"path", path}}));
  if (dtype == nullptr) return graft::OpenGenerativeModel(path);
  GRAFT_ASSIGN_OR_RETURN(const DType half, FromDlpack(*dtype));
  return graft::OpenGenerativeModel(path, [half](const Graph& graph) {
    return ConvertPrecision(graph, half);
  });
}

}  // namespace graft::c

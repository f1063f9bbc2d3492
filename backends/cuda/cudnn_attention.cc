#include "graft/backends/cuda/cudnn_attention.h"

#include "graft/backends/cuda/dynamic_library.h"
#include "graft/ir/support/status.h"

#ifdef GRAFT_HAVE_CUDNN

#include <cudnn_frontend.h>

// The front end looks cuDNN's functions up through this.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace graft::cuda {
namespace {

namespace fe = cudnn_frontend;

// Indexes CudnnOperands for cuDNN.
enum Operand : uint8_t { kQuery = 1, kKey, kValue, kOutput };

const absl::Status& LoadCudnn() {
  static const auto* const kStatus = new absl::Status([]() -> absl::Status {
    GRAFT_ASSIGN_OR_RETURN(const DynamicLibrary library,
                           DynamicLibrary::Open({"libcudnn.so.9"}));
    fe::cudnn_dlhandle = library.handle();
    return absl::OkStatus();
  }());
  return *kStatus;
}

// The front end throws when a library that it needs is missing.
template <class Call>
absl::Status Guarded(Call call) {
  try {
    fe::error_t error = call();
    return error.is_good() ? absl::OkStatus()
                           : Unavailable("cuDNN: {}", error.get_message());
  } catch (const std::exception& exception) {
    return Unavailable("cuDNN: {}", exception.what());
  }
}

std::shared_ptr<fe::graph::Graph> Describe(const CudnnOperands& like,
                                           float scale) {
  auto graph = std::make_shared<fe::graph::Graph>();
  graph
      ->set_io_data_type(like.query.dtype == DType::kF16
                             ? fe::DataType_t::HALF
                             : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto input = [&](Operand id, const TensorRef& tensor) {
    return graph->tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_dim(tensor.shape)
                             .set_stride(tensor.strides));
  };
  const auto results = graph->sdpa(
      input(kQuery, like.query), input(kKey, like.key),
      input(kValue, like.value),
      fe::graph::SDPA_attributes().set_generate_stats(false).set_attn_scale(
          scale));
  results[0]
      ->set_output(true)
      .set_uid(kOutput)
      .set_dim(like.output.shape)
      .set_stride(like.output.strides);
  return graph;
}

}  // namespace

absl::StatusOr<std::string> CudnnVersion() {
  GRAFT_RETURN_IF_ERROR(LoadCudnn());
  const size_t version = fe::detail::get_backend_version();
  return fmt::format("{}.{}", version / 10000, version / 100 % 100);
}

absl::StatusOr<CudnnAttention> PlanCudnnAttention(const Gpu& gpu,
                                                  const CudnnOperands& like,
                                                  float scale,
                                                  StreamHandle stream) {
  GRAFT_RETURN_IF_ERROR(LoadCudnn());
  const Gpu::Scope scope(gpu);
  cudnnHandle_t created = nullptr;
  if (fe::detail::create_handle(&created) != CUDNN_STATUS_SUCCESS)
    return Unavailable("cuDNN does not start");
  const std::shared_ptr<cudnnContext> handle(created,
                                             fe::detail::destroy_handle);
  fe::detail::set_stream(created, stream);
  const std::shared_ptr<fe::graph::Graph> graph = Describe(like, scale);
  GRAFT_RETURN_IF_ERROR(
      Guarded([&] { return graph->build(created, {fe::HeurMode_t::A}); }));
  GRAFT_ASSIGN_OR_RETURN(const Buffer workspace,
                         gpu.Allocate(graph->get_workspace_size()));
  return [&gpu, handle, graph, workspace](const CudnnOperands& operands) {
    const Gpu::Scope inner(gpu);
    std::unordered_map<int64_t, void*> addresses = {
        {kQuery, operands.query.data},
        {kKey, operands.key.data},
        {kValue, operands.value.data},
        {kOutput, operands.output.data}};
    return Guarded([&] {
      return graph->execute(handle.get(), addresses, workspace.get());
    });
  };
}

}  // namespace graft::cuda

#else

namespace graft::cuda {

absl::StatusOr<std::string> CudnnVersion() {
  return Unavailable("this build found no headers of cuDNN and its front end");
}

absl::StatusOr<CudnnAttention> PlanCudnnAttention(const Gpu&,
                                                  const CudnnOperands&, float,
                                                  StreamHandle) {
  return CudnnVersion().status();
}

}  // namespace graft::cuda

#endif

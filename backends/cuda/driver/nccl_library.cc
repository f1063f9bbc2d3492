#include "graft/backends/cuda/driver/nccl_library.h"

#include "graft/backends/cuda/driver/dynamic_library.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// The first that takes bf16.
constexpr int kLeastVersion = 21000;

absl::StatusOr<NcclApi> OpenNcclLibrary() {
  GRAFT_ASSIGN_OR_RETURN(DynamicLibrary library,
                         DynamicLibrary::Open({"libnccl.so.2"}));
  NcclApi api;
  int (*get_version)(int*) = nullptr;
  library.Bind(get_version, "ncclGetVersion");
  library.Bind(api.get_unique_id, "ncclGetUniqueId");
  library.Bind(api.init_rank, "ncclCommInitRank");
  library.Bind(api.abort, "ncclCommAbort");
  library.Bind(api.all_reduce, "ncclAllReduce");
  library.Bind(api.all_gather, "ncclAllGather");
  library.Bind(api.error_string, "ncclGetErrorString");
  GRAFT_RETURN_IF_ERROR(library.status());
  GRAFT_RETURN_IF_ERROR(api.Check(get_version(&api.version), "ncclGetVersion"));
  if (api.version < kLeastVersion)
    return Unavailable("NCCL is older than 2.10");
  return api;
}

}  // namespace

absl::Status NcclApi::Check(int result, const char* call) const {
  return result == 0 ? absl::OkStatus()
                     : Unavailable("{}: {}", call, error_string(result));
}

absl::StatusOr<std::string> NcclVersion() {
  GRAFT_RETURN_IF_ERROR(LoadNccl().status());
  const int version = LoadNccl()->version;
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100,
                     version % 100);
}

const absl::StatusOr<NcclApi>& LoadNccl() {
  static const auto* const kApi =
      new absl::StatusOr<NcclApi>(OpenNcclLibrary());
  return *kApi;
}

}  // namespace graft::cuda

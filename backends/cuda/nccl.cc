// The collectives of GPUs.
#include <cstdlib>
#include <future>
#include <thread>

#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/cuda_device.h"
#include "graft/backends/cuda/driver/driver.h"
#include "graft/backends/cuda/driver/nccl_library.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

constexpr int kFirstToShareGpus = 23000;

NcclApi::Type NcclTypeOf(DType dtype) {
  switch (dtype) {
    case DType::kF16:
      return NcclApi::kF16;
    case DType::kBF16:
      return NcclApi::kBF16;
    case DType::kF64:
      return NcclApi::kF64;
    case DType::kI32:
      return NcclApi::kI32;
    case DType::kI64:
      return NcclApi::kI64;
    default:
      return NcclApi::kF32;
  }
}

class Nccl : public Collectives {
 public:
  Nccl(const NcclApi& api, const Gpu& gpu, void* comm)
      : api_(api), gpu_(gpu), comm_(comm) {}
  ~Nccl() override { End(); }

  absl::Status AllReduce(const TensorRef& data, void* stream) override {
    return Call("ncclAllReduce", [&] {
      return api_.all_reduce(data.data, data.data, data.size(),
                             NcclTypeOf(data.dtype), NcclApi::kSum, comm_,
                             stream);
    });
  }

  absl::Status AllGather(const TensorRef& part, void* all,
                         void* stream) override {
    return Call("ncclAllGather", [&] {
      return api_.all_gather(part.data, all, part.size() * SizeOf(part.dtype),
                             NcclApi::kU8, comm_, stream);
    });
  }

  void Abort() override { End(); }

 private:
  // A call that takes longer is waiting for a rank, and only an abort ends it.
  static constexpr std::chrono::seconds kLongestCall{2};

  template <class Work>
  absl::Status Call(const char* name, Work work) {
    const std::scoped_lock lock(calling_);
    if (ended_) return Unavailable("{}: the ranks have ended", name);
    const Gpu::Scope scope(gpu_);
    return api_.Check(work(), name);
  }

  // An abort stops the kernels at once, but returns only when all the CUDA
  // graphs that hold them are gone.
  void End() {
    if (ended_.exchange(true)) return;
    ender_ = std::jthread([this] {
      const std::unique_lock lock(calling_, kLongestCall);
      const Gpu::Scope scope(gpu_);
      api_.abort(comm_);
    });
  }

  const NcclApi& api_;
  const Gpu& gpu_;
  void* const comm_;
  std::timed_mutex calling_;
  std::atomic<bool> ended_ = false;
  std::jthread ender_;
};

absl::StatusOr<std::unique_ptr<Collectives>> Connect(const NcclApi& api,
                                                     const Gpu& gpu,
                                                     NcclApi::Id id, int rank,
                                                     int ranks) {
  const Gpu::Scope scope(gpu);
  void* comm = nullptr;
  GRAFT_RETURN_IF_ERROR(
      api.Check(api.init_rank(&comm, ranks, id, rank), "ncclCommInitRank"));
  return std::make_unique<Nccl>(api, gpu, comm);
}

}  // namespace

std::string IdentityOf(const DeviceInfo& gpu) {
  CUdevice device = 0;
  CUuuid id = {};
  Driver().cuDeviceGet(&device, gpu.ordinal);
  Driver().cuDeviceGetUuid(&id, device);
  return {id.bytes, sizeof(id.bytes)};
}

absl::Status CheckNccl(bool shares_gpu) {
  const absl::StatusOr<NcclApi>& api = LoadNccl();
  if (!api.ok())
    return Unavailable(
        "ranks on GPUs need NCCL, as from the package nvidia-nccl-cu13: {}",
        Message(api.status()));
  const char* allowed = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  // With this, NCCL takes the processes to be on different machines.
  if (std::getenv("NCCL_HOSTID") != nullptr) return absl::OkStatus();
  if (!shares_gpu || (api->version >= kFirstToShareGpus && allowed != nullptr &&
                      std::string_view(allowed) == "1"))
    return absl::OkStatus();
  return InvalidArgument(
      "two ranks have the same GPU, which NCCL allows from 2.30 on, for tests, "
      "with NCCL_MULTI_RANK_GPU_ENABLE=1; this is NCCL {}",
      NcclVersion().value_or(""));
}

absl::StatusOr<std::unique_ptr<Collectives>> OpenNccl(Device& device, int rank,
                                                      Communicator& peers) {
  GRAFT_RETURN_IF_ERROR(CheckNccl(false));
  const NcclApi& api = *LoadNccl();
  GRAFT_ASSIGN_OR_RETURN(const Gpu* gpu, Gpu::Open(device.info().ordinal));
  NcclApi::Id id = {};
  if (rank == 0)
    GRAFT_RETURN_IF_ERROR(api.Check(api.get_unique_id(&id), "ncclGetUniqueId"));
  GRAFT_ASSIGN_OR_RETURN(
      const std::vector<std::string> ids,
      peers.Exchange("NCCL's id", {id.bytes.data(), id.bytes.size()}));
  ids[0].copy(id.bytes.data(), id.bytes.size());
  // Nothing ends NCCL's wait for a rank that has died, so it is left behind.
  std::packaged_task<absl::StatusOr<std::unique_ptr<Collectives>>()> connect(
      [&api, gpu, id, rank, ranks = peers.ranks()] {
        return Connect(api, *gpu, id, rank, ranks);
      });
  auto connected = connect.get_future();
  std::thread(std::move(connect)).detach();
  while (connected.wait_for(Interrupt::kInterval) !=
         std::future_status::ready) {
    GRAFT_RETURN_IF_ERROR(peers.status());
    CheckInterrupt();
  }
  return connected.get();
}

}  // namespace graft::cuda

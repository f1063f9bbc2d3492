// AllocateOnStream: memory for callers that bring no workspace.
#include <algorithm>
#include <bit>
#include <list>
#include <thread>

#include "graft/backends/cuda/caller.h"
#include "graft/backends/cuda/context/gpu.h"
#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

// Memory beyond this that no call is using goes back to the driver.
constexpr int64_t kKeptBytes = int64_t{256} << 20;
constexpr size_t kKeptBlocks = 64;
// A graph's nodes for allocation cost microseconds, but let graphs share
// memory. They serve sizes above this, whose calls are long.
constexpr int64_t kMostOwnedBytes = int64_t{64} << 20;
constexpr int64_t kLeastBlockBytes = 256 << 10;

// Bound at the first capture.
struct CaptureApi {
  CUresult (*describe)(CUstream, CUstreamCaptureStatus*, cuuint64_t* id,
                       CUgraph*, const CUgraphNode**, size_t*) = nullptr;
  decltype(&cuUserObjectCreate) create_object = nullptr;
  decltype(&cuGraphRetainUserObject) give_to_graph = nullptr;
};

absl::StatusOr<CaptureApi> BindCaptureApi() {
  GRAFT_ASSIGN_OR_RETURN(DynamicLibrary library,
                         DynamicLibrary::Open({"libcuda.so.1"}));
  CaptureApi api;
  library.Bind(api.describe, "cuStreamGetCaptureInfo_v2");
  library.Bind(api.create_object, "cuUserObjectCreate");
  library.Bind(api.give_to_graph, "cuGraphRetainUserObject");
  GRAFT_RETURN_IF_ERROR(library.status());
  return api;
}

// Calls of one queue run one after another, so they can share a block.
struct CallQueue {
  CUstream stream = nullptr;
  std::thread::id thread;  // Where the handle stands for a stream of each.
  cuuint64_t capture = 0;

  bool operator==(const CallQueue&) const = default;
};

struct Block {
  Buffer memory;
  int64_t bytes = 0;
  CallQueue queue;
  std::atomic<bool> lent = false;
  std::atomic<bool> in_graph = false;  // The driver clears it.
  // Outside graphs: the end of its last call.
  std::shared_ptr<CUevent_st> last_use;
};

// One for each GPU, for the life of the process.
class Lender {
 public:
  explicit Lender(const Gpu& gpu) : gpu_(gpu) {
    CUdevice device = 0;
    Driver().cuDeviceGet(&device, gpu.info().ordinal);
    int pools = 0;
    Driver().cuDeviceGetAttribute(
        &pools, CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device);
    has_pools_ = pools != 0;
  }

  absl::StatusOr<Buffer> Lend(int64_t bytes, CUstream stream) {
    const Gpu::Scope scope(gpu_);
    const RelaxedCapture relaxed;
    GRAFT_ASSIGN_OR_RETURN(const bool captured, gpu_.IsRecording(stream));
    const std::scoped_lock lock(mutex_);
    if (has_pools_ && (!captured || bytes > kMostOwnedBytes))
      return FromPool(bytes, stream);
    const CallQueue queue{stream, stream == CU_STREAM_PER_THREAD
                                      ? std::this_thread::get_id()
                                      : std::thread::id()};
    return captured ? ForGraph(bytes, queue) : ForStream(bytes, queue);
  }

 private:
  // The process's default pool belongs to the caller, so Graft has its own.
  absl::Status OpenPool() {
    CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = gpu_.info().ordinal;
    CUmemoryPool made = nullptr;
    GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuMemPoolCreate, &made, &properties));
    pool_ = made;
    cuuint64_t kept = kKeptBytes;
    return GRAFT_CU(cuMemPoolSetAttribute, pool_,
                    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
  }

  absl::StatusOr<Buffer> FromPool(int64_t bytes, CUstream stream) {
    if (pool_ == nullptr) GRAFT_RETURN_IF_ERROR(OpenPool());
    CUdeviceptr address = 0;
    const CUresult result = Driver().cuMemAllocFromPoolAsync(
        &address, std::max<int64_t>(bytes, 1), pool_, stream);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
      return ResourceExhausted("cannot allocate a workspace of {} bytes on {}",
                               bytes, gpu_.info().ToString());
    }
    GRAFT_RETURN_IF_ERROR(Check(result, "cuMemAllocFromPoolAsync"));
    return Buffer(reinterpret_cast<void*>(address), [this, stream](void* data) {
      const Gpu::Scope scope(gpu_);
      const RelaxedCapture relaxed;
      Driver().cuMemFreeAsync(ToDevicePointer(data), stream);
    });
  }

  // The block stays with the graph and its instances, until the last is gone.
  absl::StatusOr<Buffer> ForGraph(int64_t bytes, CallQueue queue) {
    static const auto* const kApi = new absl::StatusOr(BindCaptureApi());
    GRAFT_ASSIGN_OR_RETURN(const CaptureApi api, *kApi);
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUgraph graph = nullptr;
    GRAFT_RETURN_IF_ERROR(
        Check(api.describe(queue.stream, &status, &queue.capture, &graph,
                           nullptr, nullptr),
              "cuStreamGetCaptureInfo"));
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE)
      return InvalidArgument("an earlier error has ended the stream's capture");
    Block* block = Find(bytes, [&](const Block& known) {
      return known.in_graph && known.queue == queue;
    });
    if (block == nullptr) {
      GRAFT_ASSIGN_OR_RETURN(block, Unowned(bytes));
      CUuserObject object = nullptr;
      const CUhostFn release = [](void* owned) {
        static_cast<Block*>(owned)->in_graph = false;
      };
      GRAFT_RETURN_IF_ERROR(
          Check(api.create_object(&object, block, release, 1,
                                  CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
                "cuUserObjectCreate"));
      block->in_graph = true;
      GRAFT_RETURN_IF_ERROR(
          Check(api.give_to_graph(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
                "cuGraphRetainUserObject"));
      block->queue = queue;
    }
    block->lent = true;
    return Buffer(block->memory.get(), [block](void*) { block->lent = false; });
  }

  // For a GPU without pools. A handle may name a new stream while work of the
  // old one still runs, hence the event.
  absl::StatusOr<Buffer> ForStream(int64_t bytes, const CallQueue& queue) {
    Block* block = Find(bytes, [&](const Block& known) {
      return known.last_use != nullptr && known.queue == queue;
    });
    if (block == nullptr) {
      Trim();
      CUevent event = nullptr;
      GRAFT_RETURN_IF_ERROR(
          GRAFT_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
      std::shared_ptr<CUevent_st> last_use(event, Driver().cuEventDestroy);
      GRAFT_ASSIGN_OR_RETURN(block, Unowned(bytes));
      block->last_use = std::move(last_use);
      block->queue = queue;
    }
    GRAFT_RETURN_IF_ERROR(
        GRAFT_CU(cuStreamWaitEvent, queue.stream, block->last_use.get(), 0));
    block->lent = true;
    return Buffer(block->memory.get(), [this, block](void*) {
      const Gpu::Scope scope(gpu_);
      Driver().cuEventRecord(block->last_use.get(), block->queue.stream);
      block->lent = false;
    });
  }

  // Moves it to the end of the list, which is thus in the order of use.
  template <class Test>
  Block* Find(int64_t bytes, Test test) {
    const auto found = std::ranges::find_if(blocks_, [&](const Block& block) {
      return !block.lent && block.bytes >= bytes && test(block);
    });
    if (found == blocks_.end()) return nullptr;
    blocks_.splice(blocks_.end(), blocks_, found);
    return &*found;
  }

  // One that a graph has left behind, or else a new one.
  absl::StatusOr<Block*> Unowned(int64_t bytes) {
    bytes = std::max(bytes, kLeastBlockBytes);
    const auto step = static_cast<int64_t>(std::bit_floor<uint64_t>(bytes));
    bytes = RoundUp(bytes, bytes > kMostOwnedBytes ? step / 8 : step);
    Block* block = Find(bytes, [&](const Block& known) {
      return !known.in_graph && known.last_use == nullptr &&
             known.bytes == bytes;
    });
    if (block != nullptr) return block;
    GRAFT_ASSIGN_OR_RETURN(Buffer memory,
                           In("the workspace", gpu_.Allocate(bytes)));
    block = &blocks_.emplace_back();
    block->memory = std::move(memory);
    block->bytes = bytes;
    return block;
  }

  // Frees the blocks beyond those that are kept, once their work is done.
  void Trim() {
    int64_t bytes = 0;
    size_t count = 0;
    for (auto block = blocks_.end(); block != blocks_.begin();) {
      --block;
      if (block->lent || block->in_graph) continue;
      bytes += block->bytes;
      if (bytes <= kKeptBytes && ++count <= kKeptBlocks) continue;
      if (block->last_use) Driver().cuEventSynchronize(block->last_use.get());
      block = blocks_.erase(block);
    }
  }

  const Gpu& gpu_;
  bool has_pools_ = false;
  std::mutex mutex_;
  CUmemoryPool pool_ = nullptr;
  std::list<Block> blocks_;
};

}  // namespace

absl::StatusOr<Buffer> AllocateOnStream(int ordinal, int64_t bytes,
                                        void* stream) {
  struct Lenders {
    std::mutex mutex;
    std::map<int, Lender> by_gpu;
  };
  static auto* const kLenders = new Lenders;
  GRAFT_ASSIGN_OR_RETURN(const Gpu* const gpu, Gpu::Open(ordinal));
  std::unique_lock lock(kLenders->mutex);
  Lender& lender = kLenders->by_gpu.try_emplace(ordinal, *gpu).first->second;
  lock.unlock();
  return lender.Lend(bytes, static_cast<CUstream>(stream));
}

}  // namespace graft::cuda

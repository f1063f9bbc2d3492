#include "graft/backends/cuda/context/marker.h"

#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {
namespace {

class EventMarker : public Marker {
 public:
  EventMarker(const Gpu& gpu, StreamHandle queue,
              std::shared_ptr<CUstream_st> reader, CUevent event)
      : gpu_(gpu),
        queue_(queue),
        reader_(std::move(reader)),
        event_(event, Driver().cuEventDestroy) {}

  absl::Status Set() override {
    const Gpu::Scope scope(gpu_);
    return GRAFT_CU(cuEventRecord, event_.get(), queue_);
  }

  absl::Status Wait() override {
    const Gpu::Scope scope(gpu_);
    return GRAFT_CU(cuEventSynchronize, event_.get());
  }

  absl::Status Read(void* to, const void* from, int64_t bytes) override {
    GRAFT_RETURN_IF_ERROR(Wait());
    return gpu_.Read(to, from, bytes, reader_.get());
  }

 private:
  const Gpu& gpu_;
  StreamHandle queue_;
  std::shared_ptr<CUstream_st> reader_;
  std::shared_ptr<CUevent_st> event_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Marker>> NewMarker(const Gpu& gpu,
                                                  StreamHandle queue) {
  const Gpu::Scope scope(gpu);
  GRAFT_ASSIGN_OR_RETURN(auto reader, gpu.NewStream());
  CUevent event = nullptr;
  GRAFT_RETURN_IF_ERROR(
      GRAFT_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
  return std::make_unique<EventMarker>(gpu, queue, std::move(reader), event);
}

}  // namespace graft::cuda

#include "graft/backends/cuda/context/queue.h"

#include <absl/cleanup/cleanup.h>

#include "graft/backends/cuda/driver/driver.h"

namespace graft::cuda {

absl::Status Queue::Mark(StreamHandle stream) {
  if (event_ == nullptr) {
    CUevent event = nullptr;
    GRAFT_RETURN_IF_ERROR(
        GRAFT_CU(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    event_.reset(event, Driver().cuEventDestroy);
  }
  return GRAFT_CU(cuEventRecord, event_.get(), stream);
}

absl::StatusOr<StreamHandle> Queue::Next() {
  // A capture cannot wait for work outside it. Whoever replays it orders that.
  if (current_ == last_ || captured_) return current_;
  const Gpu::Scope scope(gpu_);
  if (last_ == own()) GRAFT_RETURN_IF_ERROR(Mark(last_));
  GRAFT_RETURN_IF_ERROR(GRAFT_CU(cuStreamWaitEvent, current_, event_.get(), 0));
  return last_ = current_;
}

absl::Status Queue::Lend(StreamHandle stream,
                         absl::FunctionRef<absl::Status()> work) {
  const Gpu::Scope scope(gpu_);
  GRAFT_ASSIGN_OR_RETURN(captured_, gpu_.IsRecording(stream));
  current_ = stream;
  lent_ = true;
  const absl::Cleanup take_back = [&] {
    current_ = own();
    lent_ = captured_ = false;
  };
  absl::Status status = work();
  if (last_ == stream && stream != own() && !captured_)
    status.Update(Mark(stream));
  return status;
}

}  // namespace graft::cuda

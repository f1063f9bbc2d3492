// One order of work, over a device's own stream and those of its callers.
#pragma once

#include "graft/backends/cuda/context/gpu.h"

struct CUevent_st;  // NOLINT(readability-identifier-naming): the driver's.

namespace graft::cuda {

class Queue {
 public:
  Queue(const Gpu& gpu, std::shared_ptr<CUstream_st> own)
      : gpu_(gpu),
        own_(std::move(own)),
        current_(own_.get()),
        last_(current_) {}

  // Work that is queued here directly is not ordered after a caller's.
  StreamHandle own() const { return own_.get(); }
  // Where the next work goes. It will follow all earlier work.
  absl::StatusOr<StreamHandle> Next();

  // Makes `stream` the one for what `work` queues.
  absl::Status Lend(StreamHandle stream,
                    absl::FunctionRef<absl::Status()> work);
  bool is_lent() const { return lent_; }
  bool is_captured() const { return captured_; }

 private:
  absl::Status Mark(StreamHandle stream);

  const Gpu& gpu_;
  std::shared_ptr<CUstream_st> own_;
  StreamHandle current_;
  // Where work went last. If that is a caller's, which may be gone by now, the
  // event stands behind the work.
  StreamHandle last_;
  std::shared_ptr<CUevent_st> event_;
  bool lent_ = false;
  bool captured_ = false;
};

}  // namespace graft::cuda

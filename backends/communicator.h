// How a device that is one of several ranks reaches the others.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include <string>
#include <string_view>
#include <vector>

#include "graft/backends/tensor_ref.h"

namespace graft {

// The collective ops, on dense tensors. A GPU queues them on `stream`.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual absl::Status AllReduce(const TensorRef& data, void* stream) = 0;
  virtual absl::Status AllGather(const TensorRef& part, void* all,
                                 void* stream) = 0;
  // From any thread: ends those that wait for a rank that will not come.
  virtual void Abort() {}
};

// All ranks make the same calls in the same order. Once one of them has failed,
// ended or stalled, each call fails with a message that names it.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int ranks() const = 0;
  // Those that have the memory of this rank's device, with itself.
  virtual int sharers() const = 0;
  virtual Collectives& collectives() = 0;
  // What each rank has offered. They must agree on the topic.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view topic, std::string_view offer) = 0;
  // Calls `queue`, which queues so many collectives on a GPU, once the other
  // ranks of this process are about to, and returns once they have. To load a
  // kernel or free memory may wait for all queued work, even another rank's, so
  // no rank may do it while a collective lacks one of them.
  virtual absl::Status QueueTogether(
      int64_t collectives, absl::FunctionRef<absl::Status()> queue) = 0;
  // Tells the others that this rank has not stalled.
  virtual void Advance() = 0;
  virtual absl::Status status() const = 0;
};

class Device;

// The least that any rank could allocate now, so that all plan alike. They call
// it together.
absl::StatusOr<int64_t> FreeBytesOfEachRank(const Device& device);

}  // namespace graft

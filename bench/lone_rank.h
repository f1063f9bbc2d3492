// Stands in for the other ranks, so that one's shard can be timed on its own.
#pragma once

#include "graft/backends/communicator.h"
#include "graft/backends/device.h"
#include "graft/ir/support/status.h"

namespace graft::bench {

// The others add zeros to a sum, and have the same parts to gather.
class LoneRank : public Communicator, Collectives {
 public:
  LoneRank(Device& device, int ranks) : device_(device), ranks_(ranks) {
    if (ranks > 1) device.set_communicator(this);
  }
  ~LoneRank() override { device_.set_communicator(nullptr); }

  int ranks() const override { return ranks_; }
  int sharers() const override { return 1; }
  Collectives& collectives() override { return *this; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view, std::string_view offer) override {
    return std::vector(ranks_, std::string(offer));
  }
  absl::Status QueueTogether(int64_t,
                             absl::FunctionRef<absl::Status()> queue) override {
    return queue();
  }
  void Advance() override {}
  absl::Status status() const override { return absl::OkStatus(); }

 private:
  absl::Status AllReduce(const TensorRef&, void*) override {
    return absl::OkStatus();
  }

  absl::Status AllGather(const TensorRef& part, void* all, void*) override {
    const int64_t bytes = part.size() * SizeOf(part.dtype);
    for (int rank = 0; rank < ranks_; ++rank) {
      GRAFT_RETURN_IF_ERROR(device_.Copy(
          static_cast<std::byte*>(all) + rank * bytes, part.data, bytes));
    }
    return absl::OkStatus();
  }

  Device& device_;
  const int ranks_;
};

}  // namespace graft::bench

// Runs claims on the tensors of ONNX Runtime, from any number of threads.
#pragma once

#include <list>
#include <mutex>

#include "graft/runtime/c/session_cache.h"
#include "graft/runtime/provider/claim.h"
#include "graft/runtime/provider/ort.h"

namespace graft::onnx {

// A claim, and the names of what its node in ONNX Runtime takes and gives.
struct FusedNode {
  Claim claim;
  std::string site;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

class Runner {
 public:
  // It opens the device once, to see that it can.
  static absl::StatusOr<std::unique_ptr<Runner>> Create(
      const std::string& device, ArmPolicy arm);

  // The node must outlive the runner's use.
  absl::Status Run(const FusedNode& node, Ort::KernelContext context);

 private:
  // By the keys of their variants, the latest first.
  using Plans = std::list<std::pair<std::string, c::SessionCache>>;

  // What one call has to itself.
  struct Lane {
    std::shared_ptr<Device> device;
    std::map<const FusedNode*, Plans> plans;
  };

  Runner(std::string device, ArmPolicy arm)
      : device_(std::move(device)), arm_(arm) {}

  absl::StatusOr<std::unique_ptr<Lane>> TakeLane();
  absl::StatusOr<c::SessionCache*> PlansFor(const FusedNode& node,
                                            const Claim::Variant& variant,
                                            const Claim::Inputs& inputs,
                                            Lane& lane) const;

  std::string device_;
  ArmPolicy arm_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Lane>> idle_;
};

}  // namespace graft::onnx

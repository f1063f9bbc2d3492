// The execution provider of one session of ONNX Runtime.
#pragma once

#include <absl/functional/function_ref.h>

#include <list>

#include "graft/runtime/provider/runner.h"

namespace graft::onnx {

inline constexpr const char* kProviderName = "GraftExecutionProvider";

// What `call` returns or throws, for ONNX Runtime.
OrtStatus* ToHost(absl::FunctionRef<absl::Status()> call) noexcept;

class Provider : public OrtEp {
 public:
  static absl::StatusOr<std::unique_ptr<Provider>> Create(
      const Ort::ConstSessionOptions& options, const OrtLogger* logger);

 private:
  struct Computation : OrtNodeComputeInfo {
    Computation(FusedNode node, Runner& runner);

    FusedNode node;
    Runner& runner;
  };

  Provider(std::unique_ptr<Runner> runner, const OrtLogger* logger);

  absl::Status ClaimSites(const Ort::ConstGraph& graph,
                          OrtEpGraphSupportInfo* support);
  absl::StatusOr<Computation*> Connect(const Ort::ConstNode& fused);
  void Log(OrtLoggingLevel level, const std::string& text) const;

  std::unique_ptr<Runner> runner_;
  const OrtLogger* logger_;
  std::list<FusedNode> claimed_;  // In the graph that was last asked about.
  std::list<Computation> computations_;
};

}  // namespace graft::onnx

// What every direct kernel call does before it queues anything.
#pragma once

#include <string>
#include <string_view>

#include "graft/passes/gate.h"
#include "graft/runtime/attention.h"

namespace graft {

// That a tensor is present, and that its description is sound.
absl::Status CheckMemory(std::string_view name, const TensorRef& tensor);

absl::Status CheckWorkspace(const CallContext& context, int64_t needed);

// The kernel `wanted`, or else the one that the pass would choose; or why that
// does not admit the problem. A kernel that plans for each shape runs only if
// it is named.
absl::StatusOr<std::string> SelectKernel(const AttentionProblem& problem,
                                         const Device& device,
                                         const std::string& wanted);

}  // namespace graft

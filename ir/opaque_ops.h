// The ops of a model that its importer could only carry along.
#pragma once

#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// How the reason of an opaque op starts if there is no more to say.
inline constexpr std::string_view kUnknownOp = "unknown op";

struct UnsupportedOp {
  std::string op;
  int64_t count = 0;
  std::string node;  // The first.
  std::string reason;
};

// The opaque ops that have a reason, by their target. A graph may be null.
std::vector<UnsupportedOp> UnsupportedOps(
    const std::vector<const Graph*>& graphs);

// An error that lists them all, if there are any.
absl::Status CheckSupported(const std::vector<const Graph*>& graphs);

}  // namespace graft

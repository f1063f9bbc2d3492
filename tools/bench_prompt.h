#pragma once

#include "graft/bench/suites.h"
#include "graft/tools/commands.h"

namespace graft::tools {

// Runs `arguments.suite` at the given sizes, or at its usual ones if there are
// none.
absl::Status BenchPrompts(const DeviceInfo& gpu,
                          const std::vector<bench::DecodeShape>& sizes,
                          const Arguments& arguments);

}  // namespace graft::tools

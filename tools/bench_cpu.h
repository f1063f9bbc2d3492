#pragma once

#include "graft/bench/suites.h"
#include "graft/tools/commands.h"

namespace graft::tools {

// Times `arguments.model` if there is one, else attention at these shapes, or
// the usual attention and products if there are none.
absl::Status BenchCpu(std::vector<bench::DecodeShape> shapes,
                      const Arguments& arguments);

}  // namespace graft::tools

#pragma once

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

namespace graft {

// For warnings. spdlog's default logger would write them among the results, on
// stdout.
inline spdlog::logger StderrLog() {
  return {"graft", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
}

}  // namespace graft

#include "graft/tools/progress_line.h"

#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <string>
#include <utility>

namespace graft::tools {
namespace {

using Clock = std::chrono::steady_clock;

// A command that ends sooner shows nothing.
constexpr std::chrono::milliseconds kDelay(300);
constexpr std::chrono::milliseconds kInterval(100);

class Line {
 public:
  void operator()(std::string_view task, double share) {
    if (share == 1) return Show("");
    const Clock::time_point now = Clock::now();
    // A task's first unit may be long, so its start does not wait its turn.
    if (now < first_ || (share > 0 && now < next_)) return;
    next_ = now + kInterval;
    Show(fmt::format("{}: {}%", task, static_cast<int>(100 * share)));
  }

 private:
  // Needs no escape codes, so any terminal will do.
  void Show(const std::string& text) {
    if (text == shown_) return;
    const std::string blank(std::exchange(shown_, text).size(), ' ');
    std::fputs(fmt::format("\r{}\r{}", blank, text).c_str(), stderr);
  }

  Clock::time_point first_ = Clock::now() + kDelay;
  Clock::time_point next_;
  std::string shown_;
};

}  // namespace

ProgressListener::Report ProgressLine() {
  if (isatty(STDERR_FILENO) == 1) return Line();
  return [](std::string_view, double) {};
}

}  // namespace graft::tools

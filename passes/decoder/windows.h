// Finds the caches of which attention reads only a window, and makes a decoder
// hold only their last rows.
#pragma once

#include <map>
#include <string>

#include "graft/passes/decoder/state_kinds.h"

namespace graft {

struct WindowOptions {
  // A cache is cut only if at most so many earlier rows of it are read.
  int64_t most_rows = 0;
  int64_t spare_rows = 1;  // It gets room for this many more.
};

// A cache that has been cut. Its input holds the last rows before the call.
struct HeldWindow {
  int axis = 0;
  int64_t reach = 0;  // It must hold this many, or all there are.
  int64_t room = 0;   // For those and the new ones.
  std::string rows;   // The symbol for how many it holds.

  bool operator==(const HeldWindow&) const = default;
};

// By the name of the input.
using HeldWindows = std::map<std::string, HeldWindow>;

// `graph` has the sizes of a BoundDecoder, and `forms` are its state. A site
// that reads a window becomes an attention op. It is an error if the rows that
// the model itself drops might be read.
absl::StatusOr<HeldWindows> HoldWindows(Graph& graph, const StateForms& forms,
                                        const WindowOptions& options);

}  // namespace graft

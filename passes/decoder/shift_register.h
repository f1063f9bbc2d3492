// A state that holds the last few of some value, as a short convolution keeps.
#pragma once

#include <optional>

#include "graft/ir/graph.h"

namespace graft {

struct ShiftRegister {
  int64_t axis = 0;
  Value input;  // Its extent on that axis is 1.
};

// Whether `present` is `past` without its first entry, and then one more.
std::optional<ShiftRegister> FindShiftRegister(const Region& body, Value past,
                                               Value present);

}  // namespace graft

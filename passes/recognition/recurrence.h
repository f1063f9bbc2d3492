// One token of a linear recurrence, in any spelling of its products.
#pragma once

#include <set>

#include "graft/passes/recognition/probe.h"

namespace graft::recognition {

struct StateUpdate {
  Value state;
  int updated = 0;          // The sum that is the new state.
  std::set<int> dependent;  // The nodes that follow from the old one.
};

// The probe's root multiplies the new state by a query. This builds arm 1,
// whose second root is that state. A miss for kNoContraction is no near one.
Miss MatchRecurrence(Probe& probe, const StateUpdate& update);

}  // namespace graft::recognition

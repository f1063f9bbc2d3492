// Prints a decoder's state table.
#pragma once

#include "graft/passes/state_table.h"

namespace graft::tools {

// Unless `all`, tensors of one kind and type share a row.
void PrintState(const StateTable& table, bool all);

}  // namespace graft::tools

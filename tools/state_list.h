// A decoder's state table, in the two forms that results are printed in.
#pragma once

#include "graft/passes/state_table.h"
#include "graft/runtime/json.h"

namespace graft::tools {

Json StateAsJson(const StateTable& table);

// Unless `all`, tensors of one kind and type share a row.
void PrintState(const StateTable& table, bool all);

}  // namespace graft::tools

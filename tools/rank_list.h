// How a model is split among ranks, for `explain`.
#pragma once

#include "graft/runtime/rank_report.h"

namespace graft::tools {

void PrintRanks(const RankReport& report, bool all);

}  // namespace graft::tools

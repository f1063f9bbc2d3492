// The loop of one call of Decoder::Generate.
#pragma once

#include "graft/runtime/decode/scheduler.h"

namespace graft {

// Adds from 1 to `count` tokens to each sequence, each just before `on_token`
// is given it. Those that were added stay after a failure.
absl::Status GenerateTokens(Scheduler& scheduler, History& history,
                            int64_t count, GenerateOptions options);

}  // namespace graft

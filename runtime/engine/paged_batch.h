// Runs a decoder's sequences as requests of the engine, where that pays.
#pragma once

#include "graft/runtime/decode/scheduler.h"

namespace graft::engine {

// Several sequences go on pages, so that each costs only its own tokens. A
// single one keeps a dense cache, whose step takes nothing from the host. So do
// those of a model that cannot be packed, or whose state pages would make
// larger or copy.
absl::StatusOr<std::unique_ptr<BatchState>> OpenBatch(
    const DecoderModel& model, std::shared_ptr<Device> device,
    const DecoderOptions& options);

}  // namespace graft::engine

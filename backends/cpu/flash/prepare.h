// What happens to queries and new keys before attention.
#pragma once

#include "graft/backends/calls/call.h"

namespace graft::cpu {

// One query as f32, padded with zeros: after rotary embedding and norm, and
// times the scales of a quantised cache.
void LoadQuery(const attention::Call& call, const attention::Request& request,
               int kv_head, int head, int token, float* to);

// Writes a request's new keys and values of one head into the cache.
void Append(const attention::Call& call, const attention::Request& request,
            int kv_head);

}  // namespace graft::cpu

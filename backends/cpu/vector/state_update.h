// One token of a recurrence, on one head's state.
#pragma once

#include "graft/backends/cpu/vector/vector.h"

namespace graft::cpu {

// Each array is padded to whole vectors with zeros.
struct TokenUpdate {
  const float* decay = nullptr;  // Factors, by channel of the keys.
  const float* key = nullptr;
  const float* query = nullptr;
  const float* value = nullptr;
  float* output = nullptr;
  int64_t head_dim = 0;
  int64_t value_dim = 0;
  bool erases = false;
  float beta = 1;
};

// For a state with a row for each channel of the keys, and of the values.
void UpdateState(const TokenUpdate& token, Matrix state);
void UpdateTransposedState(const TokenUpdate& token, Matrix state);

}  // namespace graft::cpu

// What a generation config asks of a sequence's tokens.
#pragma once

#include "graft/frontends/generative_model.h"

namespace graft {

// A token that a sequence may not pick while it has fewer than `until` tokens.
struct Bar {
  int64_t token = 0;
  int64_t until = 0;

  bool operator==(const Bar&) const = default;
};

// Those of a sequence whose prompt has `fed` tokens.
std::vector<Bar> BarsAfter(const GenerationConfig& config, int64_t fed);

// Drops the tokens that the model cannot pick.
void KeepVocabulary(GenerationConfig& config, int64_t vocabulary);

}  // namespace graft

#include "graft/runtime/decode/generation_rules.h"

#include <algorithm>

namespace graft {

std::vector<Bar> BarsAfter(const GenerationConfig& config, int64_t fed) {
  std::vector<Bar> bars;
  const auto add = [&](const std::vector<int64_t>& tokens, int64_t until) {
    if (until <= fed) return;
    for (const int64_t token : tokens)
      bars.push_back({token, std::min(until, kMaxSymbolValue)});
  };
  add(config.suppressed, kMaxSymbolValue);
  add(config.suppressed_first, fed + (config.forced_first && fed == 1 ? 2 : 1));
  add(config.stop, std::max(config.min_length, fed + config.min_new));
  return bars;
}

void KeepVocabulary(GenerationConfig& config, int64_t vocabulary) {
  const auto outside = [&](int64_t token) {
    return token < 0 || token >= vocabulary;
  };
  for (auto* tokens :
       {&config.stop, &config.suppressed, &config.suppressed_first})
    std::erase_if(*tokens, outside);
  for (auto* token : {&config.forced_first, &config.forced_last}) {
    if (*token && outside(**token)) token->reset();
  }
}

}  // namespace graft

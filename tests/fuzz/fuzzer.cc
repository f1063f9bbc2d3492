// libFuzzer's entry, for the target that GRAFT_FUZZ_TARGET names.
#include <cstdint>

#include "graft/tests/fuzz/targets.h"

#ifndef GRAFT_FUZZ_TARGET
#define GRAFT_FUZZ_TARGET Gir
#endif

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  graft::fuzz::GRAFT_FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}

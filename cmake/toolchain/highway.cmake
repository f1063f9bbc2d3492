# conda-forge's libhwy needs a newer libgcc than manylinux allows. Graft takes from it
# only the choice among its three instruction sets, which GCC can make too.

set(highway_source "${PROJECT_BINARY_DIR}/generated/highway.cc")
file(GENERATE OUTPUT "${highway_source}" CONTENT [[
#include <hwy/targets.h>
namespace hwy {
int64_t SupportedTargets() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("x86-64-v3") || !__builtin_cpu_supports("aes") ||
      !__builtin_cpu_supports("pclmul"))
    return HWY_SSE2;
  return HWY_SSE2 | HWY_AVX2 | (__builtin_cpu_supports("x86-64-v4") ? HWY_AVX3 : 0);
}
ChosenTarget& GetChosenTarget() {
  static ChosenTarget chosen;
  return chosen;
}
}
]])
add_library(graft_highway STATIC "${highway_source}")
target_include_directories(graft_highway SYSTEM PRIVATE "${GRAFT_HIGHWAY_INCLUDE}")
target_compile_options(graft_highway PRIVATE -fPIC)
set(GRAFT_HIGHWAY graft_highway)

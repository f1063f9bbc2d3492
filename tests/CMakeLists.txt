find_package(GTest REQUIRED)
include(GoogleTest)

graft_layer(testing
  support/attention_case.cc support/every_op.cc support/fusion_case.cc
  support/packed_case.cc support/product_case.cc support/random_control.cc
  support/testing.cc
  USES graft::reference GTest::gmock GTest::gtest_main)
target_compile_definitions(graft_testing PRIVATE
  "GRAFT_EXAMPLES=\"${PROJECT_SOURCE_DIR}/examples\"")

graft_layer(testing_packed support/varlen_case.cc
  USES graft::runtime graft::testing)
target_compile_options(graft_testing_packed PRIVATE -O1)

# Each suite links only its own layer, so a wrong dependency fails to link.
function(graft_test name layer)
  add_executable(${name} ${ARGN})
  graft_configure(${name})
  target_link_libraries(${name} PRIVATE graft::${layer} graft::testing)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
endfunction()

foreach(layer ir passes frontends)
  graft_sources(sources ${layer})
  graft_test(${layer}_test ${layer} ${sources})
endforeach()
graft_test(threads_test runtime runtime/threads/threads_test.cc)
graft_test(lowering_test lowering lowering/lowering_test.cc)
graft_sources(sources backends)
graft_fusion_files(fusion_tests test.cc)
graft_test(backends_test runtime ${sources} ${fusion_tests})
graft_sources(sources backends/cpu)
graft_test(cpu_test runtime ${sources})
target_include_directories(cpu_test SYSTEM PRIVATE "${GRAFT_HIGHWAY_INCLUDE}")
graft_sources(sources runtime runtime/decode docs)
graft_test(runtime_test runtime ${sources} fuzz/replay_test.cc)
add_subdirectory(fuzz)
target_link_libraries(runtime_test PRIVATE graft::fuzzing)
graft_sources(sources runtime/engine runtime/ranks)
graft_test(engine_test runtime ${sources})
graft_sources(sources runtime/calls)
graft_test(calls_test runtime ${sources})
target_link_libraries(calls_test PRIVATE graft::testing_packed)
graft_test(library_test graft runtime/c/builder_test.cc runtime/c/c_api_test.cc
           runtime/c/c_kernels_test.cc runtime/c/engine_test.cc)
target_link_libraries(library_test PRIVATE graft::testing_packed
                      nlohmann_json::nlohmann_json)
if(ENABLE_RAPIDCHECK)
  find_package(rapidcheck REQUIRED)
  target_sources(library_test PRIVATE runtime/c/properties_test.cc)
  target_link_libraries(library_test PRIVATE rapidcheck)
endif()
if(GRAFT_HAVE_CUDA)
  set_source_files_properties(${fusion_tests} PROPERTIES
                              COMPILE_DEFINITIONS GRAFT_HAVE_CUDA)
  target_sources(calls_test PRIVATE backends/cuda/candidates_test.cc
    backends/cuda/varlen_stream_test.cc backends/cuda/workspace_test.cc)
  graft_test(compiler_test runtime backends/cuda/compiler_test.cc
    backends/cuda/flash_variants_test.cc backends/cuda/kernel_cache_test.cc
    backends/cuda/waiting_test.cc)
  target_sources(library_test PRIVATE runtime/c/cuflash_test.cc)

  set(two_kernels "${CMAKE_CURRENT_BINARY_DIR}/two_kernels.cc")
  graft_generate_kernels("${two_kernels}" "80-real;90a" "struct Rounding")
  graft_test(precompiled_test common_kernels backends/cuda/precompiled_test.cc
    "${two_kernels}")
  set_target_properties(precompiled_test PROPERTIES GRAFT_OWN_KERNELS ON)
endif()

get_property(suites DIRECTORY PROPERTY BUILDSYSTEM_TARGETS)
# Test code is not worth the time that optimising it takes.
list(REMOVE_ITEM suites graft_testing graft_testing_packed)
foreach(suite IN LISTS suites)
  target_compile_options(${suite} PRIVATE -O0)
endforeach()
graft_precompile(${suites}
  HEADERS ${GRAFT_COMMON_HEADERS} <random> <gmock/gmock.h> <gtest/gtest.h>)

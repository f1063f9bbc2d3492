find_package(GTest REQUIRED)
include(GoogleTest)

graft_layer(testing
  support/attention_case.cc support/every_op.cc support/fusion_case.cc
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

graft_test(ir_test ir ir/dim_test.cc ir/graph_test.cc ir/parallel_test.cc
  ir/text_test.cc)
graft_test(passes_test passes
  passes/arm_request_test.cc
  passes/branch_test.cc passes/convert_precision_test.cc
  passes/hoist_slice_test.cc
  passes/masks_test.cc passes/recognition_test.cc passes/respelling_test.cc
  passes/speller.cc passes/varlen_gate_test.cc)
graft_test(frontends_test frontends frontends/files_test.cc)
graft_test(threads_test runtime runtime/threads_test.cc)
graft_test(lowering_test backends backends/lowering_test.cc)
graft_test(backends_test runtime backends/linear_attention_test.cc
  backends/attention_test.cc backends/fusion_test.cc backends/ops_test.cc
  backends/sample_test.cc)
graft_test(cpu_test runtime
  backends/cpu/kernels_test.cc backends/cpu/score_program_test.cc
  backends/cpu/steps_test.cc)
target_include_directories(cpu_test SYSTEM PRIVATE "${GRAFT_HIGHWAY_INCLUDE}")
graft_test(runtime_test runtime runtime/branch_test.cc runtime/decoder_test.cc
  runtime/session_test.cc runtime/verify_test.cc docs/snippets_test.cc
  fuzz/replay_test.cc)
add_subdirectory(fuzz)
target_link_libraries(runtime_test PRIVATE graft::fuzzing)
graft_test(varlen_test runtime
  runtime/backward_test.cc
  runtime/compat_test.cc runtime/dense_attention_test.cc
  runtime/paged_kv_cache_test.cc runtime/varlen_errors_test.cc
  runtime/varlen_test.cc)
target_link_libraries(varlen_test PRIVATE graft::testing_packed)
graft_test(library_test graft runtime/c_api_test.cc runtime/c_kernels_test.cc)
target_link_libraries(library_test PRIVATE graft::testing_packed)
if(ENABLE_RAPIDCHECK)
  find_package(rapidcheck REQUIRED)
  target_sources(library_test PRIVATE runtime/properties_test.cc)
  target_link_libraries(library_test PRIVATE rapidcheck)
endif()
if(GRAFT_HAVE_CUDA)
  target_sources(varlen_test PRIVATE runtime/varlen_stream_test.cc)
  graft_test(compiler_test runtime backends/compiler_test.cc
    backends/kernel_cache_test.cc)
  target_sources(library_test PRIVATE runtime/cuflash_test.cc)

  set(two_kernels "${CMAKE_CURRENT_BINARY_DIR}/two_kernels.cc")
  graft_generate_kernels("${two_kernels}" "80-real;90a" "struct Rounding")
  graft_test(precompiled_test common_kernels runtime/precompiled_test.cc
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

find_package(GTest REQUIRED)
include(GoogleTest)

graft_layer(testing
  support/attention_case.cc support/every_op.cc support/fusion_case.cc
  support/testing.cc
  USES graft::reference GTest::gmock GTest::gtest_main)
target_compile_definitions(graft_testing PRIVATE
  "GRAFT_EXAMPLES=\"${PROJECT_SOURCE_DIR}/examples\"")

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
graft_test(lowering_test backends backends/lowering_test.cc)
graft_test(session_test runtime runtime/session_test.cc)
graft_test(backends_test runtime backends/linear_attention_test.cc
  backends/attention_test.cc backends/fusion_test.cc backends/ops_test.cc
  backends/sample_test.cc)
graft_test(cpu_test runtime
  backends/cpu/kernels_test.cc backends/cpu/score_program_test.cc)
target_include_directories(cpu_test SYSTEM PRIVATE "${GRAFT_HIGHWAY_INCLUDE}")
graft_test(runtime_test runtime runtime/branch_test.cc runtime/decoder_test.cc
  runtime/verify_test.cc)
graft_test(varlen_test runtime
  runtime/backward_test.cc
  runtime/compat_test.cc runtime/dense_attention_test.cc
  runtime/paged_kv_cache_test.cc runtime/varlen_errors_test.cc
  runtime/varlen_test.cc support/varlen_case.cc)
add_test(NAME ServeRequestsExample COMMAND serve_requests)
set_tests_properties(ServeRequestsExample PROPERTIES
  PASS_REGULAR_EXPRESSION "request 0 leaves; 24 blocks are free")
if(GRAFT_HAVE_CUDA)
  target_sources(varlen_test PRIVATE runtime/varlen_stream_test.cc)
  graft_test(compiler_test runtime backends/compiler_test.cc)
endif()

get_property(suites DIRECTORY PROPERTY BUILDSYSTEM_TARGETS)
# Test code is not worth the time that optimising it takes.
list(REMOVE_ITEM suites graft_testing)
foreach(suite IN LISTS suites)
  target_compile_options(${suite} PRIVATE -O0)
endforeach()
set_source_files_properties(support/varlen_case.cc PROPERTIES
  COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
graft_precompile(${suites}
  HEADERS ${GRAFT_COMMON_HEADERS} <random> <gmock/gmock.h> <gtest/gtest.h>)

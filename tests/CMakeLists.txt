find_package(GTest REQUIRED)
include(GoogleTest)

graft_layer(testing
  support/attention_case.cc support/every_op.cc support/testing.cc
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

graft_test(ir_test ir ir/dim_test.cc ir/graph_test.cc ir/text_test.cc)
graft_test(passes_test passes
  passes/branch_test.cc passes/convert_precision_test.cc
  passes/recognition_test.cc)
graft_test(frontends_test frontends frontends/files_test.cc)
graft_test(lowering_test backends backends/lowering_test.cc)
graft_test(session_test runtime runtime/session_test.cc)
graft_test(backends_test runtime backends/attention_test.cc backends/ops_test.cc)
graft_test(runtime_test runtime runtime/branch_test.cc runtime/decoder_test.cc)
if(GRAFT_HAVE_CUDA)
  graft_test(compiler_test runtime backends/compiler_test.cc)
endif()

get_property(suites DIRECTORY PROPERTY BUILDSYSTEM_TARGETS)
# Test code is not worth the time that optimising it takes.
list(REMOVE_ITEM suites graft_testing)
foreach(suite IN LISTS suites)
  target_compile_options(${suite} PRIVATE -O0)
endforeach()

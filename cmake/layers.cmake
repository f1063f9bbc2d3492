# Each layer is one library. Its folder is linked under include/graft, so a
# header is spelled "graft/ir/graph.h" here as it is for users.

set(GRAFT_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${GRAFT_INCLUDE_DIR}/graft")
foreach(folder ir passes frontends backends runtime bench tools tests)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}"
       "${GRAFT_INCLUDE_DIR}/graft/${folder}" SYMBOLIC)
endforeach()

function(graft_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PUBLIC "${GRAFT_INCLUDE_DIR}")
  # Contraction into fused multiply-adds would make results depend on the build.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    $<$<BOOL:${GRAFT_WERROR}>:-Werror>)
endfunction()

# graft_layer(NAME SOURCES... [USES targets...]) defines graft::NAME.
function(graft_layer name)
  cmake_parse_arguments(layer "" "" "USES" ${ARGN})
  add_library(graft_${name} STATIC ${layer_UNPARSED_ARGUMENTS})
  add_library(graft::${name} ALIAS graft_${name})
  graft_configure(graft_${name})
  target_link_libraries(graft_${name} PUBLIC ${layer_USES})
endfunction()

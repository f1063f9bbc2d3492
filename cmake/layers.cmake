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
  # One set of objects serves programs and shared libraries. Programs get the
  # same flags as the layers, whose precompiled headers they reuse.
  target_compile_options(${target} PRIVATE -fPIC -fvisibility=hidden
    $<$<COMPILE_LANGUAGE:CXX>:-fvisibility-inlines-hidden>)
endfunction()

# graft_layer(NAME SOURCES... [USES targets...]) defines graft::NAME.
function(graft_layer name)
  cmake_parse_arguments(layer "" "" "USES" ${ARGN})
  add_library(graft_${name} STATIC ${layer_UNPARSED_ARGUMENTS})
  add_library(graft::${name} ALIAS graft_${name})
  graft_configure(graft_${name})
  target_link_libraries(graft_${name} PUBLIC ${layer_USES})
endfunction()

# Parsing these takes a third of the time to compile a typical source.
set(GRAFT_COMMON_HEADERS
  <algorithm> <cmath> <filesystem> <functional> <map> <memory> <set> <span>
  <variant> <absl/status/statusor.h> <spdlog/fmt/fmt.h>)

# graft_precompile(OWNER TARGETS... HEADERS headers...) precompiles the headers
# once for targets that have the same flags.
function(graft_precompile owner)
  cmake_parse_arguments(with "" "" "HEADERS" ${ARGN})
  if(NOT PROJECT_IS_TOP_LEVEL)
    return()
  endif()
  target_precompile_headers(${owner} PRIVATE ${with_HEADERS})
  foreach(target IN LISTS with_UNPARSED_ARGUMENTS)
    if(TARGET ${target})
      target_precompile_headers(${target} REUSE_FROM ${owner})
    endif()
  endforeach()
endfunction()

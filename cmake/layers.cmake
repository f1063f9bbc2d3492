# Each layer is one library. Its folder is linked under include/graft, so a
# header is spelled "graft/ir/graph.h" here as it is for users.

set(GRAFT_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${GRAFT_INCLUDE_DIR}/graft")
foreach(folder ir passes frontends backends runtime bench tools tests)
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/${folder}"
       "${GRAFT_INCLUDE_DIR}/graft/${folder}" SYMBOLIC)
endforeach()

function(graft_configure target)
  set_property(GLOBAL APPEND PROPERTY GRAFT_TARGETS ${target})
  target_include_directories(${target} PUBLIC
    "$<BUILD_INTERFACE:${GRAFT_INCLUDE_DIR}>")
  # Contraction into fused multiply-adds would make results depend on the build.
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off
    $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-maybe-uninitialized>
    # A unity build includes sources, whose private types then look exported.
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>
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
  set_target_properties(graft_${name} PROPERTIES EXPORT_NAME ${name})
  graft_configure(graft_${name})
  target_compile_features(graft_${name} PUBLIC cxx_std_20)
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

# With CMAKE_UNITY_BUILD, joins those sources of each target that
# scripts/batch_sources.py finds safe to join.
function(graft_batch_sources)
  if(NOT CMAKE_UNITY_BUILD)
    return()
  endif()
  find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
  get_property(targets GLOBAL PROPERTY GRAFT_TARGETS)
  # In this mode, a source without a group is compiled alone.
  set_target_properties(${targets} PROPERTIES UNITY_BUILD_MODE GROUP)
  if(NOT Python3_FOUND)
    return()
  endif()
  foreach(target IN LISTS targets)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "^[^/].*\\.cc$")
    list(LENGTH sources count)
    if(count LESS 2)
      continue()
    endif()
    list(TRANSFORM sources PREPEND "${folder}/")
    execute_process(
      COMMAND "${Python3_EXECUTABLE}"
              "${PROJECT_SOURCE_DIR}/scripts/batch_sources.py" ${sources}
      OUTPUT_VARIABLE numbers COMMAND_ERROR_IS_FATAL ANY)
    foreach(source number IN ZIP_LISTS sources numbers)
      set_source_files_properties("${source}" TARGET_DIRECTORY ${target}
                                  PROPERTIES UNITY_GROUP ${target}_${number})
    endforeach()
  endforeach()
endfunction()

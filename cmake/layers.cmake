# Each layer is one library. Its folder is linked under include/graft, so a
# header is spelled "graft/ir/graph.h" here as it is for users.

set(GRAFT_INCLUDE_DIR "${PROJECT_BINARY_DIR}/include")
file(MAKE_DIRECTORY "${GRAFT_INCLUDE_DIR}/graft")
foreach(folder ir passes fusions lowering frontends backends runtime bench tools tests)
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

# graft_sources(VARIABLE FOLDERS...) lists the sources of the folders, which may
# be patterns.
function(graft_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cc" OUTPUT_VARIABLE patterns)
  file(GLOB sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" CONFIGURE_DEPENDS
       ${patterns})
  list(TRANSFORM sources REPLACE "^\\./" "")
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# graft_fusion_files(VARIABLE PATTERN) lists such files of each folder in fusions/.
function(graft_fusion_files variable pattern)
  file(GLOB files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/fusions/*/${pattern}")
  set(${variable} ${files} PARENT_SCOPE)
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

# Unless CMAKE_UNITY_BUILD is off, the sources that a target has in one folder
# are one translation unit, so their private names must differ.
function(graft_group_sources)
  get_property(targets GLOBAL PROPERTY GRAFT_TARGETS)
  set_target_properties(${targets} PROPERTIES UNITY_BUILD_MODE GROUP)
  if(NOT DEFINED CMAKE_UNITY_BUILD)
    set_target_properties(${targets} PROPERTIES UNITY_BUILD ON)
  endif()
  foreach(target IN LISTS targets)
    get_target_property(root ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "^[^/].*\\.cc$")
    foreach(source IN LISTS sources)
      cmake_path(GET source PARENT_PATH folder)
      string(MAKE_C_IDENTIFIER "in_${folder}" group)
      set_source_files_properties("${root}/${source}" TARGET_DIRECTORY ${target}
                                  PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
endfunction()

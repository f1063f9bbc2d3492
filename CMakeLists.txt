cmake_minimum_required(VERSION 3.22)
if(SKBUILD AND CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  include(cmake/toolchain.cmake)
endif()
project(graft VERSION 0.1.0 LANGUAGES C CXX
        DESCRIPTION "Finds attention in a tensor graph and fuses it")

include(cmake/options.cmake)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(GNUInstallDirs)
include(cmake/layers.cmake)

find_package(absl QUIET)
find_package(spdlog QUIET)
if(NOT absl_FOUND OR NOT spdlog_FOUND)
  message(FATAL_ERROR "Graft needs Abseil and spdlog. scripts/setup installs its "
                      "system packages, and docs/building.md lists them.")
endif()
find_package(Threads REQUIRED)

add_subdirectory(ir)
add_subdirectory(passes)
if(GRAFT_BUILD_RUNTIME)
  include(cmake/fetch_headers.cmake)
  find_package(nlohmann_json REQUIRED)
  add_subdirectory(frontends)
  add_subdirectory(lowering)
  add_subdirectory(backends)
  add_subdirectory(runtime)
  if(PROJECT_IS_TOP_LEVEL)
    add_subdirectory(bench)
    add_subdirectory(tools)
    if(BUILD_EXAMPLES)
      add_subdirectory(examples)
    endif()
    if(GRAFT_BUILD_PYTHON)
      add_subdirectory(python)
    endif()
    if(BUILD_TESTS)
      enable_testing()
      add_subdirectory(tests)
    endif()
  endif()
endif()

graft_precompile(graft_ir
  graft_passes graft_frontends graft_lowering graft_backends graft_cpu graft_reference
  graft_cuda graft_runtime graft_library graft_bench graft
  graft_common_kernels make_kernels tune_decode tune_prompt
  HEADERS ${GRAFT_COMMON_HEADERS})
graft_group_sources()

if(GRAFT_INSTALL)
  include(cmake/install.cmake)
endif()

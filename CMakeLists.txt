cmake_minimum_required(VERSION 3.22)
project(graft VERSION 0.1.0 LANGUAGES C CXX)

option(GRAFT_WITH_CUDA "Build the CUDA backend if its headers are found" ON)
option(GRAFT_BUILD_RUNTIME "Build more than graft::ir and graft::passes" ON)
option(GRAFT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(GRAFT_WERROR "Treat warnings as errors" OFF)
set(GRAFT_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH
    "Where scripts/setup put the packages that the system lacks")

# scripts/setup fetches a toolkit only if the system's is missing or too old.
if(NOT CUDAToolkit_ROOT AND EXISTS "${GRAFT_DEPS_DIR}/cuda/nvidia/cu13")
  set(CUDAToolkit_ROOT "${GRAFT_DEPS_DIR}/cuda/nvidia/cu13")
endif()

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

include(cmake/layers.cmake)

find_package(absl REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(ir)
add_subdirectory(passes)
if(GRAFT_BUILD_RUNTIME)
  find_package(nlohmann_json REQUIRED)
  add_subdirectory(frontends)
  add_subdirectory(backends)
  add_subdirectory(runtime)
  add_subdirectory(bench)
  add_subdirectory(tools)
  if(GRAFT_BUILD_TESTS)
    enable_testing()
    add_subdirectory(examples)
    add_subdirectory(tests)
  endif()
endif()

graft_precompile(graft_ir
  graft_passes graft_frontends graft_backends graft_cpu graft_reference
  graft_cuda graft_runtime graft_bench graft
  HEADERS ${GRAFT_COMMON_HEADERS})

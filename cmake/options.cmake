# docs/building.md describes these.

option(GRAFT_WITH_CUDA "Build the CUDA backend if its headers are found" ON)
option(GRAFT_REQUIRE_CUDA "Fail without the headers of CUDA or of cuDNN" OFF)
option(GRAFT_BUILD_RUNTIME "Build more than graft::ir and graft::passes" ON)
option(GRAFT_INSTALL "Add the install and package targets" ${PROJECT_IS_TOP_LEVEL})
option(GRAFT_WERROR "Treat warnings as errors" OFF)
set(GRAFT_DEPS_DIR "${PROJECT_SOURCE_DIR}/.deps" CACHE PATH
    "Where scripts/setup put the packages that the system lacks")

# These names are CuFlash's. In a parent project they mean the parent's own
# tests and kernels, so there Graft reads only the two that it derives here.
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_TESTS "Build the tests" ON)
  option(ENABLE_RAPIDCHECK "Build the RapidCheck property tests too" OFF)
  option(BUILD_SHARED_LIBS "Build libgraft as a shared library" ON)
  option(BUILD_EXAMPLES "Build the examples" ON)
  option(ENABLE_FAST_MATH "Compile CUDA kernels with --use_fast_math" OFF)
  option(GRAFT_BUILD_PYTHON "Build the Python module; pip sets this" OFF)
  option(GRAFT_BUILD_FUZZERS "Build the libFuzzer targets; needs Clang" OFF)
  set(GRAFT_FAST_MATH ${ENABLE_FAST_MATH})
  set(GRAFT_CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
endif()

# scripts/setup fetches a toolkit only if the system's is missing or too old.
if(NOT CUDAToolkit_ROOT AND EXISTS "${GRAFT_DEPS_DIR}/cuda/nvidia/cu13")
  set(CUDAToolkit_ROOT "${GRAFT_DEPS_DIR}/cuda/nvidia/cu13")
endif()

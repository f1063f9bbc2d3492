# A project that builds Graft as part of itself.
cmake_minimum_required(VERSION 3.22)
project(fetched LANGUAGES C CXX)

# Its own, by names that Graft uses too when it is the top project.
set(BUILD_TESTS ON)
set(ENABLE_FAST_MATH ON)
set(CMAKE_CUDA_ARCHITECTURES 90)

include(FetchContent)
FetchContent_Declare(graft GIT_REPOSITORY "${GRAFT_URL}" GIT_TAG "${GRAFT_TAG}")
FetchContent_MakeAvailable(graft)

add_executable(gate_test "${graft_SOURCE_DIR}/examples/gate_test.cc")
target_link_libraries(gate_test PRIVATE graft::passes)
if(GRAFT_BUILD_RUNTIME)
  add_executable(from_c "${graft_SOURCE_DIR}/examples/from_c.c")
  target_link_libraries(from_c PRIVATE graft::graft)
endif()

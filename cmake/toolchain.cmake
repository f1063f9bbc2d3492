# Lets pip build Graft with a compiler and libraries of its own, which
# scripts/setup fetches. What it builds runs on glibc 2.28. Read before project().

# graft_system_suffices(RESULT): whether what docs/building.md lists is installed.
function(graft_system_suffices result)
  set(${result} OFF PARENT_SCOPE)
  foreach(header absl/status/statusor.h spdlog/spdlog.h google/protobuf/message_lite.h
                 nlohmann/json.hpp CLI/CLI.hpp xxhash.h hwy/highway.h)
    unset(folder)
    find_path(folder ${header} PATHS /usr/local/include /usr/include NO_CACHE)
    if(NOT folder)
      return()
    endif()
  endforeach()
  find_program(protoc protoc NO_CACHE)
  find_program(compiler NAMES ${CMAKE_CXX_COMPILER} $ENV{CXX} c++ NO_CACHE)
  find_path(python Python.h HINTS "${Python_INCLUDE_DIR}" NO_DEFAULT_PATH NO_CACHE)
  if(protoc AND compiler AND python)
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()

graft_system_suffices(suffices)
cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
set(needed OFF)
if(NOT suffices AND processor STREQUAL "x86_64")
  set(needed ON)
endif()
option(GRAFT_OWN_TOOLCHAIN "Fetch a compiler and the libraries" ${needed})
if(NOT GRAFT_OWN_TOOLCHAIN)
  return()
endif()

execute_process(
  COMMAND "${CMAKE_COMMAND}" -E env "PYTHON=${Python_EXECUTABLE}"
          "${CMAKE_CURRENT_SOURCE_DIR}/scripts/setup" --toolchain
  RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "Graft could not fetch its toolchain from PyPI and conda-forge. "
                      "It needs none if the system packages in docs/building.md are installed.")
endif()

set(deps "${CMAKE_CURRENT_SOURCE_DIR}/.deps")
set(CMAKE_C_COMPILER "${deps}/toolchain/bin/x86_64-conda-linux-gnu-gcc")
set(CMAKE_CXX_COMPILER "${deps}/toolchain/bin/x86_64-conda-linux-gnu-g++")
list(PREPEND CMAKE_PREFIX_PATH
     "${deps}/toolchain" "${deps}/cuda-headers/targets/x86_64-linux" "${deps}/cuda-headers")
list(PREPEND CMAKE_MODULE_PATH "${CMAKE_CURRENT_LIST_DIR}/toolchain")
file(GLOB python_headers "${deps}/python-headers/include/python3*")
if(python_headers)
  set(Python_INCLUDE_DIR "${python_headers}" CACHE PATH "" FORCE)
endif()
if(NOT DEFINED GRAFT_WITH_CUDA OR GRAFT_WITH_CUDA)
  set(GRAFT_REQUIRE_CUDA ON)
endif()

# The libraries are linked in and hidden, so they cannot meet the other copies
# in a process, such as PyTorch's and ONNX Runtime's.
set(Protobuf_USE_STATIC_LIBS ON)
add_compile_options(-ffunction-sections -fdata-sections)
add_link_options(-static-libstdc++ LINKER:--exclude-libs,libstdc++.a
                 LINKER:--gc-sections LINKER:--as-needed -s)

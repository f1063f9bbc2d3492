# This is also a project of its own, which takes Graft as a user's would:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=where/it/is/installed
cmake_minimum_required(VERSION 3.22)
project(graft_examples LANGUAGES C CXX)

if(NOT TARGET graft::passes)
  find_package(graft REQUIRED)
endif()

function(example source library)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE ${library})
  if(COMMAND graft_configure)
    graft_configure(${name})
  endif()
endfunction()

example(own_kernel.cc graft::passes)
example(gate_test.cc graft::passes)
example(decode_loop.cc graft::runtime)
example(serve_requests.cc graft::runtime)
example(from_c.c graft::graft)
example(build_graph.c graft::graft)

# It is only compiled, since ONNX Runtime's library is the user's to link.
if(EXISTS "${GRAFT_ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_c_api.h")
  add_library(onnxruntime_host OBJECT onnxruntime_host.c)
  target_include_directories(onnxruntime_host SYSTEM PRIVATE "${GRAFT_ONNXRUNTIME_INCLUDE_DIR}")
endif()

# It needs CUDA's runtime library, but not nvcc.
set(roots "${CUDAToolkit_ROOT}" "$ENV{CUDA_HOME}" /usr/local/cuda)
find_path(CUDART_INCLUDE cuda_runtime.h HINTS ${roots} PATH_SUFFIXES include)
find_library(CUDART_LIBRARY NAMES cudart libcudart.so.13 HINTS ${roots}
             PATH_SUFFIXES lib64 lib)
if(CUDART_INCLUDE AND CUDART_LIBRARY)
  example(cuflash_step.cc graft::graft)
  target_include_directories(cuflash_step SYSTEM PRIVATE "${CUDART_INCLUDE}")
  target_link_libraries(cuflash_step PRIVATE "${CUDART_LIBRARY}")
endif()

# Only headers are needed: the libraries are loaded at run time.
if(GRAFT_WITH_CUDA)
  set(roots "${CUDAToolkit_ROOT}" "$ENV{CUDA_HOME}" /usr/local/cuda
            "${GRAFT_DEPS_DIR}/cuda/nvidia/cu13")
  find_path(GRAFT_CUDA_INCLUDE cublasLt.h HINTS ${roots} PATH_SUFFIXES include)
  find_path(GRAFT_CUDNN_INCLUDE cudnn.h
            HINTS "${GRAFT_DEPS_DIR}/cudnn/nvidia/cudnn" ${roots}
            PATH_SUFFIXES include)
  find_path(GRAFT_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h
            HINTS "${GRAFT_DEPS_DIR}/cudnn-frontend" PATH_SUFFIXES include)
endif()

if(GRAFT_REQUIRE_CUDA)
  foreach(needed WITH_CUDA CUDA_INCLUDE CUDNN_INCLUDE CUDNN_FRONTEND_INCLUDE)
    if(NOT GRAFT_${needed})
      message(FATAL_ERROR "GRAFT_REQUIRE_CUDA is on, but GRAFT_${needed} is "
                          "'${GRAFT_${needed}}'. scripts/setup --tests fetches the headers.")
    endif()
  endforeach()
endif()

if(NOT GRAFT_WITH_CUDA OR NOT GRAFT_CUDA_INCLUDE)
  message(STATUS "Graft: building without the CUDA backend")
  set(GRAFT_HAVE_CUDA OFF CACHE INTERNAL "")
  graft_layer(cuda no_cuda.cc USES graft::backends)
  return()
endif()
set(GRAFT_HAVE_CUDA ON CACHE INTERNAL "")

# NVRTC sees the device code, and the headers that it shares with the host.
file(GLOB kernel_files RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS
     */*.cuh */launch.h tile/*.h codegen/instruction_params.h
     "${PROJECT_SOURCE_DIR}/fusions/*/*.cuh")
foreach(shared checks linear_params params recurrent_params sample_rules
               score_bounds tile_bounds)
  list(APPEND kernel_files backends/calls/${shared}.h)
endforeach()
list(TRANSFORM kernel_files PREPEND "${PROJECT_SOURCE_DIR}/"
     OUTPUT_VARIABLE kernel_paths)
set(embedded "${CMAKE_CURRENT_BINARY_DIR}/generated/kernel_headers.cc")
add_custom_command(
  OUTPUT "${embedded}"
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}"
          "-DFILES=${kernel_files}" "-DOUTPUT=${embedded}"
          -P "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  DEPENDS ${kernel_paths} "${PROJECT_SOURCE_DIR}/cmake/embed.cmake"
  VERBATIM)

graft_sources(sources . *)
list(REMOVE_ITEM sources no_cuda.cc)
graft_fusion_files(writers cuda.cc)
graft_layer(cuda ${sources} ${writers} "${embedded}"
  USES graft::backends Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(graft_cuda SYSTEM PRIVATE "${GRAFT_CUDA_INCLUDE}")
cmake_path(GET GRAFT_CUDA_INCLUDE PARENT_PATH library_roots)
# scripts/setup fetches these for a driver or a GPU that CUDA 13 does not serve.
file(GLOB older_roots "${GRAFT_DEPS_DIR}/cuda12/nvidia/cu*")
list(APPEND library_roots ${older_roots})

set(with_cudnn 0)
if(GRAFT_CUDNN_INCLUDE AND GRAFT_CUDNN_FRONTEND_INCLUDE)
  set(with_cudnn 1)
  cmake_path(GET GRAFT_CUDNN_INCLUDE PARENT_PATH cudnn_root)
  list(APPEND library_roots "${cudnn_root}")
  target_include_directories(graft_cuda SYSTEM PRIVATE
    "${GRAFT_CUDNN_INCLUDE}" "${GRAFT_CUDNN_FRONTEND_INCLUDE}")
  # The front end is large and only plans, so optimising it wastes a minute.
  set_source_files_properties(libraries/cudnn_attention.cc PROPERTIES
    COMPILE_OPTIONS -O0
    SKIP_PRECOMPILE_HEADERS ON
    COMPILE_DEFINITIONS "NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING;CUDNN_FRONTEND_SKIP_JSON_LIB")
endif()
set_property(SOURCE driver/cudnn_library.cc libraries/cudnn_attention.cc APPEND
             PROPERTY COMPILE_DEFINITIONS GRAFT_BUILT_WITH_CUDNN=${with_cudnn})
if(GRAFT_FAST_MATH)
  set_source_files_properties(jit/compiler.cc PROPERTIES
                              COMPILE_DEFINITIONS GRAFT_FAST_MATH)
endif()
# A wheel outlives the folder that it was built in.
if(SKBUILD)
  list(FILTER library_roots EXCLUDE REGEX "/\\.deps/")
endif()
list(JOIN library_roots ":" library_roots)
set_source_files_properties(driver/dynamic_library.cc PROPERTIES
  COMPILE_DEFINITIONS "GRAFT_CUDA_ROOTS=\"${library_roots}\"")

# graft::kernels defines PrecompiledKernels(), which the kernel cache asks first.

set(no_kernels "${CMAKE_CURRENT_LIST_DIR}/no_kernels.cc")
set(kernels "${no_kernels}")

# graft_generate_kernels(OUTPUT ARCHITECTURES [TEXT]) makes the source OUTPUT. With
# TEXT, it holds only the kernels whose source has that text.
function(graft_generate_kernels output architectures)
  list(JOIN architectures "," architectures)
  add_custom_command(
    OUTPUT "${output}" "${output}.images"
    COMMAND make_kernels "${output}" "${PROJECT_BINARY_DIR}/kernel-cache"
            "${architectures}" ${ARGN}
    DEPENDS make_kernels
    COMMENT "Precompiling CUDA kernels for ${architectures}"
    VERBATIM)
endfunction()

if(GRAFT_HAVE_CUDA)
  graft_layer(common_kernels precompile/common_kernels.cc USES graft::runtime)
  add_executable(make_kernels precompile/make_kernels.cc "${no_kernels}")
  graft_configure(make_kernels)
  target_link_libraries(make_kernels PRIVATE graft::common_kernels)
  set_target_properties(graft_common_kernels make_kernels PROPERTIES
                        EXCLUDE_FROM_ALL ON)
  set_target_properties(graft_runtime graft_common_kernels make_kernels
                        PROPERTIES GRAFT_OWN_KERNELS ON)
  if(GRAFT_CUDA_ARCHITECTURES)
    set(kernels "${CMAKE_CURRENT_BINARY_DIR}/generated/kernels.cc")
    graft_generate_kernels("${kernels}" "${GRAFT_CUDA_ARCHITECTURES}")
  endif()
elseif(GRAFT_CUDA_ARCHITECTURES)
  message(WARNING "Graft: without the CUDA backend, no kernel is precompiled")
endif()

if(GRAFT_OWN_TOOLCHAIN)
  # In a wheel, the command and libgraft share one copy.
  add_library(graft_kernels SHARED "${kernels}")
  add_library(graft::kernels ALIAS graft_kernels)
  target_include_directories(graft_kernels PRIVATE
    $<TARGET_PROPERTY:graft_ir,INTERFACE_INCLUDE_DIRECTORIES>)
else()
  graft_layer(kernels "${kernels}" USES graft::ir)
endif()
# Whatever links the CUDA backend gets them, except the program that makes them.
target_link_libraries(graft_cuda INTERFACE
  "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:GRAFT_OWN_KERNELS>>>:graft::kernels>")

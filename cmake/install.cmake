# The installed package, and its archive.

include(CMakePackageConfigHelpers)

# These are installed with what they include, and are kept for good.
set(entry_headers
  ir/builder.h ir/text.h ir/verifier.h
  passes/convert_precision.h passes/decode_flash.h passes/fuse_attention.h
  passes/fuse_kernels.h passes/pipeline.h passes/resolve.h passes/shard.h)
set(components passes)
set(passes_targets graft_ir graft_passes)

if(GRAFT_BUILD_RUNTIME)
  list(APPEND entry_headers
    frontends/checkpoint.h frontends/quantise_weights.h
    frontends/model_file.h frontends/safetensors.h ir/support/status.h
    runtime/attention_plan.h runtime/compat/gpu_cuda_attention.h
    runtime/decoder.h runtime/engine.h
    runtime/dense_attention.h runtime/optimise.h runtime/paged_kv_cache.h
    runtime/session.h runtime/verify.h)
  list(APPEND components runtime graft)
  set(runtime_targets graft_frontends graft_lowering graft_backends graft_cpu
      graft_reference graft_cuda graft_kernels graft_runtime)
  set(graft_targets graft_library)
  install(FILES runtime/c/c_api.h runtime/c/c_builder.h
          DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/graft")
  install(FILES "${GRAFT_DLPACK_HEADER}" RENAME dlpack.h
          DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/graft")
  install(FILES runtime/compat/flash_attention.h
          DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/cuflash")
  get_target_property(library_type graft_library TYPE)
endif()
if(TARGET graft)
  install(TARGETS graft)
endif()

set(installed "")
while(entry_headers)
  list(POP_FRONT entry_headers header)
  if(NOT header IN_LIST installed)
    list(APPEND installed "${header}")
    cmake_path(GET header PARENT_PATH folder)
    install(FILES "${header}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/graft/${folder}")
    file(STRINGS "${header}" included REGEX "^#include \"graft/")
    list(TRANSFORM included REPLACE "^#include \"graft/([^\"]+)\".*" "\\1")
    list(APPEND entry_headers ${included})
  endif()
endwhile()

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/graft")
foreach(component IN LISTS components)
  install(TARGETS ${${component}_targets} EXPORT graft-${component}-targets
          INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
  install(EXPORT graft-${component}-targets NAMESPACE graft::
          DESTINATION "${package_dir}")
endforeach()
configure_file(cmake/graft-config.cmake.in package/graft-config.cmake @ONLY)
write_basic_package_version_file(package/graft-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${PROJECT_BINARY_DIR}/package/graft-config.cmake"
              "${PROJECT_BINARY_DIR}/package/graft-config-version.cmake"
        DESTINATION "${package_dir}")

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
      "graft-${PROJECT_VERSION}-${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR}")
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()

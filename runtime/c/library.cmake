# libgraft: the C and CuFlash interfaces, with every layer inside it.

file(MAKE_DIRECTORY "${GRAFT_INCLUDE_DIR}/cuflash")
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/compat/flash_attention.h"
     "${GRAFT_INCLUDE_DIR}/cuflash/flash_attention.h" SYMBOLIC)
foreach(header c_api.h c_builder.h)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/c/${header}"
       "${GRAFT_INCLUDE_DIR}/graft/${header}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${GRAFT_DLPACK_HEADER}"
     "${GRAFT_INCLUDE_DIR}/graft/dlpack.h" SYMBOLIC)

graft_sources(sources c)
add_library(graft_library ${sources} compat/flash_attention.cc)
add_library(graft::graft ALIAS graft_library)
graft_configure(graft_library)
target_link_libraries(graft_library PRIVATE graft::runtime)
set_source_files_properties(c/errors.cc PROPERTIES COMPILE_DEFINITIONS
                            "GRAFT_VERSION=\"${PROJECT_VERSION}\"")
# It defines no export macro, so that it can share the layers' precompiled headers.
set_target_properties(graft_library PROPERTIES
  OUTPUT_NAME graft EXPORT_NAME graft DEFINE_SYMBOL ""
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

if(BUILD_SHARED_LIBS)
  set(exports "${CMAKE_CURRENT_SOURCE_DIR}/c/exports.map")
  set_target_properties(graft_library PROPERTIES LINK_DEPENDS "${exports}")
  # Its worker threads never end, so dlclose must leave it loaded.
  target_link_options(graft_library PRIVATE
    "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
endif()

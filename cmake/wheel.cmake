# What a wheel holds beside the module, the command and libgraft.

# graft_ship_licences(NAME FOLDER): those of code that is compiled in.
function(graft_ship_licences name folder)
  if(GRAFT_OWN_TOOLCHAIN OR EXISTS "${folder}")
    install(DIRECTORY "${folder}/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/${name}"
            COMPONENT python)
  endif()
endfunction()

graft_ship_licences(onnx "${GRAFT_DEPS_DIR}/onnx-source/licenses")
graft_ship_licences(dlpack "${GRAFT_DEPS_DIR}/dlpack/licenses")
graft_ship_licences(cudnn-frontend "${GRAFT_DEPS_DIR}/cudnn-frontend/licenses")
graft_ship_licences("" "${GRAFT_DEPS_DIR}/onnxruntime/licenses")
file(GLOB nanobind_licences "${NB_DIR}-[0-9]*.dist-info/licenses")
graft_ship_licences(nanobind "${nanobind_licences}")

if(NOT GRAFT_OWN_TOOLCHAIN)
  return()
endif()
graft_ship_licences("" "${GRAFT_DEPS_DIR}/toolchain/licenses")
graft_ship_licences("" "${GRAFT_DEPS_DIR}/cuda-headers/licenses")
graft_ship_licences(libstdc++ "${GRAFT_DEPS_DIR}/toolchain/share/licenses/libstdc++")

install(TARGETS graft_kernels DESTINATION graft COMPONENT python)
set_target_properties(graft_library PROPERTIES INSTALL_RPATH "$ORIGIN")
set_target_properties(graft PROPERTIES INSTALL_RPATH "$ORIGIN/..")
set_target_properties(graft graft_library PROPERTIES BUILD_WITH_INSTALL_RPATH ON)

# Exceptions pass between the module and nanobind's backend, so they must share the
# system's libstdc++. Only what manylinux's oldest lacks is then linked statically.
target_link_libraries(_native PRIVATE "${GRAFT_DEPS_DIR}/oldest-libstdc++/lib/libstdc++.so.6")

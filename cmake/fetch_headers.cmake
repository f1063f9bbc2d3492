# The runtime needs ONNX's sources and DLPack's header, which scripts/setup takes
# from pinned packages. A fresh checkout, as FetchContent makes, has neither.

set(GRAFT_ONNX_SOURCE_DIR "${GRAFT_DEPS_DIR}/onnx-source"
    CACHE PATH "Holds the onnx folder of ONNX 1.24's sources or Python package")
set(onnx_checked "${GRAFT_ONNX_SOURCE_DIR}/onnx/defs/schema.cc")
set(GRAFT_DLPACK_HEADER "${GRAFT_DEPS_DIR}/dlpack/tvm_ffi/include/dlpack/dlpack.h"
    CACHE FILEPATH "dlpack.h of DLPack 1.1 or a later 1.x")

if(NOT FETCHCONTENT_FULLY_DISCONNECTED AND NOT GRAFT_OWN_TOOLCHAIN
   AND GRAFT_DEPS_DIR STREQUAL "${PROJECT_SOURCE_DIR}/.deps")
  # A wheel is often built where there is no GPU, for a machine that has one.
  if(SKBUILD AND GRAFT_WITH_CUDA)
    execute_process(COMMAND "${PROJECT_SOURCE_DIR}/scripts/setup" --cuda-headers
                    RESULT_VARIABLE failed)
    if(failed)
      message(FATAL_ERROR "scripts/setup could not fetch the headers. To build without "
                          "CUDA's, give pip -Ccmake.define.GRAFT_WITH_CUDA=OFF")
    endif()
  elseif(NOT EXISTS "${GRAFT_DLPACK_HEADER}" OR NOT EXISTS "${onnx_checked}")
    execute_process(COMMAND "${PROJECT_SOURCE_DIR}/scripts/setup" --headers)
  endif()
endif()
if(NOT EXISTS "${onnx_checked}")
  message(FATAL_ERROR "ONNX's sources are missing: run scripts/setup, or set "
                      "GRAFT_ONNX_SOURCE_DIR to a checkout of ONNX 1.24")
endif()
if(NOT EXISTS "${GRAFT_DLPACK_HEADER}")
  message(FATAL_ERROR "DLPack's header is missing: run scripts/setup, or set "
                      "GRAFT_DLPACK_HEADER to dlpack.h of DLPack 1.1 or later")
endif()

# With ONNX Runtime's headers, libgraft is also its plug-in execution provider.
# It links nothing of ONNX Runtime.

set(GRAFT_ONNXRUNTIME_INCLUDE_DIR
    "${GRAFT_DEPS_DIR}/onnxruntime/include/onnxruntime/core/session"
    CACHE PATH "Holds onnxruntime_cxx_api.h of ONNX Runtime 1.24 or later")

if(NOT EXISTS "${GRAFT_ONNXRUNTIME_INCLUDE_DIR}/onnxruntime_cxx_api.h")
  message(STATUS "ONNX Runtime's headers are missing, so its provider is left out")
elseif(BUILD_SHARED_LIBS)
  graft_sources(sources provider)
  target_sources(graft_library PRIVATE ${sources})
  target_include_directories(graft_library SYSTEM PRIVATE
    "${GRAFT_ONNXRUNTIME_INCLUDE_DIR}" ${onnx_schema_includes})
endif()

graft_sources(sources . calls decode engine onnx ranks verify)
graft_layer(runtime ${sources}
  compat/gpu_cuda.cc compat/gpu_cuda_attention.cc
  USES graft::reference graft::passes graft::frontends graft::cpu graft::cuda)
target_link_libraries(graft_runtime PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

find_package(Protobuf REQUIRED)
add_dependencies(graft_runtime graft_onnx_schema)
set(onnx_schema_includes "${PROJECT_BINARY_DIR}/frontends/generated" ${Protobuf_INCLUDE_DIRS})
target_include_directories(graft_runtime SYSTEM PRIVATE ${onnx_schema_includes})

include(precompile/precompile.cmake)
include(c/library.cmake)
include(provider/provider.cmake)

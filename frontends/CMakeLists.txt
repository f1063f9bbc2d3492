find_package(Protobuf REQUIRED)
include(onnx/onnx_library.cmake)

graft_sources(sources . * onnx/*)
graft_layer(frontends ${sources} ${onnx_sources} USES graft::ir)
add_dependencies(graft_frontends graft_onnx_schema)
target_include_directories(graft_frontends SYSTEM PRIVATE "${generated}"
  "${GRAFT_ONNX_SOURCE_DIR}")
set_source_files_properties(checkpoint.cc PROPERTIES COMPILE_DEFINITIONS
                            "GRAFT_VERSION=\"${PROJECT_VERSION}\"")
target_link_libraries(graft_frontends PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> protobuf::libprotobuf-lite)

find_package(Protobuf REQUIRED)

# ONNX's schema, in a package of our own so that it cannot clash with the copy
# in a program that also links ONNX or ONNX Runtime.
find_file(GRAFT_ONNX_PROTO onnx/onnx.proto PATHS "${GRAFT_DEPS_DIR}/onnx"
          NO_DEFAULT_PATH)
if(NOT GRAFT_ONNX_PROTO)
  message(FATAL_ERROR "ONNX's schema is missing: run scripts/setup, or set "
                      "GRAFT_ONNX_PROTO to onnx.proto of ONNX 1.16 or later")
endif()
file(READ "${GRAFT_ONNX_PROTO}" schema)
string(REPLACE "package onnx;" "package graft.onnx.pb;" schema "${schema}")
set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(GENERATE OUTPUT "${generated}/onnx.proto" CONTENT "${schema}")
add_custom_command(
  OUTPUT "${generated}/onnx.pb.cc" "${generated}/onnx.pb.h"
  COMMAND protobuf::protoc --cpp_out=lite:. onnx.proto
  WORKING_DIRECTORY "${generated}"
  DEPENDS "${generated}/onnx.proto")
add_custom_target(graft_onnx_schema DEPENDS "${generated}/onnx.pb.h")
set_source_files_properties("${generated}/onnx.pb.cc" PROPERTIES
                            COMPILE_OPTIONS -w)

graft_sources(sources . * onnx/*)
graft_layer(frontends ${sources} "${generated}/onnx.pb.cc"
  USES graft::ir)
add_dependencies(graft_frontends graft_onnx_schema)
target_include_directories(graft_frontends SYSTEM PRIVATE "${generated}")
target_link_libraries(graft_frontends PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json> protobuf::libprotobuf-lite)

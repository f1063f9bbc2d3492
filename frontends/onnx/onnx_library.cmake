# ONNX's schema and shape inference, built from its sources in a namespace of our
# own, so that they cannot clash with the copy in a program that also links ONNX
# or ONNX Runtime.

set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")

# graft_onnx_schema(THEIRS OURS) compiles one of ONNX's .proto files.
function(graft_onnx_schema theirs ours)
  file(READ "${GRAFT_ONNX_SOURCE_DIR}/onnx/${theirs}.proto" schema)
  string(REPLACE "package onnx;" "package graft.onnx.pb;" schema "${schema}")
  string(REPLACE "onnx/onnx-ml.proto" "onnx.proto" schema "${schema}")
  file(GENERATE OUTPUT "${generated}/${ours}.proto" CONTENT "${schema}")
  file(GENERATE OUTPUT "${generated}/onnx/${theirs}.pb.h"
       CONTENT "#include \"${ours}.pb.h\"\n")
  add_custom_command(
    OUTPUT "${generated}/${ours}.pb.cc" "${generated}/${ours}.pb.h"
    COMMAND protobuf::protoc --cpp_out=lite:. ${ours}.proto
    WORKING_DIRECTORY "${generated}"
    DEPENDS "${generated}/${ours}.proto")
  set(onnx_headers ${onnx_headers} "${generated}/${ours}.pb.h" PARENT_SCOPE)
endfunction()

graft_onnx_schema(onnx-ml onnx)
graft_onnx_schema(onnx-data onnx_data)
graft_onnx_schema(onnx-operators-ml onnx_operators)
add_custom_target(graft_onnx_schema DEPENDS ${onnx_headers})

# One translation unit, in an order that puts specialisations before their uses.
set(unit "#include \"onnx_data.pb.cc\"\n")
foreach(pattern defs/tensor_proto_util defs/attr_proto_util defs/data_type_utils
        defs/tensor_util defs/doc_strings defs/function defs/parser defs/printer defs/shape_inference
        defs/*/utils defs/*/defs defs/*/old defs/schema shape_inference/implementation
        inliner/inliner version_converter/* common/* checker)
  file(GLOB files RELATIVE "${GRAFT_ONNX_SOURCE_DIR}"
       "${GRAFT_ONNX_SOURCE_DIR}/onnx/${pattern}.cc")
  foreach(file IN LISTS files)
    string(APPEND unit "#include \"${file}\"\n")
  endforeach()
endforeach()
file(GENERATE OUTPUT "${generated}/onnx_library.cc" CONTENT "${unit}")

set(onnx_sources "${generated}/onnx.pb.cc" "${generated}/onnx_library.cc")
set_source_files_properties("${generated}/onnx.pb.cc" PROPERTIES COMPILE_OPTIONS -w)
# Only models that cannot run reach it, so it is not worth optimising.
set_source_files_properties("${generated}/onnx_library.cc" PROPERTIES
  COMPILE_OPTIONS "-w;-O0;-g0;-fno-sanitize=all" SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(${onnx_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
set_source_files_properties("${generated}/onnx_library.cc" onnx/schemas.cc PROPERTIES
  COMPILE_DEFINITIONS
  "ONNX_ML;ONNX_NAMESPACE=graft::onnx::pb;ONNX_USE_LITE_PROTO;__ONNX_NO_DOC_STRINGS")

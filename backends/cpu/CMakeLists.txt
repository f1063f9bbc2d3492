find_library(GRAFT_OPENBLAS openblas REQUIRED)
find_path(GRAFT_CBLAS_INCLUDE cblas.h PATH_SUFFIXES openblas REQUIRED)

graft_layer(cpu
  attention.cc cpu_device.cc cursor.cc linear_attention.cc matmul.cc pointwise.cc rows.cc
  score_evaluator.cc varlen.cc
  USES graft::backends)
target_include_directories(graft_cpu SYSTEM PRIVATE "${GRAFT_CBLAS_INCLUDE}")
target_link_libraries(graft_cpu PRIVATE "${GRAFT_OPENBLAS}")

graft_layer(reference reference.cc reference_attention.cc
  reference_linear.cc reference_varlen.cc
  USES graft::ir)

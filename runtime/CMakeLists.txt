graft_sources(sources . calls decode verify)
graft_layer(runtime ${sources}
  compat/gpu_cuda.cc compat/gpu_cuda_attention.cc
  USES graft::reference graft::passes graft::frontends graft::cpu graft::cuda)
target_link_libraries(graft_runtime PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

include(precompile/precompile.cmake)
include(c/library.cmake)

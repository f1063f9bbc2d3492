graft_layer(runtime
  attention.cc decoder.cc dense_attention.cc devices.cc direct_call.cc
  managed_call.cc optimise.cc paged_kv_cache.cc plan.cc sample_inputs.cc
  session.cc site_probe.cc step_graph.cc step_runner.cc verify.cc
  verify_report.cc compat/gpu_cuda.cc compat/gpu_cuda_attention.cc
  USES graft::reference graft::passes graft::frontends graft::cpu graft::cuda)
target_link_libraries(graft_runtime PRIVATE
  $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

include(precompile/precompile.cmake)
include(c/library.cmake)

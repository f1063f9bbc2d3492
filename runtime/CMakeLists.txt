graft_layer(runtime
  attention.cc decoder.cc devices.cc paged_kv_cache.cc plan.cc session.cc step_graph.cc
  USES graft::passes graft::frontends graft::cpu graft::cuda)

graft_layer(runtime
  decoder.cc devices.cc plan.cc session.cc step_graph.cc
  USES graft::passes graft::frontends graft::cpu graft::cuda)

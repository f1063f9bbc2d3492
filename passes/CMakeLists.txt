graft_sources(sources . *)
graft_layer(passes ${sources}
  USES graft::ir)

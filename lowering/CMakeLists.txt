graft_sources(sources .)
graft_layer(lowering ${sources} USES graft::ir)

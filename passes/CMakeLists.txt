graft_sources(sources . *)
graft_fusion_files(matchers match.cc)
graft_layer(passes ${sources} ${matchers}
  USES graft::ir)

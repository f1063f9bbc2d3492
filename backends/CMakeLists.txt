graft_sources(sources . calls fusion ../lowering)
graft_layer(backends ${sources}
  USES graft::ir)

graft_sources(sources reference)
graft_layer(reference ${sources} USES graft::ir)

add_subdirectory(cpu)
add_subdirectory(cuda)

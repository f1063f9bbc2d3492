graft_sources(sources . calls)
graft_layer(backends ${sources} USES graft::lowering)

graft_sources(sources reference)
graft_layer(reference ${sources} USES graft::ir)

add_subdirectory(cpu)
add_subdirectory(cuda)

graft_layer(backends
  attention/call.cc attention/varlen_call.cc
  catalog.cc fusion/groups.cc fusion/projections.cc lowering.cc memory_plan.cc program.cc view.cc
  USES graft::ir)

add_subdirectory(cpu)
add_subdirectory(cuda)

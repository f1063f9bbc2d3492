# This and the sweeps are built only on request.
add_executable(time_sampling EXCLUDE_FROM_ALL time_sampling.cc)
graft_configure(time_sampling)
target_link_libraries(time_sampling PRIVATE graft::runtime)

if(NOT GRAFT_HAVE_CUDA)
  graft_layer(bench cpu.cc no_cuda.cc yardstick.cc
    USES graft::runtime graft::reference)
  return()
endif()

graft_layer(bench
  backward.cc cache_cases.cc cpu.cc dense_decode.cc engine.cc harness.cc
  packed_decode.cc prompt.cc step.cc yardstick.cc
  USES graft::runtime graft::reference)

foreach(sweep tune_backward tune_decode tune_prompt)
  add_executable(${sweep} EXCLUDE_FROM_ALL ${sweep}.cc)
  graft_configure(${sweep})
  target_link_libraries(${sweep} PRIVATE graft::bench)
endforeach()

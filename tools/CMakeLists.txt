find_package(CLI11 REQUIRED)

add_executable(graft
  arguments.cc bench.cc devices.cc drawing.cc explain.cc main.cc output.cc run.cc
  bench_cpu.cc progress_line.cc
  bench_prompt.cc bench_step.cc generate.cc site_list.cc verify.cc)
graft_configure(graft)
# Flags and reports are not worth the time that optimising them further takes.
target_compile_options(graft PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(graft PRIVATE
  graft::runtime graft::bench CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS
                            "GRAFT_VERSION=\"${PROJECT_VERSION}\"")

find_package(CLI11 REQUIRED)

graft_sources(sources .)
add_executable(graft ${sources})
graft_configure(graft)
# Flags and reports are not worth the time that optimising them further takes.
target_compile_options(graft PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(graft PRIVATE
  graft::runtime graft::bench CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc PROPERTIES COMPILE_DEFINITIONS
                            "GRAFT_VERSION=\"${PROJECT_VERSION}\"")

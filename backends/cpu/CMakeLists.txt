# Older releases of Highway install no CMake package.
find_path(GRAFT_HIGHWAY_INCLUDE hwy/highway.h REQUIRED)
if(GRAFT_OWN_TOOLCHAIN)
  include("${PROJECT_SOURCE_DIR}/cmake/toolchain/highway.cmake")
else()
  find_library(GRAFT_HIGHWAY hwy REQUIRED)
endif()

graft_sources(sources . *)
graft_layer(cpu ${sources}
  USES graft::backends)
target_include_directories(graft_cpu SYSTEM PRIVATE "${GRAFT_HIGHWAY_INCLUDE}")
target_link_libraries(graft_cpu PRIVATE
  "$<BUILD_INTERFACE:${GRAFT_HIGHWAY}>" $<INSTALL_INTERFACE:hwy>)
# Unoptimised, GCC refuses Highway's AVX-512 code, so Debug builds optimise these.
set_source_files_properties(vector/products.cc vector/row_math.cc vector/streams.cc
  vector/packed.cc vector/state_update.cc vector/wide_products.cc
  PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
# These let the compiler use vectors for score programs, and change no result.
set_property(SOURCE vector/row_math.cc APPEND PROPERTY
  COMPILE_OPTIONS -ftree-vectorize -fno-math-errno -fno-trapping-math)

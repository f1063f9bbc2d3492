# The Python package's compiled parts. pip builds this within Graft's own build.
# It is also a project of its own, for a Graft that is already installed:
#   pip wheel . -Ccmake.source-dir=python -Ccmake.define.CMAKE_PREFIX_PATH=...
cmake_minimum_required(VERSION 3.22)
project(graft_python LANGUAGES C CXX)

if(TARGET graft)
  set(command "$<TARGET_FILE:graft>")
else()
  find_package(graft REQUIRED COMPONENTS graft)
  find_program(command graft REQUIRED NO_DEFAULT_PATH
               PATHS "${graft_DIR}/../../.." "${graft_DIR}/../../../.."
               PATH_SUFFIXES bin)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind's split mode leaves what differs between Pythons to the package
# nanobind-backend. A free-threaded Python has no stable ABI, and needs it linked.
if(NOT NB_ABI MATCHES "[0-9]t")
  set(split_mode BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_native ${split_mode} NB_SUPPRESS_WARNINGS
  native/autograd.cc native/builder.cc native/calls.cc native/engine.cc native/kernels.cc
  native/models.cc native/module.cc)
target_compile_features(_native PRIVATE cxx_std_20)
target_include_directories(_native PRIVATE native)
target_link_libraries(_native PRIVATE graft::graft)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _native DESTINATION graft COMPONENT python)
install(PROGRAMS "${command}" DESTINATION graft/bin COMPONENT python)
get_target_property(library_type graft::graft TYPE)
if(library_type STREQUAL SHARED_LIBRARY)
  # A wheel holds no links, so the file takes the name that the loader asks for.
  install(FILES "$<TARGET_FILE:graft::graft>" DESTINATION graft COMPONENT python
          RENAME "$<TARGET_SONAME_FILE_NAME:graft::graft>")
endif()

if(TARGET graft AND SKBUILD)
  include(../cmake/wheel.cmake)
endif()

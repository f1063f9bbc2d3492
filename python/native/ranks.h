// What sessions, decoders and engines tell of their ranks.
#pragma once

#include "native.h"

namespace graft::python {

// For a class whose Ranks() gives its graft_ranks.
template <class Owner>
nb::class_<Owner> ClassWithRanks(nb::module_& module, const char* name) {
  const auto place = [](const Owner& owner) {
    const graft_ranks* ranks = owner.Ranks();
    return std::tuple(graft_ranks_first(ranks), graft_ranks_count(ranks),
                      graft_ranks_processes(ranks));
  };
  const auto share = [](const Owner& owner, const std::string& text) {
    return std::string(
        Make(graft_ranks_share, graft_string_free, owner.Ranks(), text.c_str())
            .get());
  };
  return nb::class_<Owner>(module, name)
      .def("place", place)
      .def("share", share);
}

}  // namespace graft::python

// The graft_ranks functions.
#include "graft/runtime/c/arguments.h"
#include "graft/runtime/c/errors.h"

using graft::c::Guard;

int64_t graft_ranks_first(const graft_ranks* ranks) {
  return ranks != nullptr ? graft::PlaceOf(*ranks->device).rank : 0;
}

int64_t graft_ranks_count(const graft_ranks* ranks) {
  return ranks != nullptr ? graft::PlaceOf(*ranks->device).ranks : 0;
}

int64_t graft_ranks_processes(const graft_ranks* ranks) {
  return ranks != nullptr ? graft::PlaceOf(*ranks->device).processes : 0;
}

graft_status graft_ranks_share(const graft_ranks* ranks, const char* text,
                               char** shared) {
  return Guard([&]() -> absl::Status {
    GRAFT_RETURN_IF_ERROR(graft::c::ClearOutput("shared", shared));
    GRAFT_RETURN_IF_ERROR(graft::c::NotNull({{"ranks", ranks}}));
    GRAFT_ASSIGN_OR_RETURN(
        const std::string first,
        graft::ShareFromFirstRank(*ranks->device, graft::c::TextOr(text)));
    *shared = graft::c::NewString(first);
    return absl::OkStatus();
  });
}

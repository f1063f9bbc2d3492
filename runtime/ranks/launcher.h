// Processes that torchrun or mpirun has started, one for each rank.
#pragma once

#include "graft/runtime/ranks/hub.h"

namespace graft::ranks {

struct Launch {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;   // On its machine.
  int local_ranks = 0;  // 0 if the launcher does not say.
  // Where rank 0 listens.
  std::string host;
  int port = 0;
};

// From the environment. Nothing unless there are several processes.
absl::StatusOr<std::optional<Launch>> FindLaunch();

// For rank 0: a socket for each rank, the first of which is left closed.
absl::StatusOr<std::vector<Socket>> AwaitRanks(const Launch& launch,
                                               Seconds timeout);
// For the others.
absl::StatusOr<Socket> ReachHub(const Launch& launch, Seconds timeout);

}  // namespace graft::ranks

// A thread beside rank 0 that every rank is linked to. It hands on their
// offers, and breaks the group if one of them fails, ends or stalls.
#pragma once

#include <thread>

#include "graft/runtime/ranks/socket.h"

namespace graft::ranks {

enum class Activity : char {
  kIdle = 'i',
  kWorking = 'w',  // In a call that all ranks take part in.
  kExcused = 'e',  // There, but in the caller's own code.
};

// How often the hub and the ranks tell each other that they live.
Seconds BeatPeriod(Seconds timeout);

// A socket for each rank. The thread ends when the group is broken, as it is
// once any of the other ends is closed.
std::jthread StartHub(std::vector<Socket> ranks, Seconds timeout);

// "rank 2", or "ranks 2, 3".
std::string NameRanks(const std::vector<size_t>& ranks);

}  // namespace graft::ranks

// The sample op in fp64, by sorting.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace graft::reference {

std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter,
                               std::array<uint32_t, 2> key);

// The op's u.
double Uniform(uint64_t seed, uint64_t draw);

// The chance of each token; all zero if there is none to pick.
std::vector<double> Chances(std::span<const double> logits, double temperature,
                            double top_p, int64_t top_k, double min_p = 0);

// Where the running sum of the chances first exceeds `u`; -1 if all are zero.
int64_t TokenAt(std::span<const double> chances, double u);

}  // namespace graft::reference

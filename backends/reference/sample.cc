#include "graft/backends/reference/sample.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace graft::reference {

std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter,
                               std::array<uint32_t, 2> key) {
  const auto halves = [](uint64_t x) {
    return std::pair<uint32_t, uint32_t>(x >> 32, x);
  };
  for (int round = 0; round < 10; ++round) {
    const auto [high0, low0] = halves(uint64_t{0xD2511F53} * counter[0]);
    const auto [high1, low1] = halves(uint64_t{0xCD9E8D57} * counter[2]);
    counter = {high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1],
               low0};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return counter;
}

double Uniform(uint64_t seed, uint64_t draw) {
  const auto word = [](uint64_t x, int i) {
    return static_cast<uint32_t>(x >> 32 * i);
  };
  const std::array<uint32_t, 4> bits = Philox(
      {word(draw, 0), word(draw, 1), 0, 0}, {word(seed, 0), word(seed, 1)});
  return std::ldexp(bits[0], -32) + std::ldexp(bits[1] >> 11, -53);
}

std::vector<double> Chances(std::span<const double> logits, double temperature,
                            double top_p, int64_t top_k, double min_p) {
  std::vector<double> chances(logits.size());
  std::vector<double> kept;
  std::ranges::copy_if(logits, std::back_inserter(kept),
                       [](double x) { return x > -HUGE_VAL; });
  if (kept.empty()) return chances;
  std::ranges::sort(kept, std::greater());
  const double greatest = kept[0];
  if (!(temperature > 0) || top_k == 1) {
    chances[std::ranges::find(logits, greatest) - logits.begin()] = 1;
    return chances;
  }
  const auto weight = [&](double x) {
    if (x == greatest) return 1.0;
    return std::isinf(greatest) ? 0 : std::exp((x - greatest) / temperature);
  };
  const auto keep_from = [&](double least) {
    std::erase_if(kept, [&](double x) { return x < least; });
  };
  const auto total = [&] {
    return std::transform_reduce(kept.begin(), kept.end(), 0.0, std::plus(),
                                 weight);
  };
  if (top_k > 0 && top_k < std::ssize(kept)) keep_from(kept[top_k - 1]);
  if (top_p < 1) {
    size_t last = 0;
    for (double missing = top_p * total() - 1;
         missing > 0 && last + 1 < kept.size();)
      missing -= weight(kept[++last]);
    keep_from(kept[last]);
  }
  while (weight(kept.back()) < std::min(min_p, 1.0)) kept.pop_back();
  const double sum = total();
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits[i] >= kept.back()) chances[i] = weight(logits[i]) / sum;
  }
  return chances;
}

int64_t TokenAt(std::span<const double> chances, double u) {
  int64_t token = -1;
  double sum = 0;
  for (int64_t i = 0; i < std::ssize(chances) && sum <= u; ++i) {
    if (chances[i] > 0) token = i;
    sum += chances[i];
  }
  return token;
}

}  // namespace graft::reference

// The order in which the tensor-core kernels take a job's tokens.
#pragma once

#include "graft/backends/cuda/linear/job.cuh"

namespace graft::cuda {

inline constexpr unsigned kOnes = 0x3f803f80;  // Two in bf16.

// A chunk of keys, of one head's queries, or of both. The heads of a group
// follow each other.
struct Round {
  int first_key = 0;
  int keys = 0;
  int first_query = 0;
  int queries = 0;
  int member = 0;
};

template <class Config>
class Rounds {
 public:
  Rounds(const LinearParams& p, const Job& job) : p_(p), job_(job) {}

  int group() const { return Config::kGrouped ? p_.group : 1; }

  int count() const {
    return Chunks(job_.keys) + (Chunks(KeylessQueries()) +
                                Chunks(job_.queries - KeylessQueries())) *
                                   group();
  }

  Round At(int number) const {
    if (number < Chunks(job_.keys)) {
      // Backwards, so that the next launch finds its first keys in the L2
      // cache.
      const int first = (Chunks(job_.keys) - 1 - number) * kChunk;
      return {job_.first_key + first, min(job_.keys - first, kChunk)};
    }
    const unsigned rest = number - Chunks(job_.keys);
    const int chunk = rest / group();
    const int keyless = KeylessQueries();
    const bool has_keys = chunk >= Chunks(keyless);
    const int done = has_keys ? keyless + (chunk - Chunks(keyless)) * kChunk
                              : chunk * kChunk;
    const int count = min((has_keys ? job_.queries : keyless) - done, kChunk);
    const int first = job_.first_query + done;
    return {first + (p_.keys - p_.queries), has_keys ? count : 0, first, count,
            static_cast<int>(rest % group())};
  }

  // The whole block starts to copy `count` tokens, from `channel` to `width`.
  template <class Rows>
  void Load(const attention::Strided& tensor, int head, int first, int count,
            int channel, int width, char* tile) const {
    const auto* start =
        job_.unit.Row<typename Config::Element>(tensor, head, first) +
        channel * tensor.channel;
    Rows::template Load<kChunk, Config::kThreads>(
        tile, threadIdx.x, count, tensor.channel,
        [&](int row, int down) {
          return start + row * tensor.token + down * tensor.token;
        },
        width - channel);
  }

  // The same for a round's queries and keys, whose tiles lie one after the
  // other. Keys come with the first head of a group.
  template <class Rows>
  void LoadFeatures(const Round& round, char* tiles) const {
    if (round.queries > 0)
      Load<Rows>(p_.query, job_.unit.Head(p_, round.member), round.first_query,
                 round.queries, 0, Config::kHeadDim, tiles);
    if (round.keys > 0 && round.member == 0)
      Load<Rows>(p_.key, job_.unit.kv_head, round.first_key, round.keys, 0,
                 Config::kHeadDim, tiles + kChunk * Rows::kPitch);
  }

 private:
  static constexpr int kChunk = Config::kChunk;

  static int Chunks(int tokens) {
    return (static_cast<unsigned>(tokens) + kChunk - 1) / kChunk;
  }

  // The job's first queries that bring no key: with more queries than keys,
  // some of a causal call's too.
  int KeylessQueries() const {
    return p_.causal ? min(max(p_.queries - p_.keys - job_.first_query, 0),
                           job_.queries)
                     : job_.queries;
  }

  const LinearParams& p_;
  const Job& job_;
};

}  // namespace graft::cuda

// Runs a score program on the CPU, a run of neighbouring keys at a time.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "graft/backends/attention/call.h"

namespace graft::cpu {

// The indices that the scores of one query share.
struct ScoreRow {
  int batch = 0;
  int head = 0;
  int query = 0;
  int64_t position = 0;
};

class ScoreEvaluator {
 public:
  static constexpr int kRun = 64;

  explicit ScoreEvaluator(const attention::Call& call);

  // Replaces the scores of at most kRun keys, from `first_key` on.
  void Run(const ScoreRow& row, int first_key, std::span<float> scores);

 private:
  // One term's values. Booleans and integers of either width are `whole`.
  struct Register {
    std::array<float, kRun> real;
    std::array<int64_t, kRun> whole;

    template <class T>
    T* As() {
      if constexpr (std::is_same_v<T, float>) {
        return real.data();
      } else {
        return whole.data();
      }
    }
  };

  template <class T>
  void Compute(const ScoreTerm& term, const ScoreRow& row, int first_key,
               std::span<const float> scores, T* to);
  template <class T>
  void ReadSide(const ScoreTerm& term, const ScoreRow& row, int first_key,
                std::span<T> to);
  template <class T>
  void Apply(const ScoreTerm& term, std::span<T> to);

  const attention::Call& call_;
  std::vector<Register> registers_;
};

}  // namespace graft::cpu

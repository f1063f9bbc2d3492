// Runs a score program on the CPU, a tile of keys at a time.
#pragma once

#include <array>
#include <vector>

#include "graft/backends/calls/call.h"
#include "graft/backends/cpu/vector/vector.h"

namespace graft::cpu {

// The indices that the scores of one query share.
struct ScoreRow {
  int head = 0;
  int query = 0;
  int64_t position = 0;
};

// A value is computed again only when something that it depends on has changed.
// So the heads of a group share a mask, and all rows share a function of keys.
class ScoreEvaluator {
 public:
  // For the call's program, in one batch entry.
  void Start(const attention::Call& call, int batch);

  // `scores` has kTile entries, of which `count` are of keys that exist.
  void Run(const ScoreRow& row, int first_key, int count, float* scores);

 private:
  // What a value depends on.
  enum Source : uint8_t {
    kStart = 1,
    kHead = 2,
    kQuery = 4,
    kKey = 8,
    kScore = 16
  };

  // Computes the register of the same number, which holds floats if its type is
  // f32 and int64_t otherwise. The type may differ from that of the term: a
  // boolean stays in the form that it was computed in.
  struct Instruction {
    DType type = DType::kF32;
    unsigned sources = kStart;
    TermKernel kernel = nullptr;
    const ScoreTerm* leaf = nullptr;  // In place of a kernel.
    std::array<int, 4> operands = {};

    bool uniform() const { return (sources & (kKey | kScore)) == 0; }
  };

  union alignas(kLanes * sizeof(float)) Register {
    std::array<float, kTile> real;
    std::array<int64_t, kTile> whole;
  };

  // These return the number of a register.
  int Compile(const ScoreTerm& term);
  int Emit(Instruction instruction, const std::vector<int>& operands);
  int EmitCast(int operand, DType type);
  unsigned SourcesOf(const ScoreTerm& leaf) const;

  void RunLeaf(const Instruction& instruction, Register& to) const;
  void ReadSide(const Instruction& instruction, Register& to) const;

  const attention::Call* call_ = nullptr;
  std::vector<Instruction> instructions_;
  std::vector<int> register_of_term_;
  std::vector<Register> registers_;

  // Of the latest run.
  bool started_ = false;
  int batch_ = 0;
  ScoreRow row_;
  int first_key_ = 0;
  int count_ = 0;
  const float* scores_ = nullptr;
};

}  // namespace graft::cpu

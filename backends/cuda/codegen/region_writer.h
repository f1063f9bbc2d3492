// Writes the code that works out elements of a fused instruction's values.
#pragma once

#include <functional>
#include <map>

#include "graft/backends/cuda/codegen/instruction_writer.h"

namespace graft::cuda {

// The threads that share a row; see RowTeam in tile/row_team.cuh.
struct Team {
  int threads = 0;
  int64_t length = 0;
  int64_t width = 1;
  // Whether the block has threads that do not make the same calls.
  bool apart = false;
  // Whether it also holds rows whose elements do not lie together.
  bool holds_any = false;

  // With chunks as wide as `dtype` and the alignment of `outputs` allow.
  static Team For(int threads, int64_t length, DType dtype,
                  std::span<const View> outputs);

  int64_t slots() const { return CeilDiv(length, threads * width) * width; }
  bool CanMove(const View& view) const;
};

// Code goes to the outermost place that has what it needs: once for the row, or
// for each element. Rows that a team reads whole are first held in registers,
// so that all their loads are in flight at once.
class RegionWriter {
 public:
  // An expression, and whether it differs from element to element.
  struct Term {
    std::string text;
    bool varies = false;
  };
  using Place = std::vector<Term>;

  explicit RegionWriter(InstructionWriter& writer, const Team& team = {});

  // Stands for a node at every place.
  void Bind(int node, Term term) { bound_[node] = std::move(term); }
  // The element, widened.
  Term Element(Value value, const Place& at);

  // Has the team work out a row, at the coordinates `at` on the axes before
  // the last. `store` is a statement that puts `chunk` at position `x`.
  void WriteRow(Value value, const Coordinates& at, const std::string& store);

  static Place PlaceOf(const Coordinates& at, bool varies = false);

  // Loads of constants, which may come before the wait for the previous kernel.
  const std::string& early_code() const { return early_; }
  std::string row_code() const { return held_ + row_.code; }
  // The statements for the current element, which then ends.
  std::string TakeElementCode() { return std::exchange(element_, {}).code; }

  std::string Definitions() const;
  // Marks the parameters that no kernel writes.
  void set_constant(std::function<bool(const View&)> is_constant) {
    is_constant_ = std::move(is_constant);
  }

 private:
  struct Scope {
    std::string code;
    std::map<std::string, std::string> names;  // Of expressions.
    std::map<std::string, Term> elements;      // By node and place.
  };

  Term Define(const std::string& expression, bool varies);
  Term Rounded(const Node& node, const std::string& expression, bool varies);
  Term Compute(int id, const Place& at);
  Term Load(size_t input, const Place& at);
  std::string Hold(size_t input, const Place& at);
  Term Pick(int id, const Place& at);
  Term Choose(const Node& node, const Place& at);
  Term AddUp(const Node& node, Place at);
  Term Fold(const Node& node, Place at);
  Place OperandPlace(const Node& node, size_t operand, const Place& at);
  std::string ElementFunction(Value value, const Place& at);

  InstructionWriter& writer_;
  const Region& region_;
  Team team_;
  std::map<int, size_t> inputs_;  // Of the parameters.
  std::map<int, Term> bound_;
  std::function<bool(const View&)> is_constant_;
  std::string early_;
  std::string held_;
  std::map<std::string, std::string> held_names_;
  int64_t held_bytes_ = 0;
  Scope row_;
  Scope element_;
  int names_ = 0;
};

}  // namespace graft::cuda

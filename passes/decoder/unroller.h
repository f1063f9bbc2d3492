// Rewrites a step of one token for many, along a new first axis.
#pragma once

#include <map>
#include <set>

#include "graft/ir/folding_builder.h"
#include "graft/ir/view.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/history.h"
#include "graft/passes/decoder/shift_register.h"
#include "graft/passes/decoder/token_axis.h"

namespace graft {

// It takes the ops that keep tokens apart, and the recurrent states of tokens
// that follow each other. A subclass says where the tokens are, and what
// becomes of their caches.
class Unroller {
 public:
  Unroller(const Unroller&) = delete;
  Unroller& operator=(const Unroller&) = delete;
  virtual ~Unroller() = default;

 protected:
  enum class Kind : uint8_t {
    kWaiting,  // For the input of a shift register.
    kSame,     // For all tokens.
    kEach,     // With a first axis of tokens.
    kPast,     // A cache, before the first token.
    kHistory,  // Each token has a start of it.
    kFirst,    // A recurrent state, before the first token.
    kLast,     // The same, after the last.
  };

  // What stands for a value of the step.
  struct Unrolled {
    Kind kind = Kind::kWaiting;
    Value value;
    HistoryStride stride;
    View state;  // Where its elements lie in the input that is the `buffer`.
    // In place of the value of a history: each token's own part, as kEach.
    Value entries;
  };
  using Operands = std::vector<Unrolled>;

  // `narrow` is as UnrollOptions has it. The step must outlive this.
  Unroller(const Graph& step, bool narrow);

  // The step's inputs must all have been given their stand-ins.
  void VisitNodes();
  // The result for an input, or an invalid Value if it has none.
  Value PresentOf(Value input) const;
  // `before` is a recurrent input as the first token finds it.
  void AddState(Value input, Value before);
  // Each token must have found what the one before it would have left.
  Value StateAfter(Value input);
  // The stride of a cache's concat, if it is the one that the step keeps.
  HistoryStride StrideOfAppend(int id, const Operands& parts) const;
  HistoryStride StrideOnHistory(int id, const Operands& operands) const;
  // Zero for the tokens of padding. The rows are the first axis of a token.
  Value OfRealTokens(Value x, const Node& node);
  Value Refuse(const Node& node);

  // i64 [tokens]: the value of a size that follows `past`.
  virtual Value Positions(const Dim& size) = 0;
  // A table's entry at each token's position, as kEach.
  virtual Value OwnEntries(const Unrolled& table, int64_t axis) = 0;
  virtual Unrolled Append(int id, const Operands& parts) = 0;
  // `node` has the operands' stand-ins.
  virtual Unrolled OnHistory(int id, Node node, const Operands& operands) = 0;
  virtual Value Attend(const Node& node, const Operands& given) = 0;
  virtual void Recur(int id, const Operands& given);
  virtual std::optional<Value> OnEach(int id, Node node,
                                      const std::vector<bool>& differ);

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  const Graph& step_;
  const Region& body_;
  const Dim past_ = Dim::Symbol(kPastSymbol);
  const Dim new_ = Dim::Symbol(kNewSymbol);
  const Value real_;
  FoldingBuilder b_;
  TokenAxis axis_{b_, new_};
  std::map<Value, Unrolled> of_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)

 private:
  struct Register {
    ShiftRegister shift;
    Value before;  // The input.
    Value after;
  };

  bool OpenShiftRegister();
  bool Visit(int id);
  bool TakesOwnEntry(const Node& node);
  Unrolled LayOutState(const Node& node, Unrolled state);
  bool HasRowsFirst(const View& state) const;

  bool narrow_;
  std::map<Value, Register> registers_;
  std::set<int> threaded_;  // The inputs that a recurrence has taken.
};

// `step` for one new token, with an op for each site of attention.
absl::StatusOr<Graph> ForOneToken(const Graph& step);

}  // namespace graft

#include "graft/backends/cpu/chain/chain.h"

#include <absl/container/inlined_vector.h>

#include "graft/backends/cpu/vector/cursor.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/row_chain.h"

namespace graft::cpu {
namespace {

// A tile has as many whole rows as fit in this many elements, or else one.
constexpr int64_t kTileElements = 768;
// Of one term on one element, in multiply-adds.
constexpr double kTermWork = 4;
// With more terms, a run allocates.
constexpr size_t kUsualTerms = 128;

}  // namespace

class Chain::Compiler {
 public:
  Compiler(Chain& chain, Instruction& instruction)
      : chain_(chain),
        terms_(chain.terms_),
        instruction_(instruction),
        region_(std::get<FusedRegion>(instruction.op).region) {}

  void Run() {
    chain_.length_ = RowLength(region_).offset();
    for (const Node& node : region_.nodes) term_of_.push_back(Compile(node));
    AssignSlots();
  }

 private:
  using Kind = Term::Kind;

  bool has_rows() const { return chain_.length_ > 1; }

  int Add(const Term& term) {
    terms_.push_back(term);
    return static_cast<int>(terms_.size()) - 1;
  }

  int Rounded(int term, DType dtype) {
    if (dtype == DType::kF32) return term;
    return Add({.kind = Kind::kRound,
                .per_row = terms_[term].per_row,
                .of = {term, -1, -1},
                .dtype = dtype});
  }

  int AddInput(bool per_row) {
    View& view = instruction_.inputs[inputs_];
    Shape shape = instruction_.output.shape;
    if (has_rows()) shape.back() = chain_.length_;
    view = view.BroadcastTo(shape);
    bool steady = true;
    for (int axis = 0; axis < view.rank() - (has_rows() ? 1 : 0); ++axis)
      steady = steady && (view.strides[axis] == 0 || view.shape[axis] == 1);
    if (per_row && !steady) view.shape.back() = 1;
    return Add(
        {.per_row = per_row && !steady, .steady = steady, .input = inputs_++});
  }

  int Compile(const Node& node) {
    const auto& [dtype, shape] = node.types[0];
    const bool per_row = has_rows() && (shape.empty() || shape.back() == 1);
    if (node.Is<Parameter>()) return AddInput(per_row);
    if (const auto* op = node.As<Constant>()) {
      return Add({.kind = Kind::kConstant,
                  .steady = true,
                  .constant = static_cast<float>(op->value.GetDouble(0))});
    }
    Term term{.kind = Kind::kApply, .per_row = per_row, .dtype = dtype};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      term.of[i] = term_of_[node.operands[i].node];
      if (!per_row && terms_[term.of[i]].per_row)
        term.of[i] = Add({.kind = Kind::kSpread, .of = {term.of[i], -1, -1}});
    }
    if (node.Is<Cast>()) return Rounded(term.of[0], dtype);
    if (const auto* op = node.As<Reduce>()) {
      term.kind = op->kind == Reduction::kSum ? Kind::kSum : Kind::kMean;
      return Add(term);
    }
    term.kernel = KernelFor(node.As<Elementwise>()->fn, DType::kF32);
    return Rounded(Add(term), dtype);
  }

  // Terms that are never needed together share one. Slot 0 is left for
  // rounding.
  void AssignSlots() {
    std::vector<size_t> last_reader(terms_.size());
    for (size_t i = 0; i < terms_.size(); ++i) {
      for (const int operand : terms_[i].of) {
        if (operand >= 0) last_reader[operand] = i;
      }
    }
    std::vector<int> free;
    for (size_t i = 0; i < terms_.size(); ++i) {
      if (terms_[i].steady || free.empty()) free.push_back(++chain_.slots_);
      terms_[i].slot = free.back();
      free.pop_back();
      for (const int operand : terms_[i].of) {
        if (operand < 0 || terms_[operand].steady || last_reader[operand] != i)
          continue;
        last_reader[operand] = 0;
        free.push_back(terms_[operand].slot);
      }
    }
    ++chain_.slots_;
  }

  Chain& chain_;
  std::vector<Term>& terms_;
  Instruction& instruction_;
  const Region& region_;
  std::vector<int> term_of_;  // Of each node.
  int inputs_ = 0;
};

// One thread's way through neighbouring rows.
class Chain::Tiles {
 public:
  Tiles(const Chain& chain, std::span<const TensorRef> inputs,
        const TensorRef& output, int64_t first_row, int64_t most_rows)
      : chain_(chain),
        to_(output, Count(chain.terms_.back(), first_row)),
        values_(chain.terms_.size()) {
    thread_local Scratch scratch;
    slots_ = scratch.Take(chain.slots_, most_rows * chain.length_);
    for (const Term& term : chain.terms_) {
      if (term.kind == Term::Kind::kInput)
        from_.emplace_back(inputs[term.input], Count(term, first_row));
    }
  }

  // No tile has more rows than the first.
  void Next(int64_t rows) {
    const std::vector<Term>& terms = chain_.terms_;
    const int64_t count = Count(terms.back(), rows);
    float* in_place = InPlace(to_, count);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].steady && values_[i] != nullptr) continue;
      values_[i] = Compute(terms[i], rows,
                           in_place != nullptr && i + 1 == terms.size()
                               ? in_place
                               : slots_[terms[i].slot]);
    }
    if (in_place == nullptr) {
      to_.Write(std::span(values_.back(), count));
    } else if (values_.back() != in_place) {
      std::copy_n(values_.back(), count, in_place);
    }
  }

 private:
  int64_t Count(const Term& term, int64_t rows) const {
    return term.per_row ? rows : rows * chain_.length_;
  }

  // It also fetches the next tile. The processor would not, while it works on
  // this one: that costs an encoder a twentieth of its time on Zen 5.
  static float* InPlace(Cursor& at, int64_t count) {
    float* tile = count % kLanes == 0 ? at.InPlace<float>(count) : nullptr;
    if (tile == nullptr || at.run() < count) return tile;
    for (int64_t i = 0; i < count; i += kLanes)
      __builtin_prefetch(static_cast<const float*>(at.data()) + i, 0, 2);
    return tile;
  }

  static float* Read(Cursor& from, int64_t count, float* to) {
    float* in_place = InPlace(from, count);
    if (in_place != nullptr) return in_place;
    from.Read(std::span(to, count));
    return to;
  }

  // Returns `to`, unless the value is in memory as it is needed.
  float* Compute(const Term& term, int64_t rows, float* to) {
    const int64_t count = Count(term, rows);
    const int64_t length = chain_.length_;
    const auto operand = [&](size_t i) {
      return values_[term.of[term.of[i] < 0 ? 0 : i]];
    };
    switch (term.kind) {
      case Term::Kind::kInput:
        return Read(from_[term.input], count, to);
      case Term::Kind::kConstant:
        Widen(DType::kF32, &term.constant, 0, count, to);
        break;
      case Term::Kind::kApply:
        term.kernel(operand(0), operand(1), operand(2), to, Padded(count));
        break;
      case Term::Kind::kRound:
        Narrow(term.dtype, slots_[0], 1, count, operand(0));
        Widen(term.dtype, slots_[0], 1, count, to);
        break;
      case Term::Kind::kSum:
      case Term::Kind::kMean:
        for (int64_t row = 0; row < rows; ++row) {
          double total = Total(operand(0) + row * length, length);
          if (term.kind == Term::Kind::kMean)
            total /= static_cast<double>(length);
          to[row] = static_cast<float>(RoundTo(term.dtype, total));
        }
        break;
      case Term::Kind::kSpread:
        for (int64_t row = 0; row < rows; ++row)
          Widen(DType::kF32, operand(0) + row, 0, length, to + row * length);
        break;
    }
    return to;
  }

  const Chain& chain_;
  Cursor to_;
  absl::InlinedVector<Cursor, kMaxFusedInputs> from_;
  absl::InlinedVector<float*, kUsualTerms> values_;  // Of each term.
  Matrix slots_;
};

Chain::Chain(Instruction& instruction) { Compiler(*this, instruction).Run(); }

void Chain::Run(std::span<const TensorRef> inputs,
                const TensorRef& output) const {
  const int64_t rows = output.size() / (terms_.back().per_row ? 1 : length_);
  const int64_t step = std::max<int64_t>(kTileElements / length_, 1);
  const auto work = static_cast<double>(length_ * std::ssize(terms_));
  RunRanges(rows, work * kTermWork, step, [&](int64_t begin, int64_t end) {
    Tiles tiles(*this, inputs, output, begin, std::min(step, end - begin));
    for (; begin < end; begin += step) tiles.Next(std::min(step, end - begin));
  });
}

}  // namespace graft::cpu

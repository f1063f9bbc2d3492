#include "graft/backends/cpu/flash/score_evaluator.h"

#include <algorithm>
#include <numeric>

#include "graft/backends/cpu/vector/row_tile.h"
#include "graft/ir/storage.h"

namespace graft::cpu {
namespace {

// Element `offset` of a side tensor, as a term of type T.
template <class T, class Register>
void Pick(DType stored, const void* data,
          const std::array<int64_t, kTile>& offsets, int count, Register& to) {
  VisitStorage(stored, [&]<class S>(S) {
    for (int i = 0; i < count; ++i) {
      to[i] = Convert<typename Register::value_type>(
          Convert<T>(static_cast<const S*>(data)[offsets[i]]));
    }
  });
  std::fill(to.begin() + count, to.end(), to[count - 1]);
}

}  // namespace

void ScoreEvaluator::Start(const attention::Call& call, int batch) {
  call_ = &call;
  batch_ = batch;
  started_ = false;
  instructions_.clear();
  register_of_term_.clear();
  for (const ScoreTerm& term : call.program)
    register_of_term_.push_back(Compile(term));
  registers_.resize(instructions_.size());
}

int ScoreEvaluator::Emit(Instruction instruction,
                         const std::vector<int>& operands) {
  for (size_t i = 0; !operands.empty() && i < instruction.operands.size();
       ++i) {
    instruction.operands[i] = operands[std::min(i, operands.size() - 1)];
    instruction.sources |= instructions_[instruction.operands[i]].sources;
  }
  instructions_.push_back(instruction);
  return static_cast<int>(instructions_.size()) - 1;
}

int ScoreEvaluator::EmitCast(int operand, DType type) {
  return Emit({.type = type,
               .kernel = KernelForCast(instructions_[operand].type, type)},
              {operand});
}

unsigned ScoreEvaluator::SourcesOf(const ScoreTerm& leaf) const {
  if (leaf.kind == TermKind::kScore) return kScore;
  if (leaf.kind == TermKind::kHead) return kHead;
  if (leaf.kind == TermKind::kKey) return kKey;
  if (leaf.kind == TermKind::kQuery || leaf.kind == TermKind::kPosition)
    return kQuery;
  if (leaf.kind != TermKind::kSide || !leaf.of.empty()) return 0;
  const attention::Strided& at = call_->params.sides[leaf.side].at;
  return (at.head != 0 ? kHead : 0) | (at.token != 0 ? kQuery : 0) |
         (at.channel != 0 ? kKey : 0);
}

int ScoreEvaluator::Compile(const ScoreTerm& term) {
  std::vector<int> operands;
  operands.reserve(term.of.size());
  for (const int64_t earlier : term.of)
    operands.push_back(register_of_term_[earlier]);
  if (term.kind == TermKind::kCast) return EmitCast(operands[0], term.type);
  if (term.kind != TermKind::kApply) {
    return Emit(
        {.type = term.type, .sources = kStart | SourcesOf(term), .leaf = &term},
        operands);
  }
  const bool real = instructions_[operands.back()].type == DType::kF32;
  const DType type = real ? DType::kF32 : DType::kI64;
  for (int& operand : operands) {
    if ((instructions_[operand].type == DType::kF32) != real)
      operand = EmitCast(operand, type);
  }
  const int result =
      Emit({.type = type, .kernel = KernelFor(term.fn, type)}, operands);
  // Narrow integers wrap.
  return term.type == DType::kI32 ? EmitCast(result, term.type) : result;
}

void ScoreEvaluator::ReadSide(const Instruction& instruction,
                              Register& to) const {
  const ScoreTerm& term = *instruction.leaf;
  const auto& [at, last] = call_->params.sides[term.side];
  const DType stored = call_->side_dtypes[term.side];
  const int count = instruction.uniform() ? 1 : count_;
  std::array<int64_t, kTile> offsets;
  if (term.of.empty()) {
    const int64_t first = batch_ * at.batch + row_.head * at.head +
                          row_.query * at.token + first_key_ * at.channel;
    if (term.type == DType::kF32 && count == kTile) {
      return Widen(stored, Address(at, stored, first), at.channel, count,
                   to.real.data());
    }
    for (int i = 0; i < count; ++i) offsets[i] = first + i * at.channel;
  } else {
    const std::array strides = {at.batch, at.head, at.token, at.channel};
    offsets.fill(0);
    for (size_t axis = 0; axis < strides.size(); ++axis) {
      const auto& index = registers_[instruction.operands[axis]].whole;
      for (int i = 0; strides[axis] != 0 && i < count; ++i)
        offsets[i] +=
            std::clamp<int64_t>(index[i], 0, last[axis]) * strides[axis];
    }
  }
  if (term.type == DType::kF32)
    return Pick<float>(stored, at.data, offsets, count, to.real);
  if (term.type == DType::kBool)
    return Pick<Bool8>(stored, at.data, offsets, count, to.whole);
  if (term.type == DType::kI32)
    return Pick<int32_t>(stored, at.data, offsets, count, to.whole);
  Pick<int64_t>(stored, at.data, offsets, count, to.whole);
}

void ScoreEvaluator::RunLeaf(const Instruction& instruction,
                             Register& to) const {
  const ScoreTerm& term = *instruction.leaf;
  switch (term.kind) {
    case TermKind::kScore:
      std::copy_n(scores_, kTile, to.real.begin());
      return;
    case TermKind::kBatch:
      return to.whole.fill(batch_);
    case TermKind::kHead:
      return to.whole.fill(row_.head);
    case TermKind::kQuery:
      return to.whole.fill(row_.query);
    case TermKind::kKey:
      return std::iota(to.whole.begin(), to.whole.end(), int64_t{first_key_});
    case TermKind::kPosition:
      return to.whole.fill(row_.position);
    case TermKind::kConstant:
      return term.type == DType::kF32
                 ? to.real.fill(static_cast<float>(term.value))
                 : to.whole.fill(static_cast<int64_t>(term.value));
    case TermKind::kSide:
      return ReadSide(instruction, to);
    case TermKind::kCast:
    case TermKind::kApply:
      break;
  }
}

void ScoreEvaluator::Run(const ScoreRow& row, int first_key, int count,
                         float* scores) {
  const unsigned changed =
      kScore | (started_ ? 0 : kStart) | (row.head != row_.head ? kHead : 0) |
      (row.query != row_.query ? kQuery : 0) |
      (first_key != first_key_ || count != count_ ? kKey : 0);
  started_ = true;
  row_ = row;
  first_key_ = first_key;
  count_ = count;
  scores_ = scores;
  for (size_t i = 0; i < instructions_.size(); ++i) {
    const Instruction& instruction = instructions_[i];
    if ((instruction.sources & changed) == 0) continue;
    if (instruction.leaf != nullptr) {
      RunLeaf(instruction, registers_[i]);
      continue;
    }
    const std::array<int, 4>& of = instruction.operands;
    Register& to = registers_[i];
    instruction.kernel(&registers_[of[0]], &registers_[of[1]],
                       &registers_[of[2]], &to,
                       instruction.uniform() ? kLanes : kTile);
    if (!instruction.uniform()) continue;
    instruction.type == DType::kF32 ? to.real.fill(float{to.real[0]})
                                    : to.whole.fill(int64_t{to.whole[0]});
  }
  std::copy_n(registers_[register_of_term_.back()].real.begin(), kTile, scores);
}

}  // namespace graft::cpu

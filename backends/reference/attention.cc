#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "graft/backends/reference/reference.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::reference {
namespace {

struct Row {
  int64_t batch;
  int64_t head;
  int64_t kv_head;
  int64_t query;
  int64_t position;
};

double ReadSide(const Attention& op, std::span<const Array> operands,
                int64_t number, Extents index,
                const std::vector<double>& picked) {
  size_t input = 0;
  while (op.inputs[input] != AttentionInput::kSide || number-- > 0) ++input;
  const Array& side = operands[3 + input];
  for (size_t axis = 0; axis < picked.size(); ++axis) {
    index[axis] = static_cast<int64_t>(std::clamp(
        picked[axis], 0.0, static_cast<double>(side.shape[axis] - 1)));
  }
  return side.At(index);
}

double RunProgram(const Attention& op, std::span<const Array> operands,
                  const Row& row, int64_t key, double score) {
  if (op.program.empty()) return score;
  const std::array leaves = {row.batch, row.head, row.query, key, row.position};
  std::vector<double> terms;
  for (const ScoreTerm& term : op.program) {
    std::vector<double> of;
    of.reserve(4);
    for (const int64_t earlier : term.of) of.push_back(terms[earlier]);
    double x = score;
    if (term.kind == TermKind::kApply) {
      of.resize(3);
      x = Apply(term.fn, term.type, of[0], of[1], of[2]);
    } else if (term.kind == TermKind::kCast) {
      x = of[0];
    } else if (term.kind == TermKind::kSide) {
      x = ReadSide(op, operands, term.side,
                   {row.batch, row.head, row.query, key}, of);
    } else if (term.kind == TermKind::kConstant) {
      x = term.value;
    } else if (term.kind != TermKind::kScore) {
      x = static_cast<double>(leaves[static_cast<size_t>(term.kind) - 1]);
    }
    terms.push_back(ConvertTo(term.type, x));
  }
  return terms.back();
}

double Score(const Attention& op, std::span<const Array> operands,
             const Row& row, int64_t key) {
  if (op.causal && key > row.position) return -kInfinity;
  if (op.window > 0 && key <= row.position - op.window && key >= op.kept_prefix)
    return -kInfinity;
  const Array& q = operands[0];
  const double* left =
      q.values.data() +
      ((row.batch * q.shape[1] + row.head) * q.shape[2] + row.query) *
          q.shape[3];
  double score = 0;
  const auto multiply = [&](const Array& k) {
    const double* right =
        k.values.data() +
        ((row.batch * k.shape[1] + row.kv_head) * k.shape[2] + key) *
            k.shape[3];
    for (int64_t d = 0; d < k.shape[3]; ++d) score += *left++ * right[d];
  };
  if (op.latent) multiply(operands[2]);
  multiply(operands[1]);
  score *= op.scale;
  if (op.softcap > 0) score = op.softcap * std::tanh(score / op.softcap);
  if (const Array* slopes = op.Find(AttentionInput::kAlibi, operands)) {
    score += slopes->At({row.head}) * static_cast<double>(key - row.position);
  }
  if (const Array* bias = op.Find(AttentionInput::kBias, operands))
    score += bias->At({row.batch, row.head, row.query, key});
  const Array* mask = op.Find(AttentionInput::kMask, operands);
  if (mask != nullptr && mask->At({row.batch, row.head, row.query, key}) == 0)
    score = op.mask_fill;
  return RunProgram(op, operands, row, key, score);
}

// The keys of a row: those of its list that are live, or else all of them.
std::vector<int64_t> KeysOf(const Attention& op,
                            std::span<const Array> operands, const Row& row,
                            int64_t live) {
  const Array* list = op.Find(AttentionInput::kKeyList, operands);
  std::vector<int64_t> keys(list == nullptr ? operands[2].shape[2] : 0);
  std::iota(keys.begin(), keys.end(), 0);
  for (int64_t i = 0; list != nullptr && i < list->shape[3]; ++i) {
    const double key = list->At({row.batch, row.kv_head, row.query, i});
    if (key >= 0 && key < static_cast<double>(live))
      keys.push_back(static_cast<int64_t>(key));
  }
  return keys;
}

// A row's greatest logit, and the sum of exp(logit - greatest).
std::pair<double, double> Denominator(const std::vector<double>& scores,
                                      double sink) {
  double greatest = sink;
  for (const double score : scores) greatest = std::max(greatest, score);
  double total = std::exp(sink - greatest);
  for (const double score : scores) total += std::exp(score - greatest);
  return {greatest, total};
}

bool IsEmpty(const std::vector<double>& scores, double sink) {
  return sink == -kInfinity &&
         std::ranges::all_of(scores, [](double s) { return s == -kInfinity; });
}

std::array<double, 2> LogSumExp(const std::vector<double>& scores,
                                double sink) {
  if (IsEmpty(scores, sink)) return {-kInfinity, 0};
  const auto [greatest, total] = Denominator(scores, sink);
  const double rounded = greatest + std::log(total);
  return {rounded, greatest - rounded + std::log(total)};
}

std::vector<double> Weights(std::vector<double> scores, double sink,
                            int64_t live, EmptyRow empty_row) {
  const bool empty = IsEmpty(scores, sink);
  const auto [greatest, total] = Denominator(scores, sink);
  for (double& x : scores) {
    x = std::exp(x - greatest) / total;
    if (empty && empty_row == EmptyRow::kZero) x = 0;
    if (empty &&
        (empty_row == EmptyRow::kMean || empty_row == EmptyRow::kGuardedMean))
      x = 1 / static_cast<double>(std::max<int64_t>(live, 1));
    if (std::isnan(x) && (empty_row == EmptyRow::kGuarded ||
                          empty_row == EmptyRow::kGuardedMean))
      x = 0;
  }
  return scores;
}

}  // namespace

absl::StatusOr<Array> Attend(const Attention& op,
                             std::span<const Array> operands,
                             const SymbolValues& sizes, Array* log_sum_exp) {
  const Extents& q = operands[0].shape;
  const Array& v = operands[2];
  const int64_t width = v.shape[3];
  Array out{{q[0], q[1], q[2], width},
            std::vector<double>(q[0] * q[1] * q[2] * width)};
  const Array* lengths = op.Find(AttentionInput::kKeyLength, operands);
  const Array* sinks = op.Find(AttentionInput::kSinks, operands);
  if (log_sum_exp != nullptr) *log_sum_exp = {{q[0], q[1], q[2], 2}};
  for (int64_t i = 0; i < q[0] * q[1] * q[2]; ++i) {
    CheckInterrupt();
    Row row{i / q[2] / q[1], i / q[2] % q[1], 0, i % q[2], 0};
    const int64_t keys = lengths != nullptr
                             ? static_cast<int64_t>(lengths->At({row.batch}))
                             : v.shape[2];
    if (keys < 0 || keys > v.shape[2])
      return InvalidArgument("key_length {} is outside 0..{}", keys,
                             v.shape[2]);
    row.kv_head = op.head_order == HeadOrder::kGrouped
                      ? row.head / (q[1] / v.shape[1])
                      : row.head % v.shape[1];
    row.position =
        keys - q[2] + row.query + op.offset.Evaluate(sizes).value_or(0);
    // Keys beyond the live length are hidden, and their values count as zero.
    std::vector<int64_t> seen = KeysOf(op, operands, row, keys);
    // One hidden key stands for none, whose softmax is the same.
    if (seen.empty() && v.shape[2] > 0) seen = {keys};
    std::vector<double> scores(seen.size(), -kInfinity);
    for (size_t j = 0; j < seen.size(); ++j) {
      if (seen[j] < keys) scores[j] = Score(op, operands, row, seen[j]);
    }
    const double sink = sinks != nullptr ? sinks->At({row.head}) : -kInfinity;
    if (log_sum_exp != nullptr) {
      std::ranges::copy(LogSumExp(scores, sink),
                        std::back_inserter(log_sum_exp->values));
    }
    const std::vector<double> weights =
        Weights(scores, sink, keys, op.empty_row);
    const int64_t first = (row.batch * v.shape[1] + row.kv_head) * v.shape[2];
    for (size_t j = 0; j < seen.size(); ++j) {
      for (int64_t d = 0; d < width; ++d) {
        out.values[i * width + d] +=
            weights[j] *
            (seen[j] < keys ? v.values[(first + seen[j]) * width + d] : 0);
      }
    }
  }
  return out;
}

Error Compare(const Tensor& output, const Array& expected) {
  if (output.shape() != expected.shape) return {kInfinity, kInfinity};
  double worst = 0;
  double largest = 1;
  double squared_error = 0;
  double squared_norm = 0;
  for (int64_t i = 0; i < output.size(); ++i) {
    const double got = output.GetDouble(i);
    const double want = expected.values[i];
    if (!std::isfinite(got) || !std::isfinite(want)) {
      if (got == want || (std::isnan(got) && std::isnan(want))) continue;
      return {kInfinity, kInfinity};
    }
    worst = std::max(worst, std::abs(got - want));
    largest = std::max(largest, std::abs(want));
    squared_error += (got - want) * (got - want);
    squared_norm += want * want;
  }
  return {worst / largest,
          squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm)};
}

double Tolerance(DType dtype) {
  if (dtype == DType::kBF16) return 2.5e-2;
  return dtype == DType::kF16 ? 4e-3 : 2e-5;
}

}  // namespace graft::reference

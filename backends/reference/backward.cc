// The chain rule, one query at a time.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "graft/backends/reference/reference.h"

namespace graft::reference {
namespace {

// Rows are numbered through all three leading axes.
template <class Rows>
auto RowOf(Rows& array, int64_t row) {
  return std::span(array.values).subspan(row * array.shape[3], array.shape[3]);
}

double Dot(std::span<const double> a, std::span<const double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void AddScaled(double factor, std::span<const double> from,
               std::span<double> to) {
  for (size_t i = 0; i < to.size(); ++i) to[i] += factor * from[i];
}

struct VisibleKey {
  int64_t row = 0;
  double score = 0;
  double derivative = 0;  // Of the score, by the dot product.
  double weight = 0;
  double weight_gradient = 0;
};

VisibleKey Scored(const Attention& op, int64_t row, double product) {
  if (op.softcap <= 0) return {row, op.scale * product, op.scale};
  const double x = op.scale * product / op.softcap;
  return {row, op.softcap * std::tanh(x), op.scale / std::pow(std::cosh(x), 2)};
}

// What the bias and the mask add to a score.
double Added(const Attention& op, std::span<const Array> operands,
             std::initializer_list<int64_t> index) {
  const Array* bias = op.Find(AttentionInput::kBias, operands);
  const Array* mask = op.Find(AttentionInput::kMask, operands);
  if (mask != nullptr && mask->At(index) == 0) return -kInfinity;
  return bias == nullptr ? 0 : bias->At(index);
}

void Normalise(std::vector<VisibleKey>& keys) {
  double greatest = -std::numeric_limits<double>::infinity();
  for (const VisibleKey& key : keys) greatest = std::max(greatest, key.score);
  double total = 0;
  for (const VisibleKey& key : keys) total += std::exp(key.score - greatest);
  for (VisibleKey& key : keys)
    key.weight = std::exp(key.score - greatest) / total;
}

}  // namespace

std::vector<Array> AttendBackward(const Attention& op,
                                  std::span<const Array> operands,
                                  const Array& output_gradient) {
  const Array& q = operands[0];
  const Array& k = operands[1];
  const Array& v = operands[2];
  std::vector<Array> gradients;
  for (const Array& operand : operands.first(3))
    gradients.push_back(
        {operand.shape, std::vector<double>(operand.values.size())});
  const int64_t heads = q.shape[1];
  const int64_t queries = q.shape[2];
  for (int64_t row = 0; row < q.shape[0] * heads * queries; ++row) {
    const int64_t head = row / queries % heads;
    const int64_t kv_head = op.head_order == HeadOrder::kGrouped
                                ? head / (heads / k.shape[1])
                                : head % k.shape[1];
    const int64_t first =
        (row / queries / heads * k.shape[1] + kv_head) * k.shape[2];
    const int64_t position =
        k.shape[2] - queries + row % queries + op.offset.offset();
    std::vector<VisibleKey> keys;
    for (int64_t j = 0; j < k.shape[2]; ++j) {
      VisibleKey key =
          Scored(op, first + j, Dot(RowOf(q, row), RowOf(k, first + j)));
      key.score +=
          Added(op, operands, {row / queries / heads, head, row % queries, j});
      if ((!op.causal || j <= position) &&
          (op.window == 0 || j > position - op.window) &&
          key.score != -kInfinity)
        keys.push_back(key);
    }
    Normalise(keys);
    const std::span<const double> upstream = RowOf(output_gradient, row);
    double mean = 0;
    for (VisibleKey& key : keys) {
      key.weight_gradient = Dot(upstream, RowOf(v, key.row));
      mean += key.weight * key.weight_gradient;
    }
    for (const VisibleKey& key : keys) {
      const double by_product =
          key.weight * (key.weight_gradient - mean) * key.derivative;
      AddScaled(by_product, RowOf(k, key.row), RowOf(gradients[0], row));
      AddScaled(by_product, RowOf(q, row), RowOf(gradients[1], key.row));
      AddScaled(key.weight, upstream, RowOf(gradients[2], key.row));
    }
  }
  return gradients;
}

}  // namespace graft::reference

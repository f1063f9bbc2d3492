#include "graft/backends/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "graft/backends/reference/control.h"
#include "graft/backends/reference/dequantize.h"
#include "graft/backends/reference/sample.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"

namespace graft::reference {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Adder {
  DType dtype;

  double operator()(double a, double b) const {
    return Apply(Fn::kAdd, dtype, a, b, 0);
  }
};

// Gives one element of one node's result.
class Element {
 public:
  Element(std::span<const Array> in, OperandTypes types, DType dtype,
          const SymbolValues& sizes)
      : in_(in), types_(types), dtype_(dtype), sizes_(sizes) {}

  const absl::Status& status() const { return status_; }

  double Of(const Size& op, const Extents&, int64_t) {
    return static_cast<double>(Number(op.value));
  }
  double Of(const Iota&, const Extents&, int64_t flat) {
    return static_cast<double>(flat);
  }
  double Of(const Reshape&, const Extents&, int64_t flat) {
    return in_[0].values.at(flat);
  }
  double Of(const Broadcast&, const Extents& index, int64_t) {
    return in_[0].At(index);
  }

  double Of(const Elementwise& op, const Extents& index, int64_t) {
    std::array<double, 3> x = {};
    for (size_t i = 0; i < in_.size(); ++i) x[i] = in_[i].At(index);
    return Apply(op.fn, dtype_, x[0], x[1], x[2]);
  }

  double Of(const Cast&, const Extents&, int64_t flat) {
    return ConvertTo(dtype_, in_[0].values[flat], types_[0].dtype);
  }

  double Of(const Transpose& op, const Extents& index, int64_t) {
    std::array<int64_t, kMaxRank> source = {};
    for (size_t axis = 0; axis < index.size(); ++axis)
      source[op.order[axis]] = index[axis];
    return in_[0].At(std::span(source).first(index.size()));
  }

  double Of(const Slice& op, Extents index, int64_t) {
    index[op.axis] = Checked(Number(op.start) + index[op.axis] * op.step,
                             in_[0].shape[op.axis]);
    return status_.ok() ? in_[0].At(index) : 0;
  }

  double Of(const Concat& op, Extents index, int64_t) {
    for (const Array& part : in_) {
      if (index[op.axis] < part.shape[op.axis]) return part.At(index);
      index[op.axis] -= part.shape[op.axis];
    }
    return kNan;
  }

  double Of(const Gather& op, const Extents& index, int64_t) {
    const auto after = index.end() - (std::ssize(in_[0].shape) - op.axis -
                                      std::ssize(in_) + 1);
    Extents source(index.begin(), index.begin() + op.axis);
    for (const Array& indices : in_.subspan(1)) {
      const auto picked =
          static_cast<int64_t>(indices.At(Extents(index.begin(), after)));
      const int64_t extent = in_[0].shape[source.size()];
      source.push_back(
          Checked(op.wrap && picked < 0 ? picked + extent : picked, extent));
    }
    source.insert(source.end(), after, index.end());
    return status_.ok() ? in_[0].At(source) : 0;
  }

  double Of(const Scatter& op, const Extents& index, int64_t) {
    const std::vector<double> targets = Line(in_[1], index, op.axis);
    const std::vector<double> updates = Line(in_[2], index, op.axis);
    const int64_t extent = in_[0].shape[op.axis];
    const std::optional<Fn> fn = EnumFromName<Fn>(Name(op.kind));
    double x = in_[0].At(index);
    for (size_t i = 0; i < targets.size(); ++i) {
      const auto at = static_cast<int64_t>(targets[i]);
      if (Checked(at < 0 ? at + extent : at, extent) == index[op.axis])
        x = fn ? Apply(*fn, dtype_, x, updates[i], 0) : updates[i];
    }
    return x;
  }

  double Of(const TopK& op, const Extents& index, int64_t) {
    const std::vector<double> row = Line(in_[0], index, op.axis);
    Extents order(row.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) {
      return !std::isnan(row[b]) && !(row[a] <= row[b]);
    });
    const int64_t rank = Checked(index[op.axis], std::ssize(row));
    return status_.ok() ? static_cast<double>(order[rank]) : 0;
  }

  double Of(const Reduce& op, const Extents& index, int64_t) {
    const std::vector<double> row = Line(in_[0], index, op.axis);
    if (op.kind == Reduction::kSum)
      return std::accumulate(row.begin(), row.end(), 0.0, Adder{dtype_});
    if (op.kind == Reduction::kMean) {
      return Apply(Fn::kDiv, dtype_,
                   std::accumulate(row.begin(), row.end(), 0.0),
                   static_cast<double>(row.size()), 0);
    }
    const bool least = op.kind == Reduction::kMin;
    double best = least ? kInfinity : -kInfinity;
    for (const double x : row)
      best = Apply(least ? Fn::kMin : Fn::kMax, DType::kF64, best, x, 0);
    if (op.kind != Reduction::kArgMax) return ConvertTo(dtype_, best);
    return static_cast<double>(
        std::find_if(row.begin(), row.end(),
                     [&](double x) { return x == best || std::isnan(x); }) -
        row.begin());
  }

  double Of(const CumSum& op, const Extents& index, int64_t) {
    return AlongLine(index, op.axis, [&](std::vector<double>& row) {
      std::partial_sum(row.begin(), row.end(), row.begin(), Adder{dtype_});
    });
  }

  double Of(const Softmax& op, const Extents& index, int64_t) {
    return AlongLine(index, op.axis, [](std::vector<double>& row) {
      const double greatest = *std::max_element(row.begin(), row.end());
      for (double& x : row) x = std::exp(x - greatest);
      const double total = std::accumulate(row.begin(), row.end(), 0.0);
      for (double& x : row) x /= total;
    });
  }

  // A row is worked out at once, so that large weights are read in order.
  double Of(const MatMul&, const Extents& index, int64_t) {
    if (index.back() > 0) return row_[index.back()];
    const int64_t depth = in_[0].shape.back();
    const int64_t width = in_[1].shape.back();
    const int64_t left = in_[0].Offset(index);
    Extents corner = index;
    corner.end()[-2] = 0;
    const int64_t right = in_[1].Offset(corner);
    row_.assign(width, 0);
    const bool wraps = IsInteger(dtype_);
    for (int64_t k = 0; k < depth; ++k) {
      const double a = in_[0].values[left + k];
      for (int64_t j = 0; j < width; ++j) {
        const double b = in_[1].values[right + k * width + j];
        row_[j] = wraps
                      ? Adder{dtype_}(row_[j], Apply(Fn::kMul, dtype_, a, b, 0))
                      : row_[j] + a * b;
      }
    }
    return row_[0];
  }

  double Of(const Dequantize& op, const Extents&, int64_t flat) {
    return Dequantized(op, in_, flat);
  }

  double Of(const Sample& op, const Extents&, int64_t row) {
    const auto number = [&](Sample::Operand i) { return in_[i].values[row]; };
    const auto integer = [&](Sample::Operand i) {
      return static_cast<int64_t>(number(i));
    };
    const std::vector<double> logits = Line(in_[Sample::kLogits], {row, 0}, 1);
    const auto overflowed = [](double x) { return !(x < HUGE_VAL); };
    if (op.strict && std::ranges::any_of(logits, overflowed)) return -1;
    return static_cast<double>(
        TokenAt(Chances(logits, number(Sample::kTemperature),
                        number(Sample::kTopP), integer(Sample::kTopK),
                        in_.size() > Sample::kMinP ? number(Sample::kMinP) : 0),
                Uniform(integer(Sample::kSeed),
                        integer(Sample::kDraw) + Number(op.offset))));
  }

  template <class T>
  double Of(const T&, const Extents&, int64_t) {
    status_ = Unimplemented("the reference cannot run {}", T::kName);
    return 0;
  }

 private:
  int64_t Number(const Dim& dim) const {
    return dim.Evaluate(sizes_).value_or(0);
  }

  int64_t Checked(int64_t index, int64_t extent) {
    if (index < 0 || index >= extent)
      status_ = InvalidArgument("index {} is outside an axis of {} entries",
                                index, extent);
    return index;
  }

  static std::vector<double> Line(const Array& array, Extents index,
                                  int64_t axis) {
    std::vector<double> row;
    for (index[axis] = 0; index[axis] < array.shape[axis]; ++index[axis])
      row.push_back(array.At(index));
    return row;
  }

  // An element of the operand after `change`, which is done once for each line.
  template <class Change>
  double AlongLine(Extents index, int64_t axis, Change change) {
    const int64_t along = std::exchange(index[axis], 0);
    std::vector<double>& line = lines_[in_[0].Offset(index)];
    if (line.empty()) change(line = Line(in_[0], index, axis));
    return line[along];
  }

  std::map<int64_t, std::vector<double>> lines_;
  std::vector<double> row_;
  std::span<const Array> in_;
  OperandTypes types_;
  DType dtype_;
  const SymbolValues& sizes_;
  absl::Status status_;
};

absl::StatusOr<std::vector<Array>> EvaluateNode(const Node& node,
                                                std::span<const Array> operands,
                                                OperandTypes types,
                                                const SymbolValues& sizes) {
  if (!node.regions.empty()) return Evaluate(node.regions[0], operands, sizes);
  if (node.IsCollective()) return Unimplemented("it needs the other ranks");
  std::vector<Array> results(1);
  Array& result = results[0];
  if (const auto* op = node.As<Constant>()) {
    result = Array::From(op->value);
    return results;
  }
  if (const auto* op = node.As<Attention>()) {
    Array log_sum_exp;
    GRAFT_ASSIGN_OR_RETURN(result, Attend(*op, operands, sizes, &log_sum_exp));
    if (op->log_sum_exp) results.push_back(std::move(log_sum_exp));
    return results;
  }
  for (const Dim& extent : node.types[0].shape) {
    result.shape.push_back(extent.Evaluate(sizes).value_or(-1));
    if (result.shape.back() < 0)
      return InvalidArgument("the extent {} has no valid value",
                             extent.ToString());
  }
  if (node.Is<Reshape>() && Product(result.shape) != Product(operands[0].shape))
    return InvalidArgument("the sizes differ");
  Element element(operands, types, node.types[0].dtype, sizes);
  Extents index(result.shape.size());
  result.values.reserve(Product(result.shape));
  for (int64_t flat = 0, size = Product(result.shape); flat < size;
       ++flat, NextIndex(index, result.shape)) {
    if (constexpr int64_t kStride = 256; flat % kStride == 0) CheckInterrupt();
    result.values.push_back(std::visit(
        [&](const auto& op) { return element.Of(op, index, flat); }, node.op));
  }
  GRAFT_RETURN_IF_ERROR(element.status());
  return results;
}

}  // namespace

int64_t Array::Offset(std::span<const int64_t> index) const {
  index = index.last(shape.size());
  int64_t flat = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    flat = flat * shape[axis] + (shape[axis] == 1 ? 0 : index[axis]);
  return flat;
}

absl::StatusOr<std::vector<Array>> Evaluate(const Region& region,
                                            std::span<const Array> inputs,
                                            const SymbolValues& sizes) {
  SymbolValues own = sizes;
  return EvaluateBinding(region, inputs, own);
}

absl::StatusOr<std::vector<Array>> EvaluateBinding(
    const Region& region, std::span<const Array> inputs, SymbolValues& sizes) {
  if (inputs.size() != region.parameters().size()) {
    return InvalidArgument("the region takes {} inputs, not {}",
                           region.parameters().size(), inputs.size());
  }
  std::vector<std::vector<Array>> values;
  // A node's last reader takes its result, as weights are large in fp64.
  std::vector<std::vector<int>> readers = FindUsers(region);
  const auto look_up = [&](const std::vector<Value>& wanted) {
    std::vector<Array> arrays;
    arrays.reserve(wanted.size());
    for (const Value value : wanted) {
      Array& array = values[value.node][value.index];
      readers[value.node].pop_back();
      arrays.push_back(readers[value.node].empty() ? std::move(array)
                                                   : Array(array));
    }
    return arrays;
  };
  auto next_input = inputs.begin();
  for (const Node& node : region.nodes) {
    std::vector<Array> results;
    if (node.Is<Parameter>()) {
      results = {*next_input++};
    } else if (node.IsControl()) {
      GRAFT_ASSIGN_OR_RETURN(
          results, In(node.ToString(),
                      EvaluateControl(node, look_up(node.operands), sizes)));
    } else if (const auto* linear = node.As<LinearAttention>()) {
      results = AttendLinearly(*linear, look_up(node.operands));
    } else if (node.Is<Recurrence>()) {
      results = Recur(look_up(node.operands));
    } else if (const auto* packed = node.As<VarlenAttention>()) {
      GRAFT_ASSIGN_OR_RETURN(results,
                             AttendPacked(*packed, look_up(node.operands),
                                          region.types(node.operands)));
    } else {
      GRAFT_ASSIGN_OR_RETURN(
          results, In(node.ToString(),
                      EvaluateNode(node, look_up(node.operands),
                                   region.types(node.operands), sizes)));
    }
    values.push_back(std::move(results));
  }
  return look_up(region.results);
}

}  // namespace graft::reference

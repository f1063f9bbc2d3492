// The oracle for tests: the IR's meaning in fp64, written for clarity. It
// shares no code with lowering, the decomposition or any kernel.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "graft/ir/graph.h"

namespace graft::reference {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Every element is a double, so integers are exact up to 2^53.
struct Array {
  Extents shape;
  std::vector<double> values;

  static Array From(const Tensor& tensor) {
    return {tensor.shape(), tensor.ToDoubles()};
  }
  // The index broadcasts: it may have more axes, and any value on one of
  // extent 1.
  int64_t Offset(std::span<const int64_t> index) const;
  double At(std::span<const int64_t> index) const {
    return values[Offset(index)];
  }
  double At(std::initializer_list<int64_t> index) const {
    return At(std::span(index.begin(), index.size()));
  }
};

// Floats are never rounded, a Branch runs arm 0, and a fused op its region.
absl::StatusOr<std::vector<Array>> Evaluate(const Region& region,
                                            std::span<const Array> inputs,
                                            const SymbolValues& sizes);

// The op's output. `log_sum_exp`, if given, gets its second result.
absl::StatusOr<Array> Attend(const Attention& op,
                             std::span<const Array> operands,
                             const SymbolValues& sizes = {},
                             Array* log_sum_exp = nullptr);

// The gradients of the query, the key and the value, for an op with no optional
// input but a bias or a mask, and without a program or a kept prefix.
std::vector<Array> AttendBackward(const Attention& op,
                                  std::span<const Array> operands,
                                  const Array& output_gradient);

// The op's results for valid indices. What the op itself rounds (embedded
// queries and keys, and what it stores) is rounded to the operands' `types`.
absl::StatusOr<std::vector<Array>> AttendPacked(const VarlenAttention& op,
                                                std::span<const Array> operands,
                                                OperandTypes types);

std::vector<Array> AttendLinearly(const LinearAttention& op,
                                  std::span<const Array> operands);

// The results of a `recurrence`, and of linear attention under a rule that is
// one.
std::vector<Array> Recur(std::span<const Array> operands);
std::vector<Array> Recur(const LinearAttention& op,
                         std::span<const Array> operands);

// The arithmetic of single elements, whose result has type `dtype`.
double Apply(Fn fn, DType dtype, double a, double b, double c);
double ConvertTo(DType dtype, double x, DType from = DType::kF64);

struct Error {
  // max|out - ref| / max(1, max|ref|). Infinite if the shapes differ, or where
  // only one side is NaN or infinite.
  double max = 0;
  // |out - ref| / |ref|, which still tells when the outputs are tiny.
  double relative = 0;
};

Error Compare(const Tensor& output, const Array& expected);

// The bound on both errors of one attention call in this type.
double Tolerance(DType dtype);

}  // namespace graft::reference

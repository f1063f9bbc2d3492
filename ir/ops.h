// The primitive ops. Each struct holds an op's name, attributes and type rule.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "graft/ir/attribute.h"
#include "graft/ir/tensor.h"

namespace graft {

inline constexpr int64_t kMaxRanks = 256;

// An input of a graph or of an arm.
struct Parameter {
  static constexpr std::string_view kName = "parameter";
  static constexpr int kArity = 0;
  Type type;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"type", &Parameter::type}};
  }
  absl::StatusOr<Type> Infer(OperandTypes) const { return type; }
};

struct Constant {
  static constexpr std::string_view kName = "constant";
  static constexpr int kArity = 0;
  Tensor value;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"value", &Constant::value}};
  }
  absl::StatusOr<Type> Infer(OperandTypes) const { return value.type(); }
};

// The value of a symbolic expression, as an i64 scalar.
struct Size {
  static constexpr std::string_view kName = "size";
  static constexpr int kArity = 0;
  Dim value;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"value", &Size::value}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// 0, 1, ..., length - 1 as i64.
struct Iota {
  static constexpr std::string_view kName = "iota";
  static constexpr int kArity = 0;
  Dim length;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"length", &Iota::length}};
  }
  absl::StatusOr<Type> Infer(OperandTypes) const {
    return Type{DType::kI64, {length}};
  }
};

// To integers, floats truncate and saturate (NaN gives 0). fp8 saturates.
struct Cast {
  static constexpr std::string_view kName = "cast";
  static constexpr int kArity = 1;
  DType to = DType::kF32;
  // Marks a graph that was narrowed to f16 from types of a wider range. A
  // session fails if one of its products overflows, or a cast that feeds one.
  bool checked = false;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"to", &Cast::to},
                      Attribute{"checked", &Cast::checked}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const {
    return Type{to, operands[0].shape};
  }
};

// Keeps the row-major order. Symbolic counts are compared when inputs bind.
struct Reshape {
  static constexpr std::string_view kName = "reshape";
  static constexpr int kArity = 1;
  Shape shape;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"shape", &Reshape::shape}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// Axis i of the result is axis order[i] of the operand.
struct Transpose {
  static constexpr std::string_view kName = "transpose";
  static constexpr int kArity = 1;
  std::vector<int64_t> order;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"order", &Transpose::order}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// Adds leading axes and stretches those of extent 1.
struct Broadcast {
  static constexpr std::string_view kName = "broadcast";
  static constexpr int kArity = 1;
  Shape shape;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"shape", &Broadcast::shape}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// Elements start, start + step, ... of one axis. Symbolic bounds are checked
// when inputs bind.
struct Slice {
  static constexpr std::string_view kName = "slice";
  static constexpr int kArity = 1;
  int64_t axis = 0;
  Dim start;
  Dim length;
  int64_t step = 1;

  static constexpr auto Attributes() {
    return std::tuple{
        Attribute{"axis", &Slice::axis}, Attribute{"start", &Slice::start},
        Attribute{"length", &Slice::length}, Attribute{"step", &Slice::step}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

struct Concat {
  static constexpr std::string_view kName = "concat";
  static constexpr int kArity = kVariadic;
  int64_t axis = 0;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &Concat::axis}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// gather(data, i, j, ...) is data[..., i, j, ...] with `i` on `axis`. The
// indices broadcast together, and their shape replaces the indexed axes. An
// index out of range is an error at run time.
struct Gather {
  static constexpr std::string_view kName = "gather";
  static constexpr int kArity = kVariadic;
  int64_t axis = 0;
  bool wrap = false;  // Negative indices count from the end.

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &Gather::axis},
                      Attribute{"wrap", &Gather::wrap}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// What becomes of an element of the data and an update to it.
enum class ScatterKind : uint8_t { kReplace, kAdd, kMul, kMin, kMax };

constexpr auto EnumNames(ScatterKind) {
  return std::array{"replace", "add", "mul", "min", "max"};
}

// scatter(data, indices, updates) is the data with each update put where its
// own position is, but for `axis`, on which its index counts. Indices and
// updates have one shape, which is the data's on the other axes. Negative
// indices count from the end, and one out of range is an error at run time.
// Updates to one element combine in their order; kReplace keeps any of them.
struct Scatter {
  static constexpr std::string_view kName = "scatter";
  static constexpr int kArity = 3;
  int64_t axis = 0;
  ScatterKind kind = ScatterKind::kReplace;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &Scatter::axis},
                      Attribute{"kind", &Scatter::kind}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// The i64 positions of the `count` greatest elements of an axis, from the
// greatest on. NaN is the greatest, and equal elements keep their order.
struct TopK {
  static constexpr std::string_view kName = "topk";
  static constexpr int kArity = 1;
  int64_t axis = 0;
  Dim count;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &TopK::axis},
                      Attribute{"count", &TopK::count}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// NaN wins kMax, kMin and kArgMax. kArgMax gives the first index, as i64.
enum class Reduction : uint8_t { kSum, kMean, kMax, kMin, kArgMax };

constexpr auto EnumNames(Reduction) {
  return std::array{"sum", "mean", "max", "min", "argmax"};
}

// The reduced axis stays, with extent 1.
struct Reduce {
  static constexpr std::string_view kName = "reduce";
  static constexpr int kArity = 1;
  Reduction kind = Reduction::kSum;
  int64_t axis = 0;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"kind", &Reduce::kind},
                      Attribute{"axis", &Reduce::axis}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// Running sums that include the current element.
struct CumSum {
  static constexpr std::string_view kName = "cumsum";
  static constexpr int kArity = 1;
  int64_t axis = 0;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &CumSum::axis}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// recurrence(state, decay, erase, key, value, query) takes a matrix S through
// the tokens in their order:
//   S = diag(decay) S;  S = S + key (value - S^T erase)^T;  output = S^T query.
// The state is [batch, heads, d, dv], the value [batch, heads, tokens, dv] and
// the others [batch, heads, tokens, d], all f32 or all f64. The results are the
// output, which is shaped like the value, and the last state.
struct Recurrence {
  static constexpr std::string_view kName = "recurrence";
  static constexpr int kArity = 6;
  enum Operand : uint8_t { kState, kDecay, kErase, kKey, kValue, kQuery };

  absl::StatusOr<std::vector<Type>> Infer(OperandTypes operands) const;
};

// A row that is all -inf gives NaN.
struct Softmax {
  static constexpr std::string_view kName = "softmax";
  static constexpr int kArity = 1;
  int64_t axis = 0;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &Softmax::axis}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// [..., m, k] times [..., k, n]; the leading axes broadcast. Floats accumulate
// in at least f32.
struct MatMul {
  static constexpr std::string_view kName = "matmul";
  static constexpr int kArity = 2;

  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// The two collectives, which each of `ranks` devices runs in a graph of its
// own, on an operand of one type. This one gives every rank the sum of the
// operands.
struct AllReduce {
  static constexpr std::string_view kName = "all_reduce";
  static constexpr int kArity = 1;
  int64_t ranks = 1;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"ranks", &AllReduce::ranks}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// The operands of all ranks, joined in their order.
struct AllGather {
  static constexpr std::string_view kName = "all_gather";
  static constexpr int kArity = 1;
  int64_t axis = 0;
  int64_t ranks = 1;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"axis", &AllGather::axis},
                      Attribute{"ranks", &AllGather::ranks}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// An embedder's own op. Passes carry it along and never merge two of them; no
// backend runs it.
struct Opaque {
  static constexpr std::string_view kName = "opaque";
  static constexpr int kArity = kVariadic;
  std::string target;
  std::string payload;
  std::vector<Type> types;
  // Why an importer left the op so. One with a reason is never dead.
  std::string reason;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"target", &Opaque::target},
                      Attribute{"payload", &Opaque::payload},
                      Attribute{"types", &Opaque::types},
                      Attribute{"reason", &Opaque::reason}};
  }
  absl::StatusOr<std::vector<Type>> Infer(OperandTypes) const { return types; }
};

}  // namespace graft

// ONNX ops that multiply and sum.
#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "graft/frontends/onnx/chosen_product.h"
#include "graft/frontends/onnx/formula.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// A vector stands for a matrix of one row or column, which the result drops.
Value Multiply(NodeContext& c, Value left, Value right) {
  const bool row = c.rank(left) == 1;
  const bool column = c.rank(right) == 1;
  Value product = c.MatMul(row ? c.WithAxis(left, 0) : left,
                           column ? c.WithAxis(right, 1) : right);
  if (row) product = c.Entry(product, c.rank(product) - 2, 0);
  return column ? c.Entry(product, c.rank(product) - 1, 0) : product;
}

Value TransposedIf(NodeContext& c, Value x, std::string_view flag) {
  if (!c.Flag(flag) || c.rank(x) < 2) return x;
  Extents order = AxesFrom(0, c.rank(x));
  std::swap(order.back(), order.end()[-2]);
  return c.builder().Permute(x, order);
}

Result Gemm(NodeContext& c) {
  Builder& b = c.builder();
  // The factors are floats, also where the operands are integers.
  const DType dtype = c.dtype(c.input(0));
  const bool plain = c.Float("alpha", 1) == 1 && c.Float("beta", 1) == 1;
  const auto scaled = [&](Value x, const char* factor) {
    if (!plain && !IsFloat(dtype)) x = b.CastTo(x, DType::kF64);
    return c.Float(factor, 1) == 1 ? x
                                   : b.Apply(Fn::kMul, x, c.Float(factor, 1));
  };
  const Value left = TransposedIf(c, c.input(0), "transA");
  const Value product =
      scaled(Multiply(c, left, TransposedIf(c, c.input(1), "transB")), "alpha");
  if (!c.has(2) || c.Float("beta", 1) == 0) return b.CastTo(product, dtype);
  return b.CastTo(c.Apply(Fn::kAdd, {product, scaled(c.input(2), "beta")}),
                  dtype);
}

Result GroupedMatMul(NodeContext& c) {
  const Value x = c.input(0);
  if (c.rank(x) != 2 || c.rank(c.input(1)) != 3 || c.rank(c.input(2)) != 2)
    return InvalidArgument("takes inputs of ranks 2, 3 and 2");
  return MultiplyChosen(c, c.WithAxis(x, 1),
                        TransposedIf(c, c.input(1), "transB"), c.input(3),
                        c.Fit(c.input(2), 0, c.extent(x, 0)));
}

// Gaussian elimination with partial pivoting, a column at a time.
Result Det(NodeContext& c) {
  constexpr int64_t kMaxOrder = 1024;
  GRAFT_ASSIGN_OR_RETURN(const int64_t rows, ToAxis(-2, c.rank(c.input(0))));
  const int64_t columns = rows + 1;
  Shape shape = c.shape(c.input(0));
  const Dim order = shape[rows] = shape[columns];
  Formula x = Formula(c, c.Expect(c.input(0), shape, "the square matrix"))
                  .As(DType::kF64);
  if (!order.is_constant() || order.offset() > kMaxOrder)
    return Unimplemented("the order must be a constant up to {}", kMaxOrder);
  shape.resize(rows);
  Formula product(c, c.Filled({DType::kF64, shape}, 1));
  for (int64_t left = order.offset(); left-- > 0 && x.valid();) {
    const Formula at(c, c.Reduced(x.Part(columns, 0, 1).Apply(Fn::kAbs),
                                  Reduction::kArgMax, {rows}));
    const Formula top = x.Part(rows, 0, 1);
    const Formula row(
        c, c.TakeAlong(x, c.builder().Add(Broadcast{top.shape()}, {at}), rows));
    const Formula pivot = row.Part(columns, 0, 1);
    product = product * pivot.Apply(Fn::kNeg).If(at > 0, pivot).Reshaped(shape);
    const Formula below =
        top.If(at.Apply(Fn::kEq, c.Coordinate(x.shape(), rows)), x)
            .Part(rows, 1, left);
    const Formula factors =
        below.Part(columns, 0, 1) / pivot.If(pivot.Apply(Fn::kNe, 0), 1);
    x = (below - factors * row).Part(columns, 1, left);
  }
  return Value(product.As(c.dtype(c.input(0))));
}

Result FusedMatMul(NodeContext& c) {
  Builder& b = c.builder();
  const auto operand = [&](Value x, const char* batch, const char* matrix) {
    if (c.Flag(batch) && c.rank(x) > 2) {
      Extents order = AxesFrom(0, c.rank(x));
      std::rotate(order.begin(), order.begin() + 1, order.end() - 1);
      x = b.Permute(x, order);
    }
    return TransposedIf(c, x, matrix);
  };
  const Value left = operand(c.input(0), "transBatchA", "transA");
  const Value product =
      Multiply(c, left, operand(c.input(1), "transBatchB", "transB"));
  const double alpha = c.Float("alpha", 1);
  return alpha == 1 ? product : b.Apply(Fn::kMul, product, alpha);
}

// A tensor with a label for each axis. The axes of an ellipsis are labelled
// with digits, which count from its last.
struct Term {
  Value value;
  std::string labels;
};

bool Has(const std::string& labels, char label) {
  return labels.find(label) != std::string::npos;
}

// Those of `labels` that are among `others`, and the rest.
std::pair<std::string, std::string> Partition(const std::string& labels,
                                              const std::string& others) {
  std::pair<std::string, std::string> parts;
  for (const char label : labels)
    (Has(others, label) ? parts.first : parts.second) += label;
  return parts;
}

// `text` with digits for the `hidden` axes of its ellipsis.
absl::StatusOr<std::string> ToLabels(std::string text, int64_t hidden) {
  const size_t at = text.find("...");
  if (at != std::string::npos) text.erase(at, 3);
  if (!std::all_of(text.begin(), text.end(), absl::ascii_isalpha))
    return InvalidArgument("a term takes letters and at most one ellipsis");
  for (int64_t i = 0; i < hidden && at != std::string::npos; ++i)
    text.insert(at, 1, static_cast<char>('0' + i));
  return text;
}

// Contracts the terms from left to right, each pair in one matrix product.
class Einsum {
 public:
  explicit Einsum(NodeContext& c) : c_(c), b_(c.builder()) {}

  Result Lower(std::string equation) {
    std::erase(equation, ' ');
    const size_t arrow = equation.find("->");
    GRAFT_RETURN_IF_ERROR(ReadTerms(equation.substr(0, arrow)));
    GRAFT_ASSIGN_OR_RETURN(const std::string wanted,
                           arrow == std::string::npos
                               ? ImpliedOutput()
                               : StatedOutput(equation.substr(arrow + 2)));
    for (Term& term : terms_) term = Diagonal(Fitted(term));
    Term result = terms_[0];
    for (size_t i = 1; i < terms_.size(); ++i) {
      std::string later = wanted;
      for (size_t j = i + 1; j < terms_.size(); ++j) later += terms_[j].labels;
      result = Contract(result, terms_[i], later);
    }
    return Arranged(Summed(result, wanted), wanted, ExtentsOf(wanted));
  }

 private:
  absl::Status ReadTerms(const std::string& all) {
    const std::vector<std::string> texts = absl::StrSplit(all, ',');
    if (texts.size() != c_.inputs().size()) {
      return InvalidArgument("has {} terms for {} inputs", texts.size(),
                             c_.inputs().size());
    }
    for (const std::string& text : texts) {
      const Value x = c_.input(terms_.size());
      GRAFT_ASSIGN_OR_RETURN(const std::string labels,
                             ToLabels(text, c_.rank(x) + 3 - std::ssize(text)));
      if (std::ssize(labels) != c_.rank(x)) {
        return InvalidArgument("{} does not fit {}", Quote(text),
                               c_.type(x).ToString());
      }
      for (int64_t axis = 0; axis < c_.rank(x); ++axis) {
        Dim& extent = extents_.try_emplace(labels[axis], 1).first->second;
        if (extent == 1) extent = c_.extent(x, axis);
      }
      terms_.push_back({x, labels});
      all_ += labels;
    }
    return absl::OkStatus();
  }

  int64_t HiddenAxes() const {
    return std::count_if(extents_.begin(), extents_.end(), [](const auto& e) {
      return absl::ascii_isdigit(e.first);
    });
  }

  absl::StatusOr<std::string> ImpliedOutput() const {
    std::string text = "...";
    for (const auto& [label, extent] : extents_) {
      if (absl::ascii_isalpha(label) && all_.find(label) == all_.rfind(label))
        text += label;
    }
    return ToLabels(text, HiddenAxes());
  }

  absl::StatusOr<std::string> StatedOutput(const std::string& text) const {
    GRAFT_ASSIGN_OR_RETURN(std::string labels, ToLabels(text, HiddenAxes()));
    for (const char label : labels) {
      if (!Has(all_, label) || labels.find(label) != labels.rfind(label)) {
        return InvalidArgument("the output's {} is repeated, or in no input",
                               label);
      }
    }
    return labels;
  }

  Shape ExtentsOf(const std::string& labels) const {
    Shape shape;
    for (const char label : labels) shape.push_back(extents_.at(label));
    return shape;
  }

  // Without the axes that stretch, which its elements do not depend on.
  Term Fitted(Term term) {
    for (auto axis = std::ssize(term.labels); axis-- > 0;) {
      if (c_.extent(term.value, axis) == 1 &&
          extents_.at(term.labels[axis]) != 1) {
        term.value = c_.Entry(term.value, axis, 0);
        term.labels.erase(axis, 1);
      }
    }
    term.value = c_.Expect(term.value, ExtentsOf(term.labels), "an input");
    return term;
  }

  Term Diagonal(const Term& term) {
    std::string distinct;
    for (const char label : term.labels) {
      if (!Has(distinct, label)) distinct += label;
    }
    if (distinct == term.labels) return term;
    std::vector<Value> operands = {term.value};
    for (const char label : term.labels) {
      operands.push_back(c_.Coordinate(
          ExtentsOf(distinct), static_cast<int64_t>(distinct.find(label))));
    }
    return {b_.Add(Gather{}, operands), distinct};
  }

  Term Summed(const Term& term, const std::string& needed) {
    Extents axes;
    for (int64_t axis = 0; axis < std::ssize(term.labels); ++axis) {
      if (!Has(needed, term.labels[axis])) axes.push_back(axis);
    }
    const std::string kept = Partition(term.labels, needed).first;
    return {b_.ReshapeTo(c_.Reduced(term.value, Reduction::kSum, axes),
                         ExtentsOf(kept)),
            kept};
  }

  // With its axes in the order of `labels`, then reshaped.
  Value Arranged(const Term& term, const std::string& labels, Shape shape) {
    Extents order;
    for (const char label : labels)
      order.push_back(static_cast<int64_t>(term.labels.find(label)));
    return b_.ReshapeTo(b_.Permute(term.value, order), std::move(shape));
  }

  // If `chosen` is matrices that were gathered from a stack, `other` is
  // repeated for each, so that the product need not copy them side by side.
  void KeepApart(const Term& chosen, Term& other) {
    const Node& node = b_.region().node(chosen.value);
    if (!node.Is<Gather>() || node.As<Gather>()->axis != 0 ||
        node.operands.size() != 2 || c_.rank(node.operands[0]) != 3)
      return;
    const std::string choices =
        chosen.labels.substr(0, chosen.labels.size() - 2);
    const std::string lacking = Partition(choices, other.labels).second;
    if (lacking.empty()) return;
    other.labels.insert(0, lacking);
    other.value = b_.Add(Broadcast{ExtentsOf(other.labels)}, {other.value});
  }

  Term Contract(Term left, Term right, const std::string& later) {
    left = Summed(left, later + right.labels);
    right = Summed(right, later + left.labels);
    KeepApart(left, right);
    KeepApart(right, left);
    const auto [shared, rows] = Partition(left.labels, right.labels);
    const auto [batch, inner] = Partition(shared, later);
    const std::string columns = Partition(right.labels, shared).second;
    const auto matrices = [this](const Term& term, const std::string& outer,
                                 const std::string& down,
                                 const std::string& across) {
      Shape shape = ExtentsOf(outer);
      shape.push_back(ElementCount(ExtentsOf(down)));
      shape.push_back(ElementCount(ExtentsOf(across)));
      return Arranged(term, outer + down + across, shape);
    };
    const std::vector<Value> factors = {matrices(left, batch, rows, inner),
                                        matrices(right, batch, inner, columns)};
    const Value product =
        inner.empty() ? b_.Apply(Fn::kMul, factors) : b_.Add(MatMul{}, factors);
    const std::string labels = batch + rows + columns;
    return {b_.ReshapeTo(product, ExtentsOf(labels)), labels};
  }

  NodeContext& c_;
  Builder& b_;
  std::vector<Term> terms_;
  std::string all_;  // The labels of all terms, one after another.
  std::map<char, Dim> extents_;
};

Result EinsumOp(NodeContext& c) {
  const std::string equation = c.String("equation", "");
  return In("equation " + Quote(equation), Einsum(c).Lower(equation));
}

}  // namespace

Lowerings ProductLowerings() {
  return {
      {"Det", {1, Det}},
      {"Einsum", {1, EinsumOp}},
      {"Gemm", {2, Gemm}},
      {"GroupedMatMul", {3, GroupedMatMul}},
      {"MatMul",
       {2, [](NodeContext& c) { return Multiply(c, c.input(0), c.input(1)); }}},
      {"com.microsoft.FusedMatMul", {2, FusedMatMul}},
  };
}

}  // namespace graft::onnx

#include "graft/frontends/onnx/node_context.h"

#include <set>

#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// Of two sizes that are taken to be equal, the one to keep.
Dim Plainer(const Dim& a, const Dim& b) {
  if (a.is_constant() != b.is_constant()) return a.is_constant() ? a : b;
  return b.ToString().size() < a.ToString().size() ? b : a;
}

}  // namespace

const pb::AttributeProto* NodeContext::Attribute(std::string_view name) const {
  for (const pb::AttributeProto& attribute : node_.attribute()) {
    if (attribute.name() == name) return &attribute;
  }
  return nullptr;
}

int64_t NodeContext::Int(std::string_view name, int64_t otherwise) const {
  const pb::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? otherwise : attribute->i();
}

double NodeContext::Float(std::string_view name, double otherwise) const {
  const pb::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? otherwise : attribute->f();
}

std::string NodeContext::String(std::string_view name,
                                const std::string& otherwise) const {
  const pb::AttributeProto* attribute = Attribute(name);
  return attribute == nullptr ? otherwise : attribute->s();
}

absl::StatusOr<std::vector<Dim>> NodeContext::Sizes(size_t input) const {
  const KnownTensor* known = builder_.Known(this->input(input));
  if (known == nullptr || !IsInteger(known->dtype)) {
    return Unimplemented(
        "input {} must be integers that follow from constants and input sizes "
        "alone",
        input);
  }
  std::vector<Dim> sizes;
  sizes.reserve(known->elements.size());
  for (const KnownElement& element : known->elements)
    sizes.push_back(element.integer);
  return sizes;
}

absl::StatusOr<std::vector<int64_t>> NodeContext::Ints(
    size_t input, std::string_view attribute) const {
  if (!this->input(input).valid()) {
    const pb::AttributeProto* found =
        attribute.empty() ? nullptr : Attribute(attribute);
    return found == nullptr
               ? Extents()
               : Extents(found->ints().begin(), found->ints().end());
  }
  GRAFT_ASSIGN_OR_RETURN(const Shape sizes, Sizes(input));
  if (std::optional<Extents> constants = ConstantExtents(sizes))
    return *std::move(constants);
  return Unimplemented("input {} must be constant, but is {}", input,
                       ToString(sizes));
}

Value NodeContext::Fit(Value value, int64_t axis, const Dim& extent) {
  Shape fitted = shape(value);
  // A mismatch is left for the op to report, with its operands.
  if (!value.valid() || fitted[axis] == extent ||
      !solver_.AssumeEqual(fitted[axis], extent))
    return value;
  fitted[axis] = extent;
  return builder_.ReshapeTo(value, fitted);
}

Value NodeContext::FitIfOne(Value value, int64_t axis) {
  const Dim& extent = builder_.type(value).shape[axis];
  return !extent.is_constant() && solver_.AssumeOne(extent)
             ? Fit(value, axis, 1)
             : value;
}

void NodeContext::FitForBroadcast(std::vector<Value>& values, int skipped) {
  for (int from_end = skipped + 1; from_end <= kMaxRank; ++from_end) {
    const auto extent = [&](Value value) {
      const Shape& own = builder_.type(value).shape;
      return std::ssize(own) < from_end ? Dim(1) : own.end()[-from_end];
    };
    const auto agree = [&] {
      Dim first = 1;
      return std::all_of(values.begin(), values.end(), [&](Value value) {
        if (first == 1) first = extent(value);
        return extent(value) == 1 || extent(value) == first;
      });
    };
    if (agree()) continue;
    Dim common = 1;
    for (Value& value : values) {
      if (extent(value) != 1)
        value = FitIfOne(value, type(value).rank() - from_end);
      if (extent(value) != 1)
        common = common == 1 ? extent(value) : Plainer(common, extent(value));
    }
    for (Value& value : values) {
      if (extent(value) != 1)
        value = Fit(value, type(value).rank() - from_end, common);
    }
  }
}

Value NodeContext::Apply(Fn fn, std::vector<Value> operands) {
  FitForBroadcast(operands);
  return builder_.Apply(fn, std::move(operands));
}

Value NodeContext::MatMul(Value left, Value right) {
  const Shape a = shape(left);
  const Shape b = shape(right);
  std::vector<Value> operands = {left, right};
  if (a.size() >= 2 && b.size() >= 2) {
    const Dim inner = Plainer(a.back(), b.end()[-2]);
    operands = {Fit(left, std::ssize(a) - 1, inner),
                Fit(right, std::ssize(b) - 2, inner)};
    FitForBroadcast(operands, 2);
  }
  return builder_.Add(graft::MatMul{}, operands);
}

Value NodeContext::SizeVector(const Shape& sizes) {
  std::vector<Value> parts = {builder_.Add(Iota{0})};
  for (const Dim& size : sizes)
    parts.push_back(builder_.ReshapeTo(builder_.Add(Size{size}), {1}));
  return builder_.Add(Concat{0}, parts);
}

Value NodeContext::Coordinate(const Shape& shape, int64_t axis) {
  Shape thin(shape.size(), 1);
  thin[axis] = shape[axis];
  return builder_.ReshapeTo(builder_.Add(Iota{shape[axis]}), thin);
}

absl::StatusOr<int64_t> ToAxis(int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count)
    return InvalidArgument("axis {} is outside rank {}", axis, rank);
  return axis < 0 ? axis + count : axis;
}

absl::StatusOr<std::vector<int64_t>> ToAxes(std::vector<int64_t> axes,
                                            size_t rank) {
  std::set<int64_t> seen;
  for (int64_t& axis : axes) {
    GRAFT_ASSIGN_OR_RETURN(axis, ToAxis(axis, rank));
    if (!seen.insert(axis).second)
      return InvalidArgument("axis {} is given twice", axis);
  }
  return axes;
}

}  // namespace graft::onnx

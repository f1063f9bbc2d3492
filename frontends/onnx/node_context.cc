#include "graft/frontends/onnx/node_context.h"
#include "onnx.pb.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// Of two sizes that are taken to be equal, the one to keep.
Dim Plainer(const Dim& a, const Dim& b) {
  if (a.is_constant() != b.is_constant()) return a.is_constant() ? a : b;
  return b.ToString().size() < a.ToString().size() ? b : a;
}

// Scores are never stretched, since recognition could not follow that.
bool IsScores(const Region& region, Value value) {
  const auto source = [&](Value from, bool through_arithmetic) -> const Node& {
    while (region.node(from).IsLayout() ||
           (through_arithmetic && region.node(from).Is<Elementwise>()))
      from = region.node(from).operands[0];
    return region.node(from);
  };
  const Node& product = source(value, true);
  return product.Is<MatMul>() &&
         !source(product.operands[1], false).Is<Constant>();
}

// A loop's state may start with an extent of 1, which its first iteration
// widens.
void StretchCarried(NodeContext& c, std::vector<Value>& values, int from_end) {
  const auto wide = std::ranges::find_if(values, [&](Value value) {
    const Dim extent = c.extent(value, -from_end);
    return extent != 1 && !c.solver().StartsAsOne(extent);
  });
  if (wide == values.end()) return;
  const Dim extent = c.extent(*wide, -from_end);
  for (Value& value : values) {
    if (c.solver().StartsAsOne(c.extent(value, -from_end)) &&
        !IsScores(c.builder().region(), value))
      value = c.Stretched(value, c.rank(value) - from_end, extent);
  }
}

}  // namespace

Dim NodeContext::extent(Value value, int64_t axis) const {
  const Shape& own = builder_.type(value).shape;
  if (axis < 0) axis += std::ssize(own);
  return axis >= 0 && axis < std::ssize(own) ? own[axis] : 1;
}

const pb::AttributeProto* NodeContext::Find(std::string_view name) const {
  const auto found = node_.attributes.find(name);
  return found == node_.attributes.end() ? nullptr : found->second;
}

int64_t NodeContext::Int(std::string_view name, int64_t otherwise) const {
  const pb::AttributeProto* attribute = Find(name);
  return attribute == nullptr ? otherwise : attribute->i();
}

double NodeContext::Float(std::string_view name, double otherwise) const {
  const pb::AttributeProto* attribute = Find(name);
  return attribute == nullptr ? otherwise : attribute->f();
}

std::string NodeContext::String(std::string_view name,
                                const std::string& otherwise) const {
  const pb::AttributeProto* attribute = Find(name);
  return attribute == nullptr ? otherwise : attribute->s();
}

Extents NodeContext::IntList(std::string_view name, Extents otherwise) const {
  if (const pb::AttributeProto* attribute = Find(name))
    otherwise.assign(attribute->ints().begin(), attribute->ints().end());
  return otherwise;
}

std::vector<double> NodeContext::FloatList(std::string_view name) const {
  const pb::AttributeProto* attribute = Find(name);
  if (attribute == nullptr) return {};
  return {attribute->floats().begin(), attribute->floats().end()};
}

absl::StatusOr<std::string> NodeContext::Choice(
    std::string_view name,
    std::initializer_list<std::string_view> choices) const {
  std::string given = String(name, std::string(*choices.begin()));
  if (std::count(choices.begin(), choices.end(), given) > 0) return given;
  return Unimplemented("{} is {}, not one of {}", name, Quote(given),
                       graft::Join(choices, ", "));
}

absl::StatusOr<Tensor> NodeContext::TensorAttribute(std::string_view name,
                                                    const Tensor& otherwise) {
  const pb::AttributeProto* attribute = Find(name);
  return attribute == nullptr ? otherwise : tensors_.Read(attribute->t());
}

absl::Status NodeContext::AllowOnly(
    std::initializer_list<std::string_view> attributes,
    size_t input_count) const {
  for (const auto& [name, attribute] : node_.attributes) {
    if (std::count(attributes.begin(), attributes.end(), name) == 0)
      return Unimplemented("attribute {} is not supported", Quote(name));
  }
  for (size_t i = input_count; i < inputs().size(); ++i) {
    if (has(i)) return Unimplemented("input {} is not supported", i);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<int64_t>> NodeContext::Ints(
    size_t input, std::string_view attribute) const {
  if (!has(input)) return IntList(attribute);
  const KnownTensor* known = builder_.Known(this->input(input));
  const std::optional<Tensor> tensor =
      known != nullptr && IsInteger(known->dtype) ? known->ToTensor()
                                                  : std::nullopt;
  if (!tensor)
    return Unimplemented("input {} must be constant integers", input);
  Extents ints(tensor->size());
  for (int64_t i = 0; i < tensor->size(); ++i) ints[i] = tensor->GetInt(i);
  return ints;
}

std::optional<Dim> NodeContext::AsSize(Value value) const {
  if (!value.valid() || ElementCount(shape(value)) != 1) return std::nullopt;
  while (builder_.Known(value) == nullptr) {
    const Node& node = builder_.region().node(value);
    const DType to = dtype(value);
    if (!node.Is<Reshape>() &&
        !(node.Is<Cast>() && (to == DType::kF32 || to == DType::kF64)))
      return std::nullopt;
    value = node.operands[0];
  }
  const KnownElement& element = builder_.Known(value)->elements[0];
  if (!IsFloat(dtype(value))) return element.integer;
  if (element.real != std::floor(element.real) ||
      std::abs(element.real) > kMaxSymbolValue)
    return std::nullopt;
  return static_cast<int64_t>(element.real);
}

Value NodeContext::Fit(Value value, int64_t axis, const Dim& extent) {
  Shape fitted = shape(value);
  // A mismatch is left for the op to report, with its operands.
  if (axis >= std::ssize(fitted) || fitted[axis] == extent ||
      !solver_.AssumeEqual(fitted[axis], extent))
    return value;
  fitted[axis] = extent;
  return builder_.ReshapeTo(value, fitted);
}

Value NodeContext::FitIfOne(Value value, int64_t axis) {
  const Dim own = extent(value, axis);
  return !own.is_constant() && solver_.AssumeOne(own) ? Fit(value, axis, 1)
                                                      : value;
}

Value NodeContext::Stretched(Value value, int64_t axis, const Dim& extent) {
  const Dim own = this->extent(value, axis);
  const Dim fitting =
      extent + (1 - Min(Max(own - 1, 1 - own), 1)) * (1 - extent);
  builder_.Add(graft::Measure{fitting}, {builder_.Add(Size{own})});
  const Value positions = builder_.Apply(
      Fn::kMin, {builder_.Add(Iota{extent}), builder_.Add(Size{own - 1})});
  return builder_.Add(Gather{axis}, {value, positions});
}

Value NodeContext::Expect(Value value, const Shape& shape,
                          std::string_view role) {
  const Shape given = this->shape(value);
  for (size_t axis = 0; axis < shape.size() && given.size() == shape.size();
       ++axis)
    value = Fit(value, static_cast<int64_t>(axis), shape[axis]);
  if (this->shape(value) == shape) return value;
  builder_.Fail(InvalidArgument("{} has shape {}, not {}", role,
                                ToString(given), ToString(shape)));
  return {};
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
    StretchCarried(*this, values, from_end);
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

Value NodeContext::Join(std::vector<Value> parts, int64_t axis) {
  const Shape first = shape(parts[0]);
  for (Value& part : parts) {
    for (int64_t other = 0;
         other < std::ssize(first) && rank(part) == std::ssize(first);
         ++other) {
      if (other != axis) part = Fit(part, other, first[other]);
    }
  }
  return builder_.Add(Concat{axis}, std::move(parts));
}

Value NodeContext::SizeVector(const Shape& sizes) {
  std::vector<Value> parts = {builder_.Add(Iota{0})};
  for (const Dim& size : sizes)
    parts.push_back(builder_.ReshapeTo(builder_.Add(Size{size}), {1}));
  return builder_.Add(Concat{0}, parts);
}

Value NodeContext::Spelled(const KnownTensor& known) {
  if (std::optional<Tensor> tensor = known.ToTensor())
    return builder_.Add(Constant{*std::move(tensor)});
  Shape sizes;
  for (const KnownElement& element : known.elements)
    sizes.push_back(solver_.Resolve(element.integer));
  return builder_.CastTo(
      builder_.ReshapeTo(SizeVector(sizes),
                         {known.shape.begin(), known.shape.end()}),
      known.dtype);
}

Value NodeContext::Coordinate(const Shape& shape, int64_t axis) {
  if (axis >= std::ssize(shape)) return {};
  Shape thin(shape.size(), 1);
  thin[axis] = shape[axis];
  return builder_.ReshapeTo(builder_.Add(Iota{shape[axis]}), thin);
}

Value NodeContext::Filled(const Type& type, double value) {
  return builder_.Add(Broadcast{type.shape},
                      {builder_.Scalar(type.dtype, value)});
}

Value NodeContext::Widened(Value value) {
  const DType own = dtype(value);
  return IsFloat(own) && own != DType::kF64
             ? builder_.CastTo(value, DType::kF32)
             : value;
}

Value NodeContext::Part(Value x, int64_t axis, const Dim& start,
                        const Dim& length) {
  return builder_.Add(Slice{axis, start, length}, {x});
}

Value NodeContext::Entry(Value x, int64_t axis, const Dim& index) {
  x = Part(x, axis, index, 1);
  if (!x.valid()) return x;
  Shape rest = shape(x);
  rest.erase(rest.begin() + axis);
  return builder_.ReshapeTo(x, rest);
}

Value NodeContext::Reversed(Value x, int64_t axis) {
  const Dim length = extent(x, axis);
  return builder_.Add(Slice{axis, length - 1, length, -1}, {x});
}

Value NodeContext::MoveAxis(Value x, int64_t from, int64_t to) {
  if (!x.valid()) return x;
  if (std::min(from, to) < 0 || std::max(from, to) >= rank(x)) {
    builder_.Fail(InvalidArgument("cannot move axis {} of {} to {}", from,
                                  ToString(shape(x)), to));
    return {};
  }
  return builder_.MoveAxis(x, from, to);
}

Value NodeContext::WithAxis(Value x, int64_t axis) {
  Shape more = shape(x);
  more.insert(more.begin() + std::min(axis, std::ssize(more)), 1);
  return builder_.ReshapeTo(x, more);
}

Value NodeContext::Padded(Value x, int64_t axis, const Dim& before,
                          const Dim& after, Value fill) {
  Shape padded = shape(x);
  if (axis >= std::ssize(padded)) return Part(x, axis, 0, 0);  // The error.
  const Dim own = padded[axis];
  const auto positive = [&](const Dim& dim) {
    return Max(dim, 0).Simplify(solver_.ranges());
  };
  std::vector<Value> parts = {x};
  for (const bool front : {true, false}) {
    padded[axis] = positive(front ? before : after);
    if (padded[axis] == 0) continue;
    parts.insert(front ? parts.begin() : parts.end(),
                 builder_.Add(Broadcast{padded}, {fill}));
  }
  return Part(builder_.Add(Concat{axis}, parts), axis, positive(before * -1),
              own + before + after);
}

Value NodeContext::TakeAlong(Value x, Value indices, int64_t axis) {
  const Shape picked = shape(indices);
  std::vector<Value> operands = {x};
  for (int64_t i = 0; i < std::ssize(picked); ++i)
    operands.push_back(i == axis ? indices : Coordinate(picked, i));
  return builder_.Add(Gather{0, true}, operands);
}

Value NodeContext::Reduced(Value x, Reduction kind, const Extents& axes) {
  if (axes.empty() || !builder_.status().ok()) return x;
  if (axes.size() == 1) return builder_.Add(Reduce{kind, axes[0]}, {x});
  Shape result = shape(x);
  Extents order;
  Shape rows;
  Dim reduced = 1;
  for (int64_t axis = 0; axis < std::ssize(result); ++axis) {
    if (std::binary_search(axes.begin(), axes.end(), axis)) {
      reduced = reduced * std::exchange(result[axis], 1);
    } else {
      order.push_back(axis);
      rows.push_back(result[axis]);
    }
  }
  order.insert(order.end(), axes.begin(), axes.end());
  rows.push_back(reduced);
  const Value flat = builder_.ReshapeTo(builder_.Permute(x, order), rows);
  return builder_.ReshapeTo(
      builder_.Add(Reduce{kind, std::ssize(rows) - 1}, {flat}), result);
}

Value NodeContext::Modulo(Value x, Value divisor) {
  const Value rest = Apply(Fn::kRem, {x, divisor});
  const Value opposite = Apply(Fn::kXor, {builder_.Apply(Fn::kLt, rest, 0),
                                          builder_.Apply(Fn::kLt, divisor, 0)});
  if (AsSize(opposite) == Dim(0)) return rest;
  const Value shifted =
      Apply(Fn::kAnd, {opposite, builder_.Apply(Fn::kNe, rest, 0)});
  return Apply(Fn::kSelect, {shifted, Apply(Fn::kAdd, {rest, divisor}), rest});
}

// The quotient undoes what rounding 1 + x has lost.
Value NodeContext::Log1p(Value x) {
  Builder& b = builder_;
  const Value sum = b.Apply(Fn::kAdd, x, 1);
  const Value repaired =
      b.Apply(Fn::kMul, {b.Apply(Fn::kLog, {sum}),
                         b.Apply(Fn::kDiv, {x, b.Apply(Fn::kSub, sum, 1)})});
  const Value unchanged = b.Apply(
      Fn::kOr, {b.Apply(Fn::kEq, sum, 1),
                b.Apply(Fn::kEq, x, std::numeric_limits<double>::infinity())});
  return b.Apply(Fn::kSelect, {unchanged, x, repaired});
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

Extents AxesFrom(int64_t first, size_t rank) {
  Extents axes(std::max<int64_t>(static_cast<int64_t>(rank) - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

}  // namespace graft::onnx

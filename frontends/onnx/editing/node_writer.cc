#include "graft/frontends/onnx/editing/node_writer.h"

#include <algorithm>

#include "graft/frontends/onnx/tensor_reader.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// In the order of Fn; null where ONNX has no such op in the written opset.
constexpr auto kPointwiseOps = std::to_array<const char*>({"Exp",
                                                           nullptr,
                                                           "Log",
                                                           "Sqrt",
                                                           "Tanh",
                                                           "Erf",
                                                           "Sin",
                                                           "Cos",
                                                           "Sigmoid",
                                                           "Floor",
                                                           "Ceil",
                                                           "IsNaN",
                                                           "Neg",
                                                           "Abs",
                                                           "Not",
                                                           "Add",
                                                           "Sub",
                                                           "Mul",
                                                           "Div",
                                                           "Mod",
                                                           "Pow",
                                                           "Min",
                                                           "Max",
                                                           "Equal",
                                                           "Equal",
                                                           "Less",
                                                           "LessOrEqual",
                                                           "Greater",
                                                           "GreaterOrEqual",
                                                           "And",
                                                           "Or",
                                                           "Xor",
                                                           "Where",
                                                           "Asin",
                                                           "Acos",
                                                           "Atan",
                                                           "Asinh",
                                                           "Acosh",
                                                           "Atanh",
                                                           "BitwiseAnd",
                                                           "BitwiseOr",
                                                           "BitwiseXor",
                                                           nullptr,
                                                           nullptr});
static_assert(kPointwiseOps.size() == EnumNames(Fn{}).size());

// In the order of Reduction.
constexpr std::array kReducingOps = {"ReduceSum", "ReduceMean", "ReduceMax",
                                     "ReduceMin"};

std::vector<int64_t> AxesOfOne(const Shape& shape) {
  std::vector<int64_t> axes;
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 1) axes.push_back(axis);
  }
  return axes;
}

// The axes of 1 by which `longer` is more than `shorter`, if that is all.
std::optional<std::vector<int64_t>> FurtherAxes(const Shape& shorter,
                                                const Shape& longer) {
  std::vector<int64_t> axes;
  size_t matched = 0;
  for (int64_t axis = 0; axis < std::ssize(longer); ++axis) {
    if (matched < shorter.size() && shorter[matched] == longer[axis]) {
      ++matched;
    } else if (longer[axis] == 1) {
      axes.push_back(axis);
    } else {
      return std::nullopt;
    }
  }
  return matched == shorter.size() ? std::optional(axes) : std::nullopt;
}

}  // namespace

Opaque AsOpaque(const std::string& op,
                const std::vector<pb::AttributeProto>& attributes, Type type) {
  pb::NodeProto node;
  for (const auto& attribute : attributes) *node.add_attribute() = attribute;
  return {op, node.SerializeAsString(), {std::move(type)}};
}

std::string NodeWriter::Add(const std::string& op, const Inputs& inputs,
                            const std::vector<pb::AttributeProto>& attributes) {
  std::string key = op + Join(inputs, "", Quote);
  for (const auto& attribute : attributes) key += attribute.SerializeAsString();
  const auto [entry, added] = existing_.try_emplace(std::move(key));
  if (added) entry->second = out_.Add(op, inputs, attributes);
  return entry->second;
}

std::string NodeWriter::Ints(const std::vector<int64_t>& values) {
  return Add("Constant", {},
             {TensorAttribute(
                 "value",
                 Tensor::FromInts(DType::kI64, {std::ssize(values)}, values))});
}

std::string NodeWriter::CastTo(const std::string& x, DType dtype) {
  return Add("Cast", {x}, {IntAttribute("to", ToElementType(dtype))});
}

std::string NodeWriter::Refuse(const Node& node) {
  status_.Update(
      Unimplemented("{} cannot be written in ONNX", node.ToString()));
  return "";
}

std::string NodeWriter::Atom(const Dim::Atom& atom) {
  if (atom.kind == Dim::AtomKind::kSymbol) {
    const SizeSource& source = sources.Find(atom.name);
    if (source.axis == SizeSource::kElement)
      return Add("Reshape", {CastTo(source.value, DType::kI64), Ints({1})});
    return Add("Shape", {source.value},
               {IntAttribute("start", source.axis),
                IntAttribute("end", source.axis + 1)});
  }
  const std::string a = Polynomial(atom.args[0]);
  const std::string b = Polynomial(atom.args[1]);
  if (atom.kind == Dim::AtomKind::kFloorDiv)
    return Add("Div", {Add("Sub", {a, Add("Mod", {a, b})}), b});
  return Add(atom.kind == Dim::AtomKind::kMin ? "Min" : "Max", {a, b});
}

std::string NodeWriter::Polynomial(const Dim& expressed) {
  const auto with = [&](const char* op, const std::string& a,
                        const std::string& b) {
    return a.empty() ? b : Add(op, {a, b});
  };
  std::string sum;
  if (expressed.offset() != 0 || expressed.is_constant())
    sum = Ints({expressed.offset()});
  for (const Dim::Term& term : expressed.terms()) {
    std::string product = term.coefficient == 1 ? "" : Ints({term.coefficient});
    for (const Dim::Atom& atom : term.atoms)
      product = with("Mul", product, Atom(atom));
    sum = with("Add", sum, product);
  }
  return sum;
}

std::string NodeWriter::WriteSize(const Dim& size) {
  const auto [entry, added] = sizes_.try_emplace(size.ToString());
  if (!added) return entry->second;
  const std::optional<Dim> expressed = sources.Express(size);
  if (!expressed)
    status_.Update(
        Unimplemented("no tensor before it has the size {}", size.ToString()));
  return entry->second = Polynomial(expressed.value_or(0));
}

std::string NodeWriter::WriteScalar(const Dim& size) {
  return Add("Squeeze", {WriteSize(size), Ints({0})});
}

std::string NodeWriter::WriteSizes(const Shape& sizes) {
  if (const auto extents = ConstantExtents(sizes)) return Ints(*extents);
  Inputs parts;
  for (const Dim& size : sizes) parts.push_back(WriteSize(size));
  return Add("Concat", parts, {IntAttribute("axis", 0)});
}

// Where it can, it names no size, so that an axis that is 1 at run time still
// stretches.
std::string NodeWriter::Reshaped(const std::string& x, const Shape& from,
                                 const Shape& to) {
  if (from == to) return x;
  if (const auto axes = FurtherAxes(from, to))
    return Add("Unsqueeze", {x, Ints(*axes)});
  if (const auto axes = FurtherAxes(to, from))
    return Add("Squeeze", {x, Ints(*axes)});
  Shape bare = from;
  std::erase(bare, Dim(1));
  if (FurtherAxes(bare, to))
    return Reshaped(Add("Squeeze", {x, Ints(AxesOfOne(from))}), bare, to);
  Shape kept = to;
  for (size_t axis = 0; axis < std::min(from.size(), to.size()); ++axis) {
    if (from[axis] == to[axis] && !to[axis].is_constant()) kept[axis] = 0;
  }
  if (ConstantExtents(kept) && std::ranges::count(to, Dim(0)) == 0)
    return Add("Reshape", {x, WriteSizes(kept)});
  return Add("Reshape", {x, WriteSizes(to)}, {IntAttribute("allowzero", 1)});
}

std::string NodeWriter::Sliced(const std::string& x, const Slice& op) {
  const auto slice = [&](const std::string& data, const std::string& start,
                         const std::string& end, int64_t step) {
    return Add("Slice", {data, start, end, Ints({op.axis}), Ints({step})});
  };
  const std::string start = WriteSize(op.start);
  if (op.step > 0)
    return slice(x, start, WriteSize(op.start + op.length * op.step), op.step);
  // An end of -1 would count from the back.
  return slice(slice(x, start, Ints({INT64_MIN}), op.step), Ints({0}),
               WriteSize(op.length), 1);
}

// Several indices become one, into the axes merged.
std::string NodeWriter::Gathered(const Node& node, const Inputs& inputs) {
  const Gather& op = *node.As<Gather>();
  const Shape& shape = region_.type(node.operands[0]).shape;
  const int64_t count = std::ssize(inputs) - 1;
  std::string place;
  Dim stride = 1;
  for (int64_t i = count; i > 0; --i) {
    const Dim& extent = shape[op.axis + i - 1];
    std::string index = inputs[i];
    if (region_.type(node.operands[i]).dtype != DType::kI64)
      index = CastTo(index, DType::kI64);
    if (op.wrap && count > 1) index = Add("Mod", {index, WriteScalar(extent)});
    if (stride != 1) index = Add("Mul", {index, WriteScalar(stride)});
    place = place.empty() ? index : Add("Add", {place, index});
    stride = stride * extent;
  }
  Shape merged = shape;
  merged.erase(merged.begin() + op.axis + 1, merged.begin() + op.axis + count);
  merged[op.axis] = stride;
  const std::string data = Reshaped(inputs[0], shape, merged);
  if (merged.size() > 1)
    return Add("Gather", {data, place}, {IntAttribute("axis", op.axis)});
  // ONNX Runtime's Gather takes several times as long for single elements.
  const std::string flat =
      Add("GatherElements", {data, Add("Reshape", {place, Ints({-1})})});
  return Add("Reshape", {flat, Add("Shape", {place})},
             {IntAttribute("allowzero", 1)});
}

std::string NodeWriter::Pointwise(const Node& node, const Inputs& inputs) {
  const Fn fn = node.As<Elementwise>()->fn;
  const char* op = kPointwiseOps[static_cast<size_t>(fn)];
  const DType dtype = region_.type(node.operands.back()).dtype;
  if (op == nullptr) return Refuse(node);
  if (fn == Fn::kRem) return Add(op, inputs, {IntAttribute("fmod", 1)});
  // ONNX Runtime cannot select among booleans.
  if (fn == Fn::kSelect && dtype == DType::kBool) {
    const std::string shown = Add("And", {inputs[0], inputs[1]});
    return Add("Or", {shown, Add("And", {Add("Not", {inputs[0]}), inputs[2]})});
  }
  const std::string result = Add(op, inputs);
  return fn == Fn::kNe ? Add("Not", {result}) : result;
}

std::string NodeWriter::Translate(const Node& node, const Inputs& inputs) {
  if (node.Is<Parameter>()) return node.name;
  if (const auto* op = node.As<Constant>())
    return Add("Constant", {}, {TensorAttribute("value", op->value)});
  if (const auto* op = node.As<Size>()) return WriteScalar(op->value);
  if (const auto* op = node.As<Iota>())
    return Add("Range",
               {WriteScalar(0), WriteScalar(op->length), WriteScalar(1)});
  if (node.Is<Elementwise>()) return Pointwise(node, inputs);
  if (const auto* op = node.As<Cast>()) return CastTo(inputs[0], op->to);
  if (const auto* op = node.As<Reshape>())
    return Reshaped(inputs[0], region_.type(node.operands[0]).shape, op->shape);
  if (const auto* op = node.As<Transpose>())
    return Add("Transpose", inputs, {IntsAttribute("perm", op->order)});
  if (const auto* op = node.As<Broadcast>())
    return Add("Expand", {inputs[0], WriteSizes(op->shape)});
  if (const auto* op = node.As<Slice>()) return Sliced(inputs[0], *op);
  if (const auto* op = node.As<Concat>())
    return Add("Concat", inputs, {IntAttribute("axis", op->axis)});
  if (node.Is<Gather>()) return Gathered(node, inputs);
  if (const auto* op = node.As<Reduce>()) {
    if (op->kind == Reduction::kArgMax)
      return Add("ArgMax", inputs, {IntAttribute("axis", op->axis)});
    return Add(kReducingOps[static_cast<size_t>(op->kind)],
               {inputs[0], Ints({op->axis})});
  }
  if (const auto* op = node.As<CumSum>())
    return Add("CumSum", {inputs[0], WriteScalar(op->axis)});
  if (const auto* op = node.As<Softmax>())
    return Add("Softmax", inputs, {IntAttribute("axis", op->axis)});
  if (node.Is<MatMul>()) return Add("MatMul", inputs);
  const auto* op = node.As<Opaque>();
  pb::NodeProto proto;
  if (op == nullptr || !proto.ParseFromString(op->payload)) return Refuse(node);
  return Add(op->target, inputs,
             {proto.attribute().begin(), proto.attribute().end()});
}

std::string NodeWriter::Write(Value value) {
  if (const auto found = written_.find(value); found != written_.end())
    return found->second;
  const Node& node = region_.node(value);
  Inputs inputs;
  for (const Value operand : node.operands) inputs.push_back(Write(operand));
  return written_[value] = Translate(node, inputs);
}

}  // namespace graft::onnx

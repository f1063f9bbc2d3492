#include "graft/backends/cuda/codegen/region_writer.h"

#include <algorithm>
#include <bit>

#include "graft/ir/row_chain.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

using Place = RegionWriter::Place;
using Term = RegionWriter::Term;

// For each thread. Longer rows are looped over, and read where they are needed.
constexpr int64_t kMaxSlots = 64;
constexpr int64_t kMaxHeldBytes = 256;

constexpr const char* kPosition = "Int64(x)";

bool Varies(const Place& terms) {
  return std::any_of(terms.begin(), terms.end(),
                     [](const Term& term) { return term.varies; });
}

Coordinates Texts(const Place& terms) {
  Coordinates texts;
  for (const Term& term : terms) texts.push_back(term.text);
  return texts;
}

// Along an axis of extent 1 there is only one place, however it was reached.
Place Broadcasted(const Place& at, const Shape& shape) {
  Place own(at.end() - std::ssize(shape), at.end());
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) own[axis] = {"0LL"};
  }
  return own;
}

std::string Literal(const Tensor& scalar) {
  if (!IsFloat(scalar.dtype()))
    return fmt::format("{}({:#x}ULL)",
                       scalar.dtype() == DType::kU64 ? "UInt64" : "Int64",
                       static_cast<uint64_t>(scalar.GetInt(0)));
  const double value = scalar.GetDouble(0);
  return scalar.dtype() == DType::kF64
             ? fmt::format("__longlong_as_double({:#x}ULL)",
                           std::bit_cast<uint64_t>(value))
             : fmt::format("__uint_as_float({:#x})",
                           std::bit_cast<uint32_t>(static_cast<float>(value)));
}

}  // namespace

Team Team::For(int threads, int64_t length, DType dtype,
               std::span<const View> outputs) {
  Team team{threads, length, 16 / SizeOf(dtype)};
  const auto moves = [&](const View& view) { return team.CanMove(view); };
  while (team.width > 1 &&
         (length % team.width != 0 || 2 * length <= threads * team.width ||
          !std::all_of(outputs.begin(), outputs.end(), moves)))
    team.width /= 2;
  return team;
}

bool Team::CanMove(const View& view) const {
  return view.strides.back() == 1 &&
         view.VectorWidth() >= std::min(width, 16 / SizeOf(view.dtype));
}

RegionWriter::RegionWriter(InstructionWriter& writer, const Team& team)
    : writer_(writer),
      region_(std::get<FusedRegion>(writer.instruction().op).region),
      team_(team) {
  const auto& product = std::get<FusedRegion>(writer.instruction().op).product;
  // Those of a product follow its rows and weights.
  size_t input = product ? 1 + product->weights.size() : 0;
  for (const Value parameter : region_.parameters())
    inputs_.emplace(parameter.node, input++);
}

Place RegionWriter::PlaceOf(const Coordinates& at, bool varies) {
  Place place;
  for (const std::string& text : at) place.push_back({text, varies});
  return place;
}

std::string RegionWriter::Definitions() const {
  Dim most = 1;
  for (const Node& node : region_.nodes) {
    const Dim count = ElementCount(node.types[0].shape);
    most = std::max(most.offset(), count.Bounds(writer_.symbols()).max);
  }
  std::string index = writer_.IndexType(most);
  if (team_.threads == 0) return index;
  return fmt::format("{}  using Team = RowTeam<{}, {}, {}, {}{}>;\n", index,
                     team_.threads, team_.length, team_.width,
                     team_.slots() <= kMaxSlots, team_.apart ? ", true" : "");
}

Term RegionWriter::Define(const std::string& expression, bool varies) {
  Scope& scope = varies ? element_ : row_;
  const auto [entry, added] = scope.names.try_emplace(expression);
  if (added) {
    entry->second = fmt::format("v{}", names_++);
    scope.code +=
        fmt::format("  const auto {} = {};\n", entry->second, expression);
  }
  return {entry->second, varies};
}

Term RegionWriter::Rounded(const Node& node, const std::string& expression,
                           bool varies) {
  return Define(fmt::format("Rounded<{}>({})", DeviceType(node.types[0].dtype),
                            expression),
                varies);
}

Term RegionWriter::Element(Value value, const Place& place) {
  const Place at = Broadcasted(place, region_.type(value).shape);
  const std::string key =
      fmt::format("{} {}", value.node, Join(Texts(at), ","));
  for (const Scope* scope : {&row_, &element_}) {
    if (const auto found = scope->elements.find(key);
        found != scope->elements.end())
      return found->second;
  }
  const Term term = Compute(value.node, at);
  return (term.varies ? element_ : row_).elements[key] = term;
}

Place RegionWriter::OperandPlace(const Node& node, size_t operand,
                                 const Place& at) {
  Place from = at;
  if (const auto* op = node.As<Transpose>()) {
    for (size_t axis = 0; axis < at.size(); ++axis)
      from[op->order[axis]] = at[axis];
  } else if (const auto* op = node.As<Slice>()) {
    from[op->axis].text =
        writer_.Offset({op->step}, {at[op->axis].text}, op->start);
  } else if (const auto* op = node.As<Reshape>()) {
    const Shape& shape = region_.type(node.operands[operand]).shape;
    from.assign(shape.size(), {"0LL"});
    for (const AxisRun& run : RunsOfReshape(shape, op->shape)) {
      Shape given;
      Shape taken;
      Place within;
      for (const int axis : run.to) {
        given.push_back(op->shape[axis]);
        within.push_back(at[axis]);
      }
      for (const int axis : run.from) taken.push_back(shape[axis]);
      const std::string position =
          writer_.Offset(DenseStrides(given), Texts(within));
      const Coordinates split = taken.size() == 1
                                    ? Coordinates{position}
                                    : writer_.Split(taken, position);
      for (size_t i = 0; i < split.size(); ++i)
        from[run.from[i]] = {split[i], Varies(within)};
    }
  }
  return from;
}

Term RegionWriter::Compute(int id, const Place& at) {
  const Node& node = region_.nodes[id];
  if (const auto found = bound_.find(id); found != bound_.end())
    return Rounded(node, found->second.text, found->second.varies);
  if (node.Is<Parameter>()) return Load(inputs_.at(id), at);
  if (const auto* op = node.As<Constant>()) return {Literal(op->value)};
  if (const auto* op = node.As<Size>()) return {writer_.Number(op->value)};
  if (node.Is<Iota>()) return at[0];
  if (node.Is<Gather>()) return Pick(id, at);
  if (node.Is<Concat>()) return Choose(node, at);
  if (IsShortSum(region_, node)) return AddUp(node, at);
  if (node.Is<Reduce>()) return Fold(node, at);
  Place operands;
  for (size_t i = 0; i < node.operands.size(); ++i)
    operands.push_back(Element(node.operands[i], OperandPlace(node, i, at)));
  if (node.IsLayout()) return operands[0];
  const auto* op = node.As<Elementwise>();
  const std::string expression =
      op == nullptr ? operands[0].text
      : op->fn == Fn::kMul
          ? fmt::format("fn::Product({})", Join(Texts(operands), ", "))
          : ApplySource(op->fn, Texts(operands));
  return Rounded(node, expression, Varies(operands));
}

// The registers that hold the row of an input, or "" if there are none.
std::string RegionWriter::Hold(size_t input, const Place& at) {
  const auto varies = [](const Term& term) { return term.varies; };
  const auto along = std::find_if(at.begin(), at.end(), varies);
  if (team_.threads == 0 || team_.slots() > kMaxSlots || along == at.end())
    return "";
  const View& view = writer_.instruction().inputs[input];
  const bool together = along->text == kPosition &&
                        std::none_of(along + 1, at.end(), varies) &&
                        team_.CanMove(view.WithAxisLast(along - at.begin()));
  if (!together && !team_.holds_any) return "";
  Coordinates first = Texts(at);
  if (together) first[along - at.begin()] = "0LL";
  const std::string row = writer_.Input(input, first);
  if (const auto found = held_names_.find(row); found != held_names_.end())
    return found->second;
  const int64_t bytes = team_.slots() * SizeOf(view.dtype);
  if (held_bytes_ + bytes > kMaxHeldBytes) return "";
  held_bytes_ += bytes;
  const std::string name = fmt::format("held{}", names_++);
  if (!together) {
    held_ += fmt::format(
        "  const auto {} = Team::HoldEach([&](int x) {{ return {}; }});\n",
        name, row);
    return held_names_[row] = name;
  }
  const bool early =
      is_constant_ && is_constant_(view) && view.offset.is_constant() &&
      std::all_of(first.begin(), first.end(),
                  [](const std::string& text) { return text == "0LL"; });
  (early ? early_ : held_) +=
      fmt::format("  const auto {} = Team::Hold(&{});\n", name, row);
  return held_names_[row] = name;
}

Term RegionWriter::Load(size_t input, const Place& at) {
  const std::string held = Hold(input, at);
  return Define(
      fmt::format("Widen({})", held.empty() ? writer_.Read(input, Texts(at))
                                            : held + "[slot]"),
      Varies(at));
}

Term RegionWriter::Pick(int id, const Place& at) {
  const Node& node = region_.nodes[id];
  const Gather& op = *node.As<Gather>();
  const size_t input = inputs_.at(node.operands[0].node);
  const View& data = writer_.instruction().inputs[input];
  const int64_t indices = std::ssize(node.operands) - 1;
  const int64_t trailing = data.rank() - op.axis - indices;
  Place first(at.begin(), at.begin() + op.axis);
  first.insert(first.end(), indices, {"0LL"});
  first.insert(first.end(), at.end() - trailing, at.end());
  Term offset = {"0LL"};
  std::string found = "true";
  for (int64_t i = 0; i < indices; ++i) {
    const Term index =
        Element(node.operands[1 + i], {at.begin(), at.end() - trailing});
    const Term entry = Define(
        fmt::format("Seek(p, {}, {}, {}, {})", index.text,
                    writer_.Number(data.shape[op.axis + i]), op.wrap, id),
        index.varies);
    found += fmt::format(" && {} >= 0", entry.text);
    offset = {fmt::format("{} + {} * {}", offset.text, entry.text,
                          writer_.Number(data.strides[op.axis + i])),
              offset.varies || entry.varies};
  }
  // Otherwise the elements of a chunk have indices of their own.
  const bool one_pick =
      std::ranges::none_of(at.begin(), at.end() - trailing,
                           InstructionWriter::VariesInChunk, &Term::text);
  return Define(
      fmt::format("Widen({} ? {} : {}())", found,
                  one_pick ? writer_.Read(input, Texts(first), offset.text)
                           : fmt::format("(&{})[{}]",
                                         writer_.Input(input, Texts(first)),
                                         offset.text),
                  DeviceType(data.dtype)),
      Varies(first) || offset.varies);
}

// Every part is worked out, at its nearest place, so that no load waits for a
// branch.
Term RegionWriter::Choose(const Node& node, const Place& at) {
  const int64_t axis = node.As<Concat>()->axis;
  std::string expression;
  bool varies = at[axis].varies;
  int64_t start = 0;
  for (const Value& part : node.operands) {
    const int64_t length = region_.type(part).shape[axis].offset();
    Place within = at;
    within[axis].text = fmt::format("min(max({} - {}, 0LL), {}LL)",
                                    at[axis].text, start, length - 1);
    const Term term = Element(part, within);
    varies = varies || term.varies;
    start += length;
    expression +=
        &part == &node.operands.back()
            ? term.text
            : fmt::format("{} < {} ? {} : ", at[axis].text, start, term.text);
  }
  return Define(expression, varies);
}

std::string RegionWriter::ElementFunction(Value value, const Place& at) {
  Scope outer = std::exchange(element_, {});
  const Term term = Element(value, at);
  return fmt::format("[&](int x, int slot) {{\n{}  return {}; }}",
                     std::exchange(element_, std::move(outer)).code, term.text);
}

Term RegionWriter::AddUp(const Node& node, Place at) {
  const int64_t axis = node.As<Reduce>()->axis;
  const int64_t terms = region_.type(node.operands[0]).shape[axis].offset();
  Term sum = {
      fmt::format("decltype(Widen({}()))()", DeviceType(node.types[0].dtype))};
  for (int64_t i = 0; i < terms; ++i) {
    at[axis] = {fmt::format("{}LL", i)};
    const Term term = Element(node.operands[0], at);
    sum = {ApplySource(Fn::kAdd, {sum.text, term.text}),
           sum.varies || term.varies};
  }
  return Rounded(node, sum.text, sum.varies);
}

Term RegionWriter::Fold(const Node& node, Place at) {
  const Reduce& op = *node.As<Reduce>();
  at[op.axis] = {kPosition, true};
  const bool sums = op.kind == Reduction::kSum || op.kind == Reduction::kMean;
  const std::string wide =
      fmt::format("decltype(Widen({}()))", DeviceType(node.types[0].dtype));
  const std::string folded = fmt::format(
      "Team::Fold(Narrow<{0}>({1}), []({0} a, {0} b) {{ return fn::{2}_of(a, "
      "b); }}, {3})",
      wide,
      sums                         ? "0"
      : op.kind == Reduction::kMax ? "-Infinity()"
                                   : "Infinity()",
      sums ? "add" : Name(op.kind), ElementFunction(node.operands[0], at));
  return Rounded(node,
                 op.kind == Reduction::kMean
                     ? fmt::format("fn::div_of({}, Narrow<{}>({}))", folded,
                                   wide, team_.length)
                     : folded,
                 false);
}

void RegionWriter::WriteRow(Value value, const Coordinates& at,
                            const std::string& store) {
  Place place = PlaceOf(at);
  place.push_back({kPosition, true});
  const std::string element = ElementFunction(value, place);
  row_.code +=
      fmt::format("  Team::Write<{}>({}, [&](int x, auto chunk) {{ {} }});\n",
                  DeviceType(region_.type(value).dtype), element, store);
}

}  // namespace graft::cuda

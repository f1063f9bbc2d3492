#include "graft/passes/recognition/arm_writer.h"

#include <algorithm>
#include <ranges>

#include "graft/ir/support/status.h"

namespace graft::recognition {
namespace {

VarSet Symbolic(const IndexSpace& space, const Vars& vars) {
  VarSet set = 0;
  for (const Var var : vars) {
    if (!space.Extent({var}).is_constant()) set |= SetOf({var});
  }
  return set;
}

Vars ChooseQueries(const Probe& probe, const Operands& operands, Expr scores,
                   VarSet candidates) {
  Vars queries =
      FindQueries(probe.f, probe.space, scores, operands.keys, candidates);
  if (!queries.empty()) return queries;
  // Heads that were folded into the rows are unfolded where the masks and
  // biases would have to be repeated for them.
  queries = Among(operands.rows, candidates);
  VarSet needed = 0;
  for (const Expr x : probe.f.TermsOf(scores)) {
    if (!probe.f[x].scored) needed |= probe.f[x].vars;
  }
  if ((needed & SetOf(queries)) == 0) return queries;
  return Among(queries, needed | Symbolic(probe.space, queries));
}

// Kernels treat batch and KV head alike, so this mostly names them.
Vars ChooseKvHeads(const IndexSpace& space, const Operands& operands,
                   const Vars& shared, VarSet per_head) {
  if ((SetOf(shared) & per_head) != 0) return Among(shared, per_head);
  const Vars fixed = Among(shared, ~Symbolic(space, shared));
  const Vars& last = fixed.empty() ? shared : fixed;
  if (shared.empty() || (shared.size() == 1 && shared == operands.result[0]))
    return {};
  return {last.back()};
}

// One axis for each variable, of extent 1 unless it is used.
Axes OneAxisEach(const Vars& order, VarSet used) {
  Axes axes;
  for (const Var var : order) axes.push_back({var});
  return ThinOut(std::move(axes), used);
}

DType KernelType(const Probe& probe, const Operands& operands) {
  const auto type_of = [&](const Source& source) {
    return probe.region.type(source.value).dtype;
  };
  const DType result = probe.region.nodes[probe.root].types[0].dtype;
  const DType values = type_of(operands.value);
  const bool alike =
      type_of(operands.query) == values && type_of(operands.key) == values;
  if (alike && (result == values || operands.product_type == values))
    return values;
  if (result == DType::kF64 || operands.product_type == result) return result;
  return DType::kF32;
}

}  // namespace

Roles AssignRoles(const Probe& probe, const Operands& operands,
                  const RoleHints& hints) {
  const IndexSpace& space = probe.space;
  const Vars all = Flatten(operands.result);
  const VarSet in_scores = operands.query.vars() | operands.key.vars() |
                           probe.f[hints.scores].vars | hints.per_head;
  const VarSet with_keys =
      operands.key.vars() | operands.value.vars() | hints.with_keys;
  Roles roles{.keys = operands.keys, .features = operands.features};
  roles.channels = Among(all, operands.value.vars() & ~in_scores);
  if (roles.channels.size() > 1)
    roles.channels = Among(roles.channels, ~Symbolic(space, roles.channels));
  const Vars shared = Among(all, with_keys & ~SetOf(roles.channels));
  const VarSet unshared = SetOf(all) & in_scores & ~with_keys;
  roles.queries =
      ChooseQueries(probe, operands, hints.scores, unshared & ~hints.per_head);
  const Vars others = Among(all, unshared & ~SetOf(roles.queries));
  const Vars group = Among(others, hints.per_head | ~Symbolic(space, others));
  roles.kv_heads = ChooseKvHeads(space, operands, shared, hints.per_head);
  const VarSet heads = SetOf(roles.kv_heads) | SetOf(group);
  roles.batch = Among(all, (SetOf(shared) | SetOf(others)) & ~heads);
  roles.heads = Flatten({roles.kv_heads, group});
  if (const Vars tiled = Flatten({group, roles.kv_heads});
      tiled != roles.heads && tiled == Among(all, heads)) {
    roles.heads = tiled;
    roles.head_order = HeadOrder::kTiled;
  }
  return roles;
}

ArmWriter::ArmWriter(Probe& probe, const Operands& operands, Roles roles)
    : FormulaWriter(probe),
      operands_(operands),
      roles_(std::move(roles)),
      dtype_(KernelType(probe, operands)) {}

bool ArmWriter::IsWide(Expr x) const {
  const VarSet vars = p_.f[x].vars;
  return (vars & SetOf(roles_.queries)) != 0 &&
         (vars & SetOf(roles_.keys)) != 0;
}

Value ArmWriter::Input(const Source& source, const Axes& axes) {
  return p_.space.Arrange(b_, b_.CastTo(Capture(source), dtype_), source.axes,
                          axes);
}

Value ArmWriter::Query() {
  return Input(operands_.query,
               {roles_.batch, roles_.heads, roles_.queries, roles_.features});
}

Value ArmWriter::Key() {
  return Input(operands_.key,
               {roles_.batch, roles_.kv_heads, roles_.keys, roles_.features});
}

Value ArmWriter::Values() {
  return Input(operands_.value,
               {roles_.batch, roles_.kv_heads, roles_.keys, roles_.channels});
}

Value ArmWriter::Result(Value output) {
  return p_.space.Arrange(
      b_, output, {roles_.batch, roles_.heads, roles_.queries, roles_.channels},
      operands_.result);
}

Value FormulaWriter::Capture(const Source& source) {
  Value value = b_.Capture(source.value);
  for (const Slice& cut : source.cuts) value = b_.Add(cut, {value});
  return value;
}

// A slice that starts at a symbolic place keeps a decode step from being
// replayed, so it serves only where a copy would be large.
std::optional<Source> FormulaWriter::Storage(const Element& home) const {
  std::optional<Source> source = p_.explorer.SliceOf(home);
  if (!source) return std::nullopt;
  const Shape& shape = p_.region.type(home.value).shape;
  const bool large = std::ranges::all_of(
      source->axes | std::views::reverse | std::views::take(2),
      [](const Vars& axis) { return !axis.empty(); });
  for (const Slice& cut : source->cuts) {
    if (p_.region.node(home.value).Is<Constant>() ||
        !p_.space.Within(home.index[cut.axis], shape[cut.axis]) ||
        (!cut.start.is_constant() && (!large || shape.size() < 3)))
      return std::nullopt;
  }
  return source;
}

bool FormulaWriter::IsStored(Expr x) const {
  const std::optional<Element> element = p_.f.AsElement(x);
  return element && Storage(*element);
}

// Invalid unless a tensor holds `x`. A slice serves only of what `x` reads.
Value FormulaWriter::FromHome(Expr x, const Axes& axes) {
  if (const auto given = p_.given.find(x); given != p_.given.end())
    return p_.space.Arrange(b_, p_.f[x].tensor, given->second, axes);
  std::vector<Element> homes = p_.f.Homes(x);
  const std::optional<Element> own = p_.f.AsElement(x);
  if (own) homes.insert(homes.begin(), *own);
  for (const Element& home : homes) {
    // One that repeats `x` along further axes is of no use.
    const std::optional<Axes> from = p_.explorer.AxesOf(home);
    if (from && (home.vars() & ~SetOf(Flatten(axes))) == 0)
      return p_.space.Arrange(b_, b_.Capture(home.value), *from, axes);
  }
  const std::optional<Source> part = own ? Storage(*own) : std::nullopt;
  return part ? p_.space.Arrange(b_, Capture(*part), part->axes, axes)
              : Value{};
}

Value FormulaWriter::ComputeIndex(const Affine& index, const Vars& order) {
  Value sum;
  if (index.offset != 0 || index.steps.empty())
    sum = b_.Add(Size{index.offset});
  for (const auto& [var, step] : index.steps) {
    Value part = p_.space.Arrange(b_, b_.Add(Iota{p_.space.Extent({var})}),
                                  {{var}}, OneAxisEach(order, SetOf({var})));
    if (step != 1) part = b_.Apply(Fn::kMul, {part, b_.Add(Size{step})});
    sum = sum.valid() ? b_.Apply(Fn::kAdd, {sum, part}) : part;
  }
  return sum;
}

// The result broadcasts against one axis for each variable in `order`.
Value FormulaWriter::Compute(Expr x, const Vars& order,
                             std::map<Expr, Value>& done) {
  if (const auto found = done.find(x); found != done.end())
    return found->second;
  const Term& term = p_.f[x];
  Value value = FromHome(x, OneAxisEach(order, term.vars));
  if (value.valid()) return done[x] = value;
  std::vector<Value> of;
  if (term.form == Form::kRead) of.push_back(b_.Capture(term.tensor));
  for (const Expr operand : term.of)
    of.push_back(Compute(operand, order, done));
  switch (term.form) {
    case Form::kNumber:
      return done[x] = b_.Scalar(term.type, term.number);
    case Form::kIndex:
      return done[x] = b_.CastTo(ComputeIndex(term.index, order), term.type);
    case Form::kTest:
      return done[x] = b_.Apply(Fn::kGe, ComputeIndex(term.index, order), 0);
    case Form::kRead:
      return done[x] = b_.Add(Gather{.wrap = term.wrap}, of);
    case Form::kCast:
      return done[x] = b_.CastTo(of[0], term.type);
    case Form::kApply:
      return done[x] = b_.Apply(term.fn, of);
    case Form::kScore:
    case Form::kGiven:
      break;
  }
  b_.Fail(Internal("the scores are needed as a tensor"));
  return {};
}

Value FormulaWriter::Fill(Expr x, const Axes& axes) {
  const Vars order = Among(Flatten(axes), p_.f[x].vars);
  if (SetOf(order) != p_.f[x].vars) {
    b_.Fail(Internal("a side tensor varies along an axis that the op lacks"));
    return {};
  }
  if (const Value stored = FromHome(x, axes); stored.valid()) return stored;
  std::map<Expr, Value> done;
  return p_.space.Arrange(b_, Compute(x, order, done),
                          OneAxisEach(order, SetOf(order)), axes);
}

Value FormulaWriter::Thin(Expr x, Axes axes) {
  return Fill(x, ThinOut(std::move(axes), p_.f[x].vars));
}

Value FormulaWriter::Any(Expr condition, const Vars& keys, const Axes& axes) {
  const VarSet vars = p_.f[condition].vars;
  Axes all = Only(axes, vars);
  all.push_back(keys);
  const Value most = b_.Add(Reduce{Reduction::kMax, std::ssize(axes)},
                            {Fill(p_.f.CastTo(condition, DType::kF32), all)});
  return p_.space.Arrange(b_, b_.Apply(Fn::kGt, most, 0), Only(axes, vars),
                          ThinOut(axes, vars));
}

}  // namespace graft::recognition

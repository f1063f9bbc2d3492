#include "graft/frontends/onnx/regions.h"

#include <algorithm>

namespace graft::onnx {
namespace {

// Of the layout ops on a constant that a region repeats.
constexpr int kMaxRebuilt = 8;

Type Resolved(Type type, const SizeSolver& solver) {
  for (Dim& extent : type.shape) extent = solver.Resolve(extent);
  return type;
}

Dim FreshExtent(NodeContext& c) {
  return c.solver().Fresh(c.name() + ".extent");
}

// The region with a parameter for each of `operands`, which hold its own.
absl::StatusOr<Region> Taking(NodeContext& c, const WrittenRegion& written,
                              const std::vector<Value>& operands) {
  const Region& region = written.region;
  const std::vector<Value> own = region.parameters();
  Builder b;
  std::vector<Value> arguments(own.size());
  for (const Value operand : operands) {
    const auto at =
        static_cast<size_t>(std::ranges::find(written.captured, operand) -
                            written.captured.begin());
    const Value parameter =
        b.Input(c.builder().region().node(operand).name,
                at < own.size() ? region.type(own[at]) : c.type(operand));
    if (at < own.size()) arguments[at] = parameter;
  }
  return b.FinishRegion(b.Inline(region, arguments));
}

// The types of an `if`. Extents that its regions disagree on in the same way
// are one new symbol.
std::vector<Type> CommonTypes(NodeContext& c, const WrittenRegion& then,
                              const WrittenRegion& otherwise) {
  std::map<std::pair<std::string, std::string>, Dim> symbols;
  const auto common = [&](const Dim& a, const Dim& b) {
    if (c.solver().CanSee(a) && otherwise.solver.Resolve(a - b) == 0) return a;
    if (c.solver().CanSee(b) && then.solver.Resolve(a - b) == 0) return b;
    const auto [entry, added] =
        symbols.try_emplace({a.ToString(), b.ToString()});
    if (added) entry->second = FreshExtent(c);
    return entry->second;
  };
  std::vector<Type> types = then.region.types(then.region.results);
  const std::vector<Type> others =
      otherwise.region.types(otherwise.region.results);
  for (size_t i = 0; i < std::min(types.size(), others.size()); ++i) {
    for (int axis = 0; axis < std::min(types[i].rank(), others[i].rank());
         ++axis)
      types[i].shape[axis] =
          common(types[i].shape[axis], others[i].shape[axis]);
  }
  return types;
}

Values AddControl(NodeContext& c, Node node) {
  c.builder().set_default_name(c.name());
  std::vector<Value> results = c.builder().AddNode(std::move(node));
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  return results;
}

class LoopWriter {
 public:
  LoopWriter(NodeContext& c, const std::vector<Value>& initial)
      : c_(c), initial_(initial) {}

  // Takes the carried extents to stay, until an iteration changes one.
  absl::StatusOr<WrittenRegion> Write(const LoopBody& body) {
    for (;;) {
      GRAFT_ASSIGN_OR_RETURN(
          WrittenRegion written,
          WriteRegion(c_, [&](RegionWriter& w) { return Iterate(w, body); }));
      GRAFT_ASSIGN_OR_RETURN(const bool settled, NoteChanges(written));
      if (settled) return written;
    }
  }

  // `iterations` is their number, if that is a size.
  Loop Describe(const Region& body, const std::optional<Dim>& iterations) {
    SizeSolver& solver = c_.solver();
    Loop op{index_, std::ssize(initial_)};
    for (size_t i = 0; i + 1 < body.results.size(); ++i) {
      const bool carried = i < initial_.size();
      Type& type = op.types.emplace_back(
          carried ? c_.type(initial_[i]) : body.type(body.results[i + 1]));
      for (int axis = 0; axis < type.rank(); ++axis) {
        Dim& extent = type.shape[axis];
        const bool joined = !carried && axis == 0;
        if (changing_.contains({i, axis}) || !solver.CanSee(extent) ||
            (joined && !iterations)) {
          extent = FreshExtent(c_);
        } else if (joined) {
          extent = extent * *iterations;
        }
      }
    }
    return op;
  }

 private:
  Values Iterate(RegionWriter& writer, const LoopBody& body) {
    NodeContext& inner = writer.context();
    index_ = inner.solver().Fresh(c_.name() + ".index");
    std::vector<Value> carried;
    for (size_t i = 0; i < initial_.size(); ++i) {
      Type type = Resolved(c_.type(initial_[i]), inner.solver());
      for (int axis = 0; axis < type.rank(); ++axis) {
        if (!changing_.contains({i, axis})) continue;
        const std::string stem = c_.name() + ".carried";
        Dim& extent = type.shape[axis];
        extent = extent == 1 ? inner.solver().FreshFromOne(stem)
                             : inner.solver().Fresh(stem);
      }
      carried.push_back(
          inner.builder().Input(fmt::format("carried{}", i), type));
    }
    GRAFT_ASSIGN_OR_RETURN(Yield yield, body(writer, index_, carried));
    if (yield.carried.size() != carried.size())
      return InvalidArgument("the body carries {} values, not {}",
                             yield.carried.size(), carried.size());
    std::vector<Value> results = {
        yield.goes_on.valid() ? yield.goes_on
                              : inner.builder().Scalar(DType::kBool, 1)};
    results.insert(results.end(), yield.carried.begin(), yield.carried.end());
    results.insert(results.end(), yield.pieces.begin(), yield.pieces.end());
    return results;
  }

  // Whether there are no new ones.
  absl::StatusOr<bool> NoteChanges(const WrittenRegion& written) {
    const Region& body = written.region;
    const std::vector<Value> parameters = body.parameters();
    const size_t known = changing_.size();
    for (size_t i = 0; i < initial_.size(); ++i) {
      const Type taken = Resolved(body.type(parameters[i]), written.solver);
      const Type given =
          Resolved(body.type(body.results[i + 1]), written.solver);
      if (taken.rank() != given.rank()) {
        return Unimplemented("a carried {} becomes {}, which has another rank",
                             taken.ToString(), given.ToString());
      }
      for (int axis = 0; axis < taken.rank(); ++axis) {
        if (taken.shape[axis] != given.shape[axis]) changing_.insert({i, axis});
      }
    }
    return changing_.size() == known;
  }

  NodeContext& c_;
  const std::vector<Value>& initial_;
  std::set<std::pair<size_t, int>> changing_;  // A carried value, and an axis.
  Dim index_;
};

}  // namespace

RegionWriter::RegionWriter(NodeContext& outer, SizeSolver& solver)
    : outer_(outer),
      builder_(solver.ranges()),
      context_(outer.Within(builder_, solver)) {
  builder_.set_default_name(outer.name());
}

// Constants and sizes stay what they are, for folding and recognition.
std::optional<Value> RegionWriter::Rebuild(Value outer, int depth) {
  if (const KnownTensor* known = outer_.builder().Known(outer))
    return context_.Spelled(*known);
  const Node& source = outer_.builder().region().node(outer);
  if (depth == kMaxRebuilt ||
      !(source.Is<Constant>() || source.Is<Iota>() || source.IsLayout()))
    return std::nullopt;
  Node node = source;
  for (Value& operand : node.operands) {
    const std::optional<Value> inner = Rebuild(operand, depth + 1);
    if (!inner) return std::nullopt;
    operand = *inner;
  }
  ForEachDim(node.op, [&](Dim& dim) { dim = context_.solver().Resolve(dim); });
  return builder_.AddNode(std::move(node))[0];
}

Value RegionWriter::Capture(Value outer) {
  if (!outer.valid()) return outer;
  const auto [entry, added] = copies_.try_emplace(outer);
  if (!added) return entry->second;
  if (const std::optional<Value> same = Rebuild(outer, 0))
    return entry->second = *same;
  captured_.push_back(outer);
  return entry->second =
             builder_.Input(outer_.builder().region().node(outer).name,
                            Resolved(outer_.type(outer), context_.solver()));
}

absl::StatusOr<Region> RegionWriter::Finish(std::vector<Value> results) {
  const SizeSolver& outer = outer_.solver();
  const SizeSolver& inner = context_.solver();
  builder_.set_default_name(outer_.name());
  for (const std::string& name : outer.symbols()) {
    const Dim size = Dim::Symbol(name);
    if (outer.Resolve(size) != size) continue;
    Dim assumed = inner.Resolve(size);
    if (const Range range = size.Bounds(inner.ranges()); assumed == size)
      assumed = Min(Max(size, range.min), range.max).Simplify(outer.ranges());
    if (assumed != size)
      builder_.Add(Measure{assumed}, {builder_.Add(Size{size})});
  }
  return builder_.FinishRegion(std::move(results));
}

absl::StatusOr<WrittenRegion> WriteRegion(
    NodeContext& c, const std::function<Values(RegionWriter&)>& write) {
  GRAFT_RETURN_IF_ERROR(c.builder().status());
  SizeSolver solver = c.solver();
  for (int round = 1;; ++round) {
    const int64_t facts = solver.facts();
    solver.StartRoundWithin(c.solver());
    RegionWriter writer(c, solver);
    Values results = write(writer);
    if (solver.facts() != facts && round < kMaxRounds) continue;
    GRAFT_RETURN_IF_ERROR(writer.context().builder().status());
    GRAFT_RETURN_IF_ERROR(results.status());
    GRAFT_ASSIGN_OR_RETURN(Region region, writer.Finish(*std::move(results)));
    return WrittenRegion{std::move(region), writer.captured(), solver};
  }
}

Values AddIf(NodeContext& c, Value condition, const WrittenRegion& then,
             const WrittenRegion& otherwise) {
  std::vector<Value> operands = then.captured;
  for (const Value value : otherwise.captured) {
    if (std::ranges::count(then.captured, value) == 0)
      operands.push_back(value);
  }
  Node node{If{CommonTypes(c, then, otherwise)}, {condition}};
  node.operands.insert(node.operands.end(), operands.begin(), operands.end());
  for (const WrittenRegion* written : {&then, &otherwise}) {
    GRAFT_ASSIGN_OR_RETURN(node.regions.emplace_back(),
                           Taking(c, *written, operands));
  }
  return AddControl(c, std::move(node));
}

Values AddLoop(NodeContext& c, Value count, Value condition,
               const std::vector<Value>& initial, const LoopBody& body) {
  Builder& b = c.builder();
  if (!count.valid())
    count = b.Add(Constant{Tensor::FromInts(DType::kI64, {}, {INT64_MAX})});
  if (!condition.valid()) condition = b.Scalar(DType::kBool, 1);
  LoopWriter writer(c, initial);
  GRAFT_ASSIGN_OR_RETURN(WrittenRegion written, writer.Write(body));
  c.solver().NoteInner(written.solver);
  const Region& region = written.region;
  const auto* goes_on = region.node(region.results[0]).As<Constant>();
  std::optional<Dim> iterations = c.AsSize(count);
  if (iterations && goes_on != nullptr && goes_on->value.GetInt(0) != 0 &&
      c.AsSize(condition) == Dim(1) &&
      iterations->offset() <= kMaxSymbolValue) {
    iterations = Max(*iterations, 0).Simplify(c.solver().ranges());
  } else {
    iterations.reset();
  }
  Node node{writer.Describe(region, iterations), {count, condition}};
  node.operands.insert(node.operands.end(), initial.begin(), initial.end());
  node.operands.insert(node.operands.end(), written.captured.begin(),
                       written.captured.end());
  node.regions.push_back(std::move(written.region));
  return AddControl(c, std::move(node));
}

}  // namespace graft::onnx

#include "graft/runtime/region_plan.h"

#include <map>

#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/stages.h"

namespace graft {
namespace {

// A loop that reads nothing back still learns of a fault this often.
constexpr int64_t kIterationsInFlight = 1024;

absl::Status BindSlots(const StageContext& context, std::span<const Type> types,
                       const Slots& slots, SymbolValues& sizes) {
  std::vector<Extents> shapes;
  shapes.reserve(slots.size());
  for (const auto& slot : slots) shapes.push_back(slot->shape);
  return BindShapes(types, shapes, context.symbols, sizes);
}

// A scalar that the host needs: a size, or else what a slot holds.
struct Steering {
  std::optional<Dim> size;
  std::shared_ptr<Slot> slot;

  absl::StatusOr<int64_t> Get(StageContext& context,
                              const SymbolValues& sizes) const {
    if (size) {
      if (const std::optional<int64_t> value = size->Evaluate(sizes))
        return *value;
      return InvalidArgument("the size {} has no value", size->ToString());
    }
    GRAFT_RETURN_IF_ERROR(context.Wait());
    GRAFT_ASSIGN_OR_RETURN(const Tensor value, slot->Read(context.device));
    return value.GetInt(0);
  }
};

// A region of a control op.
class Body {
 public:
  absl::Status Open(StageContext& context, const Node& node, size_t index,
                    const Slots& inputs, const Slots& outputs) {
    const Region& region = node.regions[index];
    types_ = region.types(region.parameters());
    inputs_ = inputs;
    GRAFT_ASSIGN_OR_RETURN(
        plan_, RegionPlan::Create(context, AsGraph(region, context.symbols),
                                  inputs, outputs));
    return absl::OkStatus();
  }

  absl::Status Enter(const StageContext& context, SymbolValues& sizes) const {
    GRAFT_RETURN_IF_ERROR(BindSlots(context, types_, inputs_, sizes));
    return plan_->Run(sizes);
  }

 private:
  std::vector<Type> types_;
  Slots inputs_;
  std::unique_ptr<RegionPlan> plan_;
};

class Control {
 public:
  Control(StageContext& context, const Node& node,
          std::vector<Steering> steering, Slots operands, Slots results)
      : context_(context),
        label_(node.ToString()),
        op_(node.op),
        types_(node.types),
        steering_(std::move(steering)),
        operands_(std::move(operands)),
        results_(std::move(results)) {}

  absl::Status Open(const Region& outer, const Node& node) {
    initial_types_ =
        outer.types(std::span(node.operands).subspan(steering_.size()));
    bodies_.resize(node.regions.size());
    if (node.Is<Loop>()) return OpenLoop(node);
    for (size_t i = 0; i < bodies_.size(); ++i)
      GRAFT_RETURN_IF_ERROR(
          bodies_[i].Open(context_, node, i, operands_, results_));
    return absl::OkStatus();
  }

  absl::Status Run(SymbolValues& sizes) { return In(label_, Decide(sizes)); }

 private:
  // The carried values lie in the results' slots, from one iteration to the
  // next.
  absl::Status OpenLoop(const Node& node) {
    const Region& body = node.regions[0];
    yielded_ = NewSlots(body.types(body.results));
    goes_on_ = {KnownToHost(body, body.results[0]), yielded_[0]};
    Slots inputs = operands_;
    std::copy_n(results_.begin(), node.As<Loop>()->carried, inputs.begin());
    return bodies_[0].Open(context_, node, 0, inputs, yielded_);
  }

  absl::Status Decide(SymbolValues& sizes) {
    GRAFT_ASSIGN_OR_RETURN(const int64_t first,
                           steering_[0].Get(context_, sizes));
    if (const auto* measure = std::get_if<Measure>(&op_))
      return BindSize(measure->size, first, context_.symbols, sizes);
    if (const auto* loop = std::get_if<Loop>(&op_)) {
      GRAFT_RETURN_IF_ERROR(Iterate(*loop, first, sizes));
    } else {
      SymbolValues own = sizes;
      const size_t taken = first != 0 ? 0 : 1;
      GRAFT_RETURN_IF_ERROR(
          In(RegionName(op_, taken), bodies_[taken].Enter(context_, own)));
    }
    return BindSlots(context_, types_, results_, sizes);
  }

  // A caller's tensor may need a launch to become dense.
  absl::Status CarryIn(int64_t i, const SymbolValues& sizes) {
    if (operands_[i]->layout.is_dense())
      return results_[i]->Assign(context_.device, *operands_[i]);
    std::unique_ptr<StagePlan>& copy = copies_[i];
    if (copy == nullptr) {
      const Type& type = initial_types_[i];
      const Region same{{{.op = Parameter{type}, .types = {type}}}, {{0}}};
      copy =
          std::make_unique<StagePlan>(context_, AsGraph(same, context_.symbols),
                                      Slots{operands_[i]}, Slots{results_[i]});
    }
    return copy->Launch(sizes);
  }

  // The results of no iterations.
  absl::Status Start(const Loop& op, const SymbolValues& sizes) {
    for (int64_t i = 0; i < std::ssize(results_); ++i) {
      Slot& result = *results_[i];
      if (i < op.carried) {
        GRAFT_RETURN_IF_ERROR(CarryIn(i, sizes));
        continue;
      }
      result.shape = {0};
      for (const Dim& extent : std::span(types_[i].shape).subspan(1))
        result.shape.push_back(extent.Evaluate(sizes).value_or(0));
      GRAFT_RETURN_IF_ERROR(result.Reserve(context_.device, 0));
    }
    return absl::OkStatus();
  }

  absl::Status Append(Slot& joined, const Slot& piece, bool first) {
    Extents shape = piece.shape;
    shape[0] = joined.shape[0];
    if (!first && shape != joined.shape) {
      return InvalidArgument("a piece of shape [{}] does not join onto [{}]",
                             Join(piece.shape, ","), Join(joined.shape, ","));
    }
    const int64_t filled = joined.bytes();
    if (const int64_t wanted = filled + piece.bytes();
        wanted > joined.capacity) {
      GRAFT_RETURN_IF_ERROR(joined.Reserve(
          context_.device, std::max(wanted, 2 * joined.capacity), filled));
    }
    shape[0] += piece.shape[0];
    joined.shape = std::move(shape);
    return context_.device.Copy(
        static_cast<std::byte*>(joined.buffer.get()) + filled,
        piece.buffer.get(), piece.bytes());
  }

  // Whether another is to follow.
  absl::StatusOr<int64_t> Iteration(const Loop& op, int64_t index,
                                    SymbolValues sizes) {
    sizes[kDrawSymbol] = context_.NextDraw();
    GRAFT_RETURN_IF_ERROR(BindSize(op.index, index, context_.symbols, sizes));
    GRAFT_RETURN_IF_ERROR(bodies_[0].Enter(context_, sizes));
    for (int64_t i = 0; i < std::ssize(results_); ++i) {
      const Slot& given = *yielded_[i + 1];
      GRAFT_RETURN_IF_ERROR(i < op.carried
                                ? results_[i]->Assign(context_.device, given)
                                : Append(*results_[i], given, index == 0));
    }
    if ((index + 1) % kIterationsInFlight == 0)
      GRAFT_RETURN_IF_ERROR(context_.Wait());
    return goes_on_.Get(context_, sizes);
  }

  absl::Status Iterate(const Loop& op, int64_t count,
                       const SymbolValues& sizes) {
    GRAFT_ASSIGN_OR_RETURN(int64_t more, steering_[1].Get(context_, sizes));
    GRAFT_RETURN_IF_ERROR(Start(op, sizes));
    for (int64_t index = 0; more != 0 && index < count; ++index) {
      CheckInterrupt();
      const absl::StatusOr<int64_t> next = Iteration(op, index, sizes);
      if (!next.ok())
        return In(fmt::format("iteration {}", index), next.status());
      more = *next;
    }
    return absl::OkStatus();
  }

  StageContext& context_;
  std::string label_;
  Op op_;
  std::vector<Type> types_;
  std::vector<Steering> steering_;
  Slots operands_;  // Those after the steering ones.
  Slots results_;
  std::vector<Body> bodies_;
  // Of a loop's region.
  Slots yielded_;
  Steering goes_on_;
  std::vector<Type> initial_types_;
  std::map<int64_t, std::unique_ptr<StagePlan>> copies_;
};

class StagedRegion : public RegionPlan {
 public:
  explicit StagedRegion(StageContext& context) : context_(context) {}

  absl::Status Open(const Graph& graph, const Slots& inputs,
                    const Slots& outputs) {
    const Region& region = graph.body;
    std::map<Value, std::shared_ptr<Slot>> slots;
    const auto slots_of = [&](std::span<const Value> values) {
      Slots found;
      for (const Value value : values) {
        std::shared_ptr<Slot>& slot = slots[value];
        if (slot == nullptr) slot = NewSlots({&region.type(value), 1})[0];
        found.push_back(slot);
      }
      return found;
    };
    auto input = inputs.begin();
    for (const Value parameter : region.parameters())
      slots[parameter] = *input++;
    GRAFT_ASSIGN_OR_RETURN(std::vector<Stage> stages, SplitIntoStages(graph));
    for (Stage& stage : stages) {
      Part& part = parts_.emplace_back();
      if (!stage.outputs.empty()) {
        part.work = std::make_unique<StagePlan>(
            context_, std::move(stage.graph), slots_of(stage.inputs),
            &stage == &stages.back() ? outputs : slots_of(stage.outputs));
      }
      for (const int id : stage.controls) {
        const Node& node = region.nodes[id];
        const std::span operands = node.operands;
        std::vector<Steering> steering;
        for (const Value value : operands.first(SteeringOperands(node)))
          steering.push_back(
              {KnownToHost(region, value), slots_of({&value, 1})[0]});
        part.controls.push_back(std::make_unique<Control>(
            context_, node, std::move(steering),
            slots_of(operands.subspan(SteeringOperands(node))),
            slots_of(region.ResultsOf(id))));
        GRAFT_RETURN_IF_ERROR(part.controls.back()->Open(region, node));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Prepare() override {
    return parts_.size() == 1 && parts_[0].work ? parts_[0].work->Prepare({})
                                                : absl::OkStatus();
  }

  absl::Status Run(SymbolValues& sizes) override {
    for (const Part& part : parts_) {
      if (part.work) GRAFT_RETURN_IF_ERROR(part.work->Launch(sizes));
      for (const auto& control : part.controls)
        GRAFT_RETURN_IF_ERROR(control->Run(sizes));
    }
    return absl::OkStatus();
  }

 private:
  struct Part {
    std::unique_ptr<StagePlan> work;
    std::vector<std::unique_ptr<Control>> controls;
  };

  StageContext& context_;
  std::vector<Part> parts_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RegionPlan>> RegionPlan::Create(
    StageContext& context, const Graph& region, const Slots& inputs,
    const Slots& outputs) {
  auto plan = std::make_unique<StagedRegion>(context);
  GRAFT_RETURN_IF_ERROR(plan->Open(region, inputs, outputs));
  return plan;
}

}  // namespace graft

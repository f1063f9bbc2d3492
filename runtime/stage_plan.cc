#include "graft/runtime/stage_plan.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

// A first plan has room for a quarter more, and a later one for twice as much.
int64_t WithRoom(int64_t size, bool outgrown) {
  constexpr int64_t kLeastRoom = 8;
  return size + std::max(outgrown ? size : size / 4, kLeastRoom);
}

void NoteExtents(const Region& region, std::set<std::string>& names) {
  for (const Node& node : region.nodes) {
    for (const Type& type : node.types) {
      for (const Dim& extent : type.shape) names.merge(extent.Symbols());
    }
    for (const Region& inner : node.regions) NoteExtents(inner, names);
  }
}

}  // namespace

absl::Status Slot::Reserve(Device& device, int64_t wanted, int64_t kept) {
  if (buffer != nullptr && wanted <= capacity) return absl::OkStatus();
  GRAFT_ASSIGN_OR_RETURN(Buffer larger, device.Allocate(wanted));
  GRAFT_RETURN_IF_ERROR(device.Copy(larger.get(), buffer.get(), kept));
  buffer = std::move(larger);
  capacity = wanted;
  return absl::OkStatus();
}

absl::Status Slot::Reserve(Device& device, const Type& type,
                           const SymbolRanges& ranges) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t wanted, BytesFor(type, ranges));
  return Reserve(device, wanted);
}

absl::Status Slot::Assign(Device& device, const Slot& other) {
  shape = other.shape;
  // What has as much room as its source moves as seldom.
  GRAFT_RETURN_IF_ERROR(Reserve(device, std::max(other.capacity, bytes())));
  return device.Copy(buffer.get(), other.first(), bytes());
}

absl::StatusOr<Tensor> Slot::Read(Device& device) const {
  Tensor tensor(dtype, shape);
  GRAFT_RETURN_IF_ERROR(
      device.Read(tensor.mutable_data(), first(), tensor.byte_size()));
  return tensor;
}

Slots NewSlots(std::span<const Type> types) {
  Slots slots;
  slots.reserve(types.size());
  for (const Type& type : types)
    slots.push_back(std::make_shared<Slot>(Slot{type.dtype}));
  return slots;
}

absl::Status StageContext::Wait() {
  absl::Status first;
  for (Plan* plan : queued) first.Update(plan->Wait());
  queued.clear();
  return first;
}

StagePlan::StagePlan(StageContext& context, Graph graph, Slots inputs,
                     Slots outputs)
    : context_(context),
      graph_(std::move(graph)),
      slots_(std::move(inputs)),
      input_count_(slots_.size()) {
  slots_.insert(slots_.end(), outputs.begin(), outputs.end());
  NoteExtents(graph_.body, growing_);
  std::erase_if(growing_, [&](const std::string& name) {
    return context.bounded.contains(name);
  });
  context.stages.push_back(this);
}

int64_t StagePlan::bytes() const {
  int64_t bytes = plan_ == nullptr ? 0 : plan_->program().arena_bytes;
  for (const std::shared_ptr<Slot>& slot : slots_) bytes += slot->capacity;
  return bytes;
}

bool StagePlan::IsPlannedFor(const SymbolValues& sizes) const {
  for (size_t i = 0; i < layouts_.size(); ++i) {
    if (slots_[i]->layout != layouts_[i]) return false;
  }
  return plan_ != nullptr &&
         std::ranges::all_of(growing_, [&](const std::string& name) {
           const auto size = sizes.find(name);
           return size == sizes.end() ||
                  ranges_.at(name).Contains(size->second);
         });
}

SymbolRanges StagePlan::RangesFor(const SymbolValues& sizes,
                                  bool with_room) const {
  SymbolRanges ranges = context_.symbols;
  for (const std::string& name : growing_) {
    Range& range = ranges[name];
    // One without a value is refused at the launch.
    int64_t most = sizes.contains(name) ? sizes.at(name) : range.min;
    if (with_room && plan_ != nullptr && most <= ranges_.at(name).max) {
      most = ranges_.at(name).max;
    } else if (with_room) {
      most = WithRoom(most, plan_ != nullptr);
    }
    range.max = std::clamp(most, range.min, range.max);
  }
  return ranges;
}

absl::Status StagePlan::Replan(const SymbolRanges& ranges) {
  if (context_.device.is_captured()) {
    return absl::FailedPreconditionError(
        "a capture cannot plan; run once on tensors of these shapes and "
        "strides first");
  }
  GRAFT_RETURN_IF_ERROR(context_.Wait());
  GRAFT_ASSIGN_OR_RETURN(const Specialised planned,
                         context_.specialise(graph_, ranges));
  const Region& body = planned.graph.body;
  const std::vector<Type> types = body.types(body.results);
  const size_t own = graph_.body.results.size();
  slots_.resize(input_count_ + own);
  for (auto& slot : NewSlots(std::span(types).subspan(own)))
    slots_.push_back(std::move(slot));
  LoweringOptions layout;
  std::vector<BoundLayout> layouts;
  for (const Value input : body.parameters()) {
    const int buffer = static_cast<int>(layouts.size());
    layout.inputs.push_back(layouts.emplace_back(slots_[buffer]->layout)
                                .Place(buffer, body.type(input).shape));
  }
  std::vector<int64_t> output_bytes;
  for (const Value result : body.results) {
    layout.outputs.push_back(
        {static_cast<int>(input_count_ + output_bytes.size())});
    GRAFT_ASSIGN_OR_RETURN(
        output_bytes.emplace_back(),
        In(body.node(result).ToString(), BytesFor(body.type(result), ranges)));
  }
  GRAFT_ASSIGN_OR_RETURN(
      plan_, Plan::Create(planned, layout, std::vector<Buffer>(slots_.size()),
                          context_.device));
  layouts_ = std::move(layouts);
  output_bytes_ = std::move(output_bytes);
  addresses_.assign(slots_.size(), nullptr);
  ranges_ = ranges;
  overflow_ = planned.overflow;
  added_results_.assign(
      planned.graph.result_names.begin() + std::ssize(graph_.body.results),
      planned.graph.result_names.end());
  ++context_.plannings;
  return absl::OkStatus();
}

absl::Status StagePlan::ReserveOutputs() {
  for (size_t i = 0; i < output_bytes_.size(); ++i) {
    Slot& slot = *slots_[input_count_ + i];
    if (slot.provide) continue;
    GRAFT_RETURN_IF_ERROR(
        In("results", slot.Reserve(context_.device, output_bytes_[i])));
  }
  return absl::OkStatus();
}

absl::Status StagePlan::Prepare(const SymbolValues& sizes) {
  absl::Status status =
      IsPlannedFor(sizes) ? absl::OkStatus() : Replan(RangesFor(sizes, true));
  if (status.ok()) status = ReserveOutputs();
  if (!absl::IsResourceExhausted(status) || growing_.empty()) return status;
  GRAFT_RETURN_IF_ERROR(context_.Wait());
  plan_.reset();
  GRAFT_RETURN_IF_ERROR(Replan(RangesFor(sizes, false)));
  return ReserveOutputs();
}

absl::Status StagePlan::PlaceOutputs(const SymbolValues& sizes) {
  auto next = slots_.begin() + static_cast<ptrdiff_t>(input_count_);
  for (const Value result : graph_.body.results) {
    Slot& slot = **next++;
    slot.shape.clear();
    for (const Dim& extent : graph_.body.type(result).shape) {
      slot.shape.push_back(extent.Evaluate(sizes).value_or(-1));
      if (slot.shape.back() < 0)
        return InvalidArgument("the size {} has no value", extent.ToString());
    }
    GRAFT_ASSIGN_OR_RETURN(slot.bound,
                           slot.provide ? slot.provide(slot) : nullptr);
  }
  return absl::OkStatus();
}

absl::Status StagePlan::Show(const SymbolValues& sizes) {
  GRAFT_RETURN_IF_ERROR(context_.Wait());
  TensorMap inputs;
  const std::vector<Value> parameters = graph_.body.parameters();
  for (size_t i = 0; i < parameters.size(); ++i) {
    GRAFT_ASSIGN_OR_RETURN(inputs[graph_.body.node(parameters[i]).name],
                           slots_[i]->Read(context_.device));
  }
  return context_.observer(graph_, inputs, sizes);
}

absl::Status StagePlan::CheckOverflow() {
  GRAFT_RETURN_IF_ERROR(context_.Wait());
  TensorMap added;
  auto slot = slots_.end() - std::ssize(added_results_);
  for (const std::string& name : added_results_) {
    GRAFT_ASSIGN_OR_RETURN(added[name], (*slot++)->Read(context_.device));
  }
  return overflow_.Check(added);
}

absl::Status StagePlan::Launch(const SymbolValues& sizes) {
  GRAFT_RETURN_IF_ERROR(Prepare(sizes));
  if (context_.observer && !std::exchange(shown_, true))
    GRAFT_RETURN_IF_ERROR(Show(sizes));
  GRAFT_RETURN_IF_ERROR(plan_->Admits(sizes));
  GRAFT_RETURN_IF_ERROR(PlaceOutputs(sizes));
  for (int i = 0; i < std::ssize(slots_); ++i) {
    void* const address = slots_[i]->address();
    if (std::exchange(addresses_[i], address) != address)
      plan_->Rebind(i, address);
  }
  if (context_.device.is_captured()) context_.captured.insert(plan_);
  if (std::ranges::count(context_.queued, plan_.get()) == 0)
    context_.queued.push_back(plan_.get());
  GRAFT_RETURN_IF_ERROR(plan_->Launch(sizes));
  return added_results_.empty() ? absl::OkStatus() : CheckOverflow();
}

}  // namespace graft

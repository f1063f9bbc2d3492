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
  GRAFT_RETURN_IF_ERROR(Reserve(device, other.capacity));
  return device.Copy(buffer.get(), other.buffer.get(), bytes());
}

absl::StatusOr<Tensor> Slot::Read(Device& device) const {
  Tensor tensor(dtype, shape);
  GRAFT_RETURN_IF_ERROR(
      device.Read(tensor.mutable_data(), buffer.get(), tensor.byte_size()));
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
  std::vector<Buffer> buffers;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (i >= input_count_) {
      const Value result = body.results[i - input_count_];
      GRAFT_RETURN_IF_ERROR(
          In(body.node(result).ToString(),
             slots_[i]->Reserve(context_.device, body.type(result), ranges)));
    }
    (i < input_count_ ? layout.inputs : layout.outputs)
        .push_back({static_cast<int>(i)});
    buffers.push_back(slots_[i]->buffer);
  }
  GRAFT_ASSIGN_OR_RETURN(
      plan_, Plan::Create(planned, layout, buffers, context_.device));
  planned_buffers_ = std::move(buffers);
  ranges_ = ranges;
  overflow_ = planned.overflow;
  added_results_.assign(
      planned.graph.result_names.begin() + std::ssize(graph_.body.results),
      planned.graph.result_names.end());
  ++context_.plannings;
  return absl::OkStatus();
}

absl::Status StagePlan::Prepare(const SymbolValues& sizes) {
  const auto same = [](const std::shared_ptr<Slot>& slot, const Buffer& known) {
    return slot->buffer == known;
  };
  if (IsPlannedFor(sizes) && std::ranges::equal(slots_, planned_buffers_, same))
    return absl::OkStatus();
  absl::Status status = Replan(RangesFor(sizes, true));
  if (!absl::IsResourceExhausted(status) || growing_.empty()) return status;
  plan_.reset();
  planned_buffers_.clear();
  return Replan(RangesFor(sizes, false));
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
  if (std::ranges::count(context_.queued, plan_.get()) == 0)
    context_.queued.push_back(plan_.get());
  GRAFT_RETURN_IF_ERROR(plan_->Launch(sizes));
  auto slot = slots_.begin() + static_cast<ptrdiff_t>(input_count_);
  for (const Value result : graph_.body.results) {
    Extents& shape = (*slot++)->shape;
    shape.clear();
    for (const Dim& extent : graph_.body.type(result).shape) {
      shape.push_back(extent.Evaluate(sizes).value_or(-1));
      if (shape.back() < 0)
        return InvalidArgument("the size {} has no value", extent.ToString());
    }
  }
  return added_results_.empty() ? absl::OkStatus() : CheckOverflow();
}

}  // namespace graft

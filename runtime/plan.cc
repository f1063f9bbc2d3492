#include "graft/runtime/plan.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/communicator.h"
#include "graft/backends/fusion.h"
#include "graft/ir/support/digest.h"
#include "graft/ir/support/interrupt.h"
#include "graft/ir/support/progress.h"
#include "graft/ir/support/status.h"
#include "graft/lowering/memory_plan.h"

namespace graft {
namespace {

absl::Status LoadWeights(const Program& program, Device& device,
                         std::vector<Buffer>& buffers) {
  int64_t bytes = 0;
  for (const BufferPlan& wanted : program.buffers)
    bytes += wanted.constant.byte_size();
  Progress progress("Loading weights", bytes);
  for (size_t i = 0; i < buffers.size(); ++i) {
    const BufferPlan& wanted = program.buffers[i];
    if (wanted.kind != BufferPlan::Kind::kConstant) continue;
    GRAFT_ASSIGN_OR_RETURN(
        buffers[i], wanted.transposed ? device.ShareTransposed(wanted.constant)
                                      : device.Share(wanted.constant));
    progress.Advance(wanted.constant.byte_size());
    if (Communicator* peers = device.communicator()) peers->Advance();
  }
  return absl::OkStatus();
}

// Collectives that did not pair up would hang, or add the wrong terms.
absl::Status CheckCollectives(const Program& program, Communicator* peers) {
  Digest digest;
  bool any = false;
  for (const Instruction& instruction : program.instructions) {
    if (!instruction.IsCollective()) continue;
    const auto* sum = std::get_if<AllReduce>(&instruction.op);
    const int64_t ranks =
        sum != nullptr ? sum->ranks : std::get<AllGather>(instruction.op).ranks;
    if (const int has = peers != nullptr ? peers->ranks() : 0; has != ranks)
      return InvalidArgument("{}: it needs a device of {} ranks",
                             instruction.label, ranks);
    digest.Add(instruction.label).Add(ToString(instruction.output.shape));
    any = true;
  }
  if (!any) return absl::OkStatus();
  GRAFT_ASSIGN_OR_RETURN(const std::vector<std::string> all,
                         peers->Exchange("planning", digest.Hex()));
  return std::ranges::count(all, all[0]) == std::ssize(all)
             ? absl::OkStatus()
             : absl::FailedPreconditionError(
                   "the ranks have planned different collectives; give them "
                   "the same model and options");
}

bool HasIndices(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node& node) {
    const auto* attention = node.As<Attention>();
    return node.Is<Gather>() || node.Is<Scatter>() ||
           node.Is<VarlenAttention>() ||
           (attention != nullptr &&
            attention->Find(AttentionInput::kKeyLength, node.operands) !=
                nullptr) ||
           std::ranges::any_of(node.regions, HasIndices);
  });
}

}  // namespace

Pipeline PipelineFor(const DeviceInfo& device, FuseOptions fuse,
                     PassObserver observer) {
  fuse.backend = device.backend;
  fuse.capability = {BuiltinKernels(), {device}};
  fuse.offer_cpu_arm = true;
  return {.fuse = std::move(fuse),
          .fused_kernels = BuiltinFusedKernels(),
          .observer = std::move(observer)};
}

absl::StatusOr<std::unique_ptr<Plan>> Plan::Create(
    const Specialised& phase, LoweringOptions layout,
    std::vector<Buffer> externals, Device& device) {
  std::unique_ptr<Plan> plan(new Plan);
  plan->fused_sites_ = phase.fused_sites;
  plan->fusions_ = phase.fusions;
  plan->can_fault_ = HasIndices(phase.graph.body);
  layout.checks = phase.checks;
  layout.weights_by_column = phase.weights_by_column;
  GRAFT_ASSIGN_OR_RETURN(plan->program_, Lower(phase.graph, layout));
  if (device.info().backend == Backend::kCpu) {
    GRAFT_ASSIGN_OR_RETURN(plan->program_,
                           ExpandRegions(std::move(plan->program_)));
  }
  GRAFT_ASSIGN_OR_RETURN(plan->replacements_,
                         SettleKernels(plan->program_, device));
  GRAFT_ASSIGN_OR_RETURN(
      const Buffer arena,
      In("intermediate results", device.Allocate(plan->program_.arena_bytes)));
  plan->buffers_ = std::move(externals);
  plan->buffers_.resize(plan->program_.buffers.size());
  GRAFT_RETURN_IF_ERROR(
      In("weights", LoadWeights(plan->program_, device, plan->buffers_)));
  std::vector<void*> addresses;
  for (size_t i = 0; i < plan->buffers_.size(); ++i) {
    const BufferPlan& wanted = plan->program_.buffers[i];
    Buffer& buffer = plan->buffers_[i];
    if (wanted.kind == BufferPlan::Kind::kScratch) {
      buffer = Buffer(
          arena, static_cast<std::byte*>(arena.get()) + wanted.arena_offset);
    }
    addresses.push_back(buffer.get());
  }
  GRAFT_ASSIGN_OR_RETURN(plan->executable_,
                         device.Compile(plan->program_, std::move(addresses)));
  plan->peers_ = device.communicator();
  GRAFT_RETURN_IF_ERROR(CheckCollectives(plan->program_, plan->peers_));
  return plan;
}

absl::Status Plan::Launch(const SymbolValues& sizes) {
  GRAFT_RETURN_IF_ERROR(Admits(sizes));
  if (peers_ != nullptr) {
    peers_->Advance();
    GRAFT_RETURN_IF_ERROR(peers_->status());
  }
  return CatchInterrupt([&] { return executable_->Launch(sizes); });
}

absl::StatusOr<int64_t> BytesFor(const Type& type, const SymbolRanges& ranges) {
  const int64_t bytes =
      (ElementCount(type.shape) * SizeOf(type.dtype)).Bounds(ranges).max;
  if (bytes > kMaxBufferBytes)
    return ResourceExhausted("{} is too large to plan for; bound its sizes",
                             type.ToString());
  return std::max<int64_t>(bytes, 0);
}

absl::StatusOr<Buffer> AllocateFor(Device& device, const Type& type,
                                   const SymbolRanges& ranges) {
  GRAFT_ASSIGN_OR_RETURN(const int64_t bytes, BytesFor(type, ranges));
  return device.Allocate(bytes);
}

}  // namespace graft

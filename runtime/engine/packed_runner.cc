#include "graft/runtime/engine/packed_runner.h"

#include <algorithm>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/engine/step_writer.h"

namespace graft::engine {
namespace {

// Each set of sizes is a recording of its own, so they go in such steps.
constexpr int64_t kRequestGranule = 32;
constexpr int64_t kLeastWidth = 64;
constexpr int64_t kWidthFactor = 4;

}  // namespace

absl::StatusOr<StepOutputs> StepOutputs::Allocate(Device& device,
                                                  const Type& type) {
  StepOutputs outputs{type};
  GRAFT_ASSIGN_OR_RETURN(outputs.logits,
                         In("logits", AllocateFor(device, type, {})));
  // A parcel is fetched in whole units.
  GRAFT_ASSIGN_OR_RETURN(
      outputs.picked,
      AllocateFor(device, {DType::kI64, {type.shape[0] + 1}}, {}));
  return outputs;
}

absl::StatusOr<std::unique_ptr<PackedRunner>> PackedRunner::Create(
    PackedModel model, Device& device) {
  std::unique_ptr<PackedRunner> runner(
      new PackedRunner(std::move(model), device));
  GRAFT_ASSIGN_OR_RETURN(runner->outputs_,
                         StepOutputs::Allocate(device, runner->model_.logits));
  GRAFT_RETURN_IF_ERROR(runner->MakePlans());
  return runner;
}

absl::Status PackedRunner::MakePlans() {
  std::vector<Buffer> buffers(kFirstPoolBuffer + 2 * model_.pools.size());
  buffers[kLogitsBuffer] = outputs_.logits;
  buffers[kPickedBuffer] = buffers[kNextPickedBuffer] = outputs_.picked;
  for (PackedStep& step : model_.steps) {
    LoweringOptions& layout = step.placed.layout;
    layout.traits = {
        .in_buckets = step.options.recurrent != RecurrentTokens::kOneRequest,
        .batch_invariant = step.options.tokens_apart};
    for (const Bucket& bucket : step.buckets) {
      const std::string& name = bucket.phase.name;
      GRAFT_ASSIGN_OR_RETURN(
          const Specialised planned,
          In(name, step.pipeline.Specialise(step.placed.graph, bucket.phase)));
      GRAFT_ASSIGN_OR_RETURN(
          std::unique_ptr<Plan> plan,
          In(name, Plan::Create(planned, layout, buffers, device_)));
      GRAFT_RETURN_IF_ERROR(courier_.Reserve(
          step.placed.parcel, RangesIn(step.placed.graph, bucket.phase)));
      AmendRemarks(plan->replacements(), name, model_.remarks);
      plans_.push_back({&step, &bucket, std::move(plan)});
    }
    step.pipeline.observer = nullptr;
  }
  return absl::OkStatus();
}

absl::Status PackedRunner::AllocateCache(const CacheLayout& layout,
                                         size_t first_group) {
  first_group_ = first_group;
  sizes_[kSlotsSymbol] = kScratchSlot + 1 + layout.slots;
  for (size_t group = 0; group < model_.windows.size(); ++group)
    sizes_[PagesSymbol(group)] =
        layout.scratch_pages + layout.groups[first_group + group].pages;
  int buffer = kFirstPoolBuffer;
  for (const Pool& pool : model_.pools) {
    const int64_t bytes =
        ElementCount(pool.type.shape).Evaluate(sizes_).value_or(0) *
        SizeOf(pool.type.dtype);
    GRAFT_ASSIGN_OR_RETURN(pools_.emplace_back(),
                           In("KV cache", device_.Allocate(bytes)));
    cache_bytes_ += bytes;
    for (const BucketPlan& each : plans_) {
      each.plan->Rebind(buffer, pools_.back().get());
      if (!pool.group) each.plan->Rebind(buffer + 1, pools_.back().get());
    }
    buffer += 2;
  }
  return absl::OkStatus();
}

void PackedRunner::SetSizes(const BucketPlan& chosen, const Batch& batch,
                            int64_t tokens) {
  const PackOptions& options = chosen.step->options;
  const Bucket& bucket = *chosen.bucket;
  const bool exact =
      bucket.granule == 1 && device_.info().backend == Backend::kCpu;
  const auto set = [&](const char* symbol, int64_t size, int64_t granule) {
    const Range& range = bucket.phase.ranges.at(symbol);
    return sizes_[symbol] = std::clamp(RoundUp(size, exact ? 1 : granule),
                                       range.min, range.max);
  };
  const int64_t padded = set(kNewSymbol, tokens, bucket.granule);
  int64_t picks = 0;
  int64_t width = 1;
  for (const Piece& piece : batch) {
    picks += piece.picks;
    for (size_t group = 0; group < model_.windows.size(); ++group)
      width = std::max(
          width,
          CeilDiv(piece.end(), options.page_tokens) -
              piece.sequence->holdings.tables[first_group_ + group].dropped);
  }
  set(kPicksSymbol, picks, kRequestGranule);
  if (options.picks_all || options.tokens_apart) {
    sizes_[kRequestsSymbol] = padded;
  } else {
    set(kRequestsSymbol,
        std::ssize(batch) +
            CeilDiv(padded - tokens, chosen.step->padding_tokens()),
        kRequestGranule);
  }
  int64_t room = exact ? width : kLeastWidth;
  while (room < width) room *= kWidthFactor;
  sizes_[kWidthSymbol] =
      std::min(room, CeilDiv(options.capacity, options.page_tokens));
}

absl::Status PackedRunner::Launch(Batch& batch) {
  int64_t tokens = 0;
  int64_t queries = 0;
  for (const Piece& piece : batch) {
    tokens += piece.count;
    queries = std::max(queries, piece.count);
  }
  const auto chosen = std::ranges::find_if(plans_, [&](const BucketPlan& each) {
    return tokens <= each.bucket->most_tokens() &&
           queries <= each.step->options.most_queries;
  });
  if (chosen == plans_.end())
    return Internal("no plan takes a step of {} tokens", tokens);
  SetSizes(*chosen, batch, tokens);
  GRAFT_ASSIGN_OR_RETURN(const Parcel::Fields fields,
                         courier_.Open(chosen->step->placed.parcel, sizes_));
  WriteStep({.step = *chosen->step,
             .fields = fields,
             .sizes = sizes_,
             .first_group = first_group_,
             .windows = model_.windows,
             .vocabulary = outputs_.vocabulary()},
            batch);
  GRAFT_RETURN_IF_ERROR(courier_.Send());
  chosen->plan->Rebind(kParcelBuffer, courier_.on_device());
  chosen->queued = true;
  last_ = chosen->plan.get();
  return last_->Launch(sizes_);
}

const Plan& PackedRunner::decode_plan() const {
  return *plans_[model_.steps[0].buckets.size() - 1].plan;
}

absl::Status PackedRunner::Wait() {
  absl::Status status;
  for (BucketPlan& each : plans_) {
    if (std::exchange(each.queued, false)) status.Update(each.plan->Wait());
  }
  return status;
}

void PackedRunner::Report(EngineStats& stats) const {
  stats.cache_bytes += cache_bytes_;
  stats.wait_seconds += courier_.waited_seconds();
  for (const BucketPlan& each : plans_)
    stats.recordings += each.plan->recordings();
}

}  // namespace graft::engine

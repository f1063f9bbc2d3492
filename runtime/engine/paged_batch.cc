#include "graft/runtime/engine/paged_batch.h"

#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/engine/step_loop.h"

namespace graft::engine {
namespace {

// Each sequence is a request that stays between the decoder's calls.
class PagedBatch : public BatchState {
 public:
  PagedBatch(DecoderModel model, StateTable state,
             std::unique_ptr<Assembly> parts, Buffer logits)
      : model_(std::move(model)),
        state_(std::move(state)),
        loop_(std::move(parts)),
        runner_(static_cast<const PackedRunner&>(*loop_.parts().runner)),
        logits_(std::move(logits)),
        has_logits_(loop_.parts().limits.requests) {
    model_.config = loop_.parts().config;
    for (RequestId id = 0; id < std::ssize(has_logits_); ++id) {
      rows_.push_back(std::make_shared<Sequence>(
          Sequence{.id = id, .ended = true, .stays = true}));
      loop_.batcher().Add(rows_.back());
    }
  }

  absl::Status CatchUp(const History& history) override {
    GRAFT_RETURN_IF_ERROR(Follow(history));
    const int64_t bytes = vocabulary() * SizeOf(logits_type().dtype);
    for (const auto& row : rows_) {
      if (has_logits_[row->id]) continue;
      Start(*row, {.max_new = 1}, {});
      row->logits = static_cast<std::byte*>(logits_.get()) + row->id * bytes;
    }
    GRAFT_RETURN_IF_ERROR(Run([](const Event&) { return absl::OkStatus(); }));
    has_logits_.assign(rows_.size(), true);
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> ReadLogits() const override {
    Tensor logits(logits_type().dtype, {std::ssize(rows_), vocabulary()});
    GRAFT_RETURN_IF_ERROR(loop_.parts().device->Read(
        logits.mutable_data(), logits_.get(), logits.byte_size()));
    return logits.Cast(DType::kF32);
  }

  absl::Status Generate(History& history, int64_t count,
                        const GenerateOptions& options) override {
    GRAFT_RETURN_IF_ERROR(RunAllButLast(history));
    has_logits_.assign(rows_.size(), false);
    for (const auto& row : rows_) {
      RequestOptions own{
          .max_new = count, .sampling = options.sampling, .stop = options.stop};
      own.sampling.seed += row->id;
      Start(*row, std::move(own), model_.config);
      row->end = std::min(row->end, loop_.parts().capacity + 1);
    }
    return Run([&](const Event& event) {
      Sequence& row = *rows_[event.request];
      history.sequences[row.id].push_back(event.token);
      if (options.on_token && !options.on_token(row.id, event.token)) {
        loop_.batcher().End(row);
      } else if (event.finish == Finish::kLength &&
                 row.end <= row.forced_last) {
        return model_.CheckPositions(row.end);
      }
      return absl::OkStatus();
    });
  }

  // The next call finds out.
  void Cut(size_t, int64_t) override {}

  absl::StatusOr<LastStep> PrepareLastStep(const History& history) override {
    GRAFT_RETURN_IF_ERROR(RunAllButLast(history));
    has_logits_.assign(rows_.size(), false);
    GRAFT_RETURN_IF_ERROR(CatchUp(history));
    return runner_.last_step();
  }

  const DecoderModel& model() const override { return model_; }
  int64_t vocabulary() const override { return loop_.vocabulary(); }
  const StateTable& state() const override { return state_; }
  const std::vector<Remark>& remarks() const override {
    return runner_.remarks();
  }
  const std::vector<Remark>& fusions() const override {
    return runner_.fusions();
  }

  DecoderStats stats() const override {
    const EngineStats stats = loop_.stats();
    return {.capacity = model_.capacity(),
            .vocabulary = vocabulary(),
            .prompt_fused_sites = runner_.prompt_plan().fused_sites(),
            .decode_fused_sites = runner_.decode_plan().fused_sites(),
            .positions = CeilDiv(stats.computed_tokens, std::ssize(rows_)),
            .recordings = stats.recordings};
  }

 private:
  const Type& logits_type() const { return runner_.outputs().type; }

  // The cache keeps what it has of the tokens that stay.
  absl::Status Follow(const History& history) {
    GRAFT_RETURN_IF_ERROR(model_.CheckPositions(Longest(history.sequences)));
    for (const auto& row : rows_) {
      const Tokens& wanted = history.sequences[row->id];
      row->prompt = history.fed[row->id];
      if (row->tokens == wanted) continue;
      loop_.batcher().Rewind(
          *row,
          std::ranges::mismatch(row->tokens, wanted).in2 - wanted.begin());
      row->tokens = wanted;
      has_logits_[row->id] = false;
    }
    return absl::OkStatus();
  }

  void Start(Sequence& row, RequestOptions options,
             const GenerationConfig& config) {
    Configure(row, std::move(options), config);
    loop_.batcher().Rewind(row, std::ssize(row.tokens) - 1);
    row.logits = nullptr;
    row.suspect_until = 0;
  }

  // All sequences then go on in step.
  absl::Status RunAllButLast(const History& history) {
    GRAFT_RETURN_IF_ERROR(Follow(history));
    for (const auto& row : rows_) Start(*row, {.max_new = 0}, {});
    return Run([](const Event&) { return absl::OkStatus(); });
  }

  template <class Hear>
  absl::Status Run(Hear hear) {
    const absl::Cleanup settle = [&] {
      for (const auto& row : rows_) {
        loop_.batcher().End(*row);
        if (loop_.has_queued_step())
          loop_.batcher().Rewind(*row, std::ssize(row->tokens) - 1);
      }
      loop_.DropQueuedStep();
    };
    while (loop_.batcher().HasWork() || loop_.has_queued_step()) {
      GRAFT_ASSIGN_OR_RETURN(const std::vector<Event> events, loop_.Step());
      for (const Event& event : events) GRAFT_RETURN_IF_ERROR(event.error);
      for (const Event& event : events) GRAFT_RETURN_IF_ERROR(hear(event));
    }
    return absl::OkStatus();
  }

  DecoderModel model_;
  const StateTable state_;
  StepLoop loop_;
  const PackedRunner& runner_;
  const Buffer logits_;
  std::vector<std::shared_ptr<Sequence>> rows_;
  std::vector<bool> has_logits_;
};

// Of one token.
int64_t BytesOf(const StateTable& state, const StateForms& forms) {
  int64_t bytes = 0;
  for (const StateTensor& tensor : state) {
    const Shape& shape = tensor.type.shape;
    bytes += tensor.bytes / shape[forms.at(tensor.name).axis].offset();
  }
  return bytes;
}

// Null if the sequences are better off in a dense cache.
absl::StatusOr<std::unique_ptr<BatchState>> OpenPaged(
    const DecoderModel& model, std::shared_ptr<Device> device,
    const DecoderOptions& options) {
  const ArmRequest& arm = options.arm;
  if (options.batch == 1 || options.batch > kMaxRequests ||
      options.batch * model.capacity() > kMaxSymbolValue / 4 ||
      !model.bound.rows().Bounds(model.bound.graph.symbols).Contains(1) ||
      model.bound.Has(StateKind::kRecurrent) || !arm.pins.empty() ||
      !arm.kernel.empty() || !arm.measurements.empty())
    return nullptr;
  EngineOptions wanted = Settled({.arm = arm,
                                  .capacity = model.capacity(),
                                  .max_requests = options.batch,
                                  .prefix_cache = false,
                                  .fusions = options.fusions,
                                  .observer = options.observer},
                                 model, device->info().backend);
  wanted.step_tokens = std::max(
      std::min(wanted.step_tokens, options.batch * options.prompt_chunk),
      options.batch);
  wanted.cache_tokens =
      options.batch *
      (RoundUp(wanted.capacity, wanted.page_tokens) + wanted.page_tokens);
  absl::StatusOr<PackedModel> packed =
      PackedModel::From(model, wanted, device->info(), 0);
  if (absl::IsUnimplemented(packed.status())) return nullptr;
  GRAFT_RETURN_IF_ERROR(packed.status());
  DecoderOptions one = options;
  one.batch = 1;
  GRAFT_ASSIGN_OR_RETURN(
      StepGraph dense,
      MakeStepGraph(model.bound, model.StepFor(one, RowLayout::kEqual)));
  int64_t page_bytes = 0;
  for (size_t group = 0; group < packed->windows.size(); ++group)
    page_bytes += packed->BytesOfEach(group);
  if (packed->limits.requests < options.batch ||
      page_bytes > wanted.page_tokens * BytesOf(dense.state, model.bound.state))
    return nullptr;
  if (model.bound.rows() != 1) {
    GRAFT_ASSIGN_OR_RETURN(
        dense,
        MakeStepGraph(model.bound, model.StepFor(options, RowLayout::kEqual)));
  }
  GRAFT_ASSIGN_OR_RETURN(Buffer logits,
                         AllocateFor(*device, packed->logits, {}));
  GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<Assembly> parts,
                         Assemble(model, *std::move(packed), std::move(device),
                                  wanted, options.prompt_chunk / 2));
  return std::make_unique<PagedBatch>(model, std::move(dense.state),
                                      std::move(parts), std::move(logits));
}

}  // namespace

absl::StatusOr<std::unique_ptr<BatchState>> OpenBatch(
    const DecoderModel& model, std::shared_ptr<Device> device,
    const DecoderOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<BatchState> paged,
                         OpenPaged(model, device, options));
  if (paged != nullptr) return paged;
  return Scheduler::Create(model, std::move(device), options);
}

}  // namespace graft::engine

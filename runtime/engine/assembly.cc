#include "graft/runtime/engine/assembly.h"

#include <algorithm>
#include <ranges>

#include "graft/backends/communicator.h"
#include "graft/ir/support/arithmetic.h"
#include "graft/ir/support/status.h"
#include "graft/runtime/decode/generation_rules.h"
#include "graft/runtime/decode/shard_model.h"
#include "graft/runtime/engine/lane_runner.h"

namespace graft::engine {
namespace {

constexpr int64_t kMaxStepTokens = 65536;
constexpr int64_t kMaxPageTokens = 1024;
// More would only wait longer for their turns.
constexpr int64_t kMostLanes = 8;
// Models of one family pad their vocabularies in different ways.
constexpr int64_t kMostSpareTokens = 1024;
// Of the free memory. Steps hold a few copies of the running states.
constexpr int64_t kStateShare = 16;
constexpr double kGpuCacheShare = 0.85;
constexpr double kCpuCacheShare = 0.25;

absl::Status CheckOptions(const EngineOptions& options) {
  for (const auto& [name, value, allowed] :
       {std::tuple{"capacity", options.capacity, Range{2, kMaxSymbolValue}},
        {"max_requests", options.max_requests, {1, kMaxRequests}},
        {"step_tokens", options.step_tokens, {0, kMaxStepTokens}},
        {"page_tokens", options.page_tokens, {0, kMaxPageTokens}},
        {"cache_tokens", options.cache_tokens, {0, kMaxSymbolValue / 2}},
        {"draft_tokens",
         options.draft_tokens,
         {options.draft != nullptr ? 1 : 0, kMaxDraftTokens}}}) {
    if (!allowed.Contains(value))
      return InvalidArgument("{} {} must be in {}", name, value,
                             allowed.ToString());
  }
  return absl::OkStatus();
}

absl::StatusOr<DecoderModel> Proved(const GenerativeModel& model,
                                    const EngineOptions& options) {
  GRAFT_ASSIGN_OR_RETURN(DecoderModel proved,
                         DecoderModel::From(model, DecoderOptionsFor(options)));
  if (proved.encoder)
    return Unimplemented(
        "an engine takes no model with an encoder; a decoder does");
  return proved;
}

class Assembler {
 public:
  explicit Assembler(Assembly& out) : out_(out), device_(*out.device) {}

  absl::Status Run(DecoderModel model, const std::optional<DecoderModel>& draft,
                   const EngineOptions& options) {
    options_ = options;
    Describe(model);
    GRAFT_ASSIGN_OR_RETURN(const int64_t free, FreeBytesOfEachRank(device_));
    absl::StatusOr<PackedModel> packed =
        PackedModel::From(model, options_, device_.info(), free / kStateShare);
    if (absl::IsUnimplemented(packed.status())) {
      out_.why_unpacked = Message(packed.status());
      GRAFT_RETURN_IF_ERROR(OpenLanes(std::move(model)));
    } else {
      GRAFT_RETURN_IF_ERROR(packed.status());
      GRAFT_RETURN_IF_ERROR(OpenPacked(*std::move(packed)));
    }
    if (draft) GRAFT_RETURN_IF_ERROR(In("draft model", OpenDraft(*draft)));
    return Complete();
  }

  absl::Status Run(const DecoderModel& model, PackedModel packed,
                   const EngineOptions& options, int64_t window_margin) {
    options_ = options;
    margin_ = window_margin;
    Describe(model);
    GRAFT_RETURN_IF_ERROR(OpenPacked(std::move(packed)));
    return Complete();
  }

 private:
  void Describe(const DecoderModel& model) {
    out_.config = model.config;
    out_.capacity = options_.capacity;
    out_.may_overflow = model.may_overflow;
  }

  absl::Status Complete() {
    KeepVocabulary(out_.config, out_.runner->outputs().vocabulary());
    GRAFT_ASSIGN_OR_RETURN(out_.sampler,
                           Sampler::Create(*out_.runner, out_.config, device_));
    return runners_.empty() ? absl::OkStatus() : AllocateCache();
  }

  absl::Status OpenLanes(DecoderModel model) {
    if (options_.fp8_cache || options_.draft_tokens > 0)
      return Unimplemented(
          "{} needs a model whose tokens can be packed, but {}",
          options_.fp8_cache ? "an fp8 cache" : "speculation",
          out_.why_unpacked);
    const int64_t seats = std::min(options_.max_requests, kMostLanes);
    out_.limits = {.requests = seats, .tokens = seats * options_.capacity};
    GRAFT_ASSIGN_OR_RETURN(
        out_.runner, LaneRunner::Create(std::move(model), out_.device,
                                        DecoderOptionsFor(options_), seats));
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<PackedRunner>> Plan(PackedModel model) {
    const BatchLimits& limits = model.limits;
    if (limits.guesses > 0 && limits.pieces_alone)
      return Unimplemented(
          "speculation cannot take a guess back from a recurrent state");
    // The op counts the keys of all requests in 32 bits.
    if (const int64_t rows =
            options_.batch_invariant ? limits.tokens : limits.requests;
        rows * options_.capacity > kMaxSymbolValue)
      return OutOfRange(
          "{} requests with a capacity of {} are above the limit "
          "of {} tokens",
          rows, options_.capacity, kMaxSymbolValue);
    GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<PackedRunner> runner,
                           PackedRunner::Create(std::move(model), device_));
    runners_.push_back(runner.get());
    return runner;
  }

  absl::Status OpenPacked(PackedModel model) {
    out_.limits = model.limits;
    GRAFT_ASSIGN_OR_RETURN(out_.runner, Plan(std::move(model)));
    return absl::OkStatus();
  }

  // After a step whose guesses were all right, it is one token behind.
  absl::Status OpenDraft(const DecoderModel& model) {
    EngineOptions options = options_;
    options.max_requests = out_.limits.requests;
    options.step_tokens = out_.limits.tokens + out_.limits.requests;
    options.draft_tokens = 1;
    options.batch_invariant = false;
    options.arm = options_.arm.policy;
    options.observer = nullptr;
    GRAFT_ASSIGN_OR_RETURN(
        PackedModel packed,
        PackedModel::From(model, options, device_.info(), 0));
    const int64_t own = packed.logits.shape[1].offset();
    const int64_t wanted = out_.runner->outputs().vocabulary();
    if (std::abs(own - wanted) > kMostSpareTokens)
      return InvalidArgument("it has {} tokens, and the model {}", own, wanted);
    if (packed.limits.tokens < options.step_tokens &&
        !packed.limits.pieces_alone)
      return InvalidArgument("it takes steps of {} tokens; lower step_tokens",
                             packed.limits.tokens);
    GRAFT_ASSIGN_OR_RETURN(auto runner, Plan(std::move(packed)));
    out_.draft = std::make_unique<DraftModel>(std::move(runner), device_);
    return out_.draft->Prepare();
  }

  // With so many pages for each group that keeps all keys. One with a window
  // has room for a whole prompt, and for the windows of the running requests
  // and of as many prefixes.
  CacheLayout LayoutFor(int64_t pages) const {
    const int64_t size = options_.page_tokens;
    const BatchLimits& limits = out_.limits;
    CacheLayout layout{
        .page_tokens = size,
        .slots = limits.pieces_alone ? 2 * limits.requests + 2 : 0,
        .shares_prefixes = options_.prefix_cache,
        .margin = margin_};
    for (const PackedRunner* runner : runners_) {
      layout.scratch_pages =
          std::max(layout.scratch_pages, runner->model().ScratchPages());
      for (const int64_t window : runner->model().windows) {
        const int64_t enough =
            CeilDiv(options_.capacity + 2 * limits.tokens, size) +
            (options_.prefix_cache ? 2 : 1) * limits.requests *
                (CeilDiv(window + margin_, size) + 3);
        layout.groups.push_back(
            {window, window == 0 ? pages : std::min(pages, enough)});
      }
    }
    return layout;
  }

  int64_t BytesOf(const CacheLayout& layout) const {
    int64_t bytes = 0;
    auto group = layout.groups.begin();
    for (const PackedRunner* runner : runners_) {
      const PackedModel& model = runner->model();
      bytes +=
          (kScratchSlot + 1 + layout.slots) * model.BytesOfEach(std::nullopt);
      for (size_t i = 0; i < model.windows.size(); ++i)
        bytes += (layout.scratch_pages + group++->pages) * model.BytesOfEach(i);
    }
    return bytes;
  }

  absl::StatusOr<int64_t> PagesThatFit() const {
    const int64_t size = options_.page_tokens;
    if (options_.cache_tokens > 0) return CeilDiv(options_.cache_tokens, size);
    GRAFT_ASSIGN_OR_RETURN(const int64_t free, FreeBytesOfEachRank(device_));
    const double room =
        static_cast<double>(free) * (device_.info().backend == Backend::kCuda
                                         ? kGpuCacheShare
                                         : kCpuCacheShare);
    const int64_t most =
        std::min(out_.limits.requests * (CeilDiv(options_.capacity, size) + 1),
                 kMaxSymbolValue / 2 / size);
    const auto counts = std::views::iota(2, static_cast<int>(most + 1));
    return 1 + (std::ranges::partition_point(
                    counts,
                    [&](int64_t pages) {
                      return static_cast<double>(BytesOf(LayoutFor(pages))) <=
                             room;
                    }) -
                counts.begin());
  }

  absl::Status AllocateCache() {
    GRAFT_ASSIGN_OR_RETURN(const int64_t pages, PagesThatFit());
    out_.layout = LayoutFor(pages);
    if (!out_.layout.groups.empty())
      out_.capacity = std::min(out_.capacity, pages * options_.page_tokens);
    size_t group = 0;
    for (PackedRunner* runner : runners_) {
      GRAFT_RETURN_IF_ERROR(runner->AllocateCache(out_.layout, group));
      group += runner->model().windows.size();
    }
    return absl::OkStatus();
  }

  Assembly& out_;
  Device& device_;
  EngineOptions options_;
  int64_t margin_ = 0;
  std::vector<PackedRunner*> runners_;  // The model's, then the draft's.
};

}  // namespace

absl::StatusOr<Models> PrepareModels(const GenerativeModel& model,
                                     const Device& device,
                                     const EngineOptions& options) {
  GRAFT_RETURN_IF_ERROR(CheckOptions(options));
  const Backend backend = device.info().backend;
  if (options.batch_invariant && backend == Backend::kCuda &&
      PlaceOf(device).ranks > 2)
    return Unimplemented(
        "batch invariance takes at most 2 GPUs: among more, NCCL adds in an "
        "order that follows the batch");
  GRAFT_ASSIGN_OR_RETURN(DecoderModel proved, Proved(model, options));
  Models models{.options = Settled(options, proved, backend)};
  if (options.draft != nullptr) {
    GRAFT_ASSIGN_OR_RETURN(
        models.draft,
        In("draft model", Proved(*options.draft, models.options)));
    models.options = Settled(models.options, *models.draft, backend);
    GRAFT_RETURN_IF_ERROR(
        ReadWeights(*models.draft, options.draft->files.get()));
  }
  GRAFT_ASSIGN_OR_RETURN(
      models.ranks, ModelsFor(std::move(proved), model.files.get(),
                              DecoderOptionsFor(models.options), device, true));
  return models;
}

absl::StatusOr<std::unique_ptr<Assembly>> Assemble(
    const Models& models, size_t local, std::shared_ptr<Device> device) {
  EngineOptions options = models.options;
  if (local > 0) options.observer = nullptr;
  auto assembly = std::make_unique<Assembly>(Assembly{std::move(device)});
  GRAFT_RETURN_IF_ERROR(
      Assembler(*assembly).Run(models.ranks[local], models.draft, options));
  return assembly;
}

absl::StatusOr<std::unique_ptr<Assembly>> Assemble(
    const DecoderModel& model, PackedModel packed,
    std::shared_ptr<Device> device, const EngineOptions& options,
    int64_t window_margin) {
  auto assembly = std::make_unique<Assembly>(Assembly{std::move(device)});
  GRAFT_RETURN_IF_ERROR(Assembler(*assembly).Run(model, std::move(packed),
                                                 options, window_margin));
  return assembly;
}

}  // namespace graft::engine

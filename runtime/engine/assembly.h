// Makes the parts of an engine for a model, and sizes its cache.
#pragma once

#include "graft/runtime/engine/drafts.h"

namespace graft::engine {

inline constexpr int64_t kMaxRequests = 4096;

// Its parts refer to each other, so it stays where it is made.
struct Assembly {
  std::shared_ptr<Device> device;
  GenerationConfig config;
  int64_t capacity = 0;
  bool may_overflow = false;
  std::string why_unpacked;
  std::unique_ptr<Runner> runner;
  std::unique_ptr<Sampler> sampler;
  std::unique_ptr<DraftModel> draft;  // Null without one.
  BatchLimits limits;
  CacheLayout layout;
};

struct Models {
  std::vector<DecoderModel> ranks;    // Those of this process.
  std::optional<DecoderModel> draft;  // Each rank runs all of it.
  EngineOptions options;              // Settled.
};

absl::StatusOr<Models> PrepareModels(const GenerativeModel& model,
                                     const Device& device,
                                     const EngineOptions& options);

absl::StatusOr<std::unique_ptr<Assembly>> Assemble(
    const Models& models, size_t local, std::shared_ptr<Device> device);

// For a model that has been packed. The options are settled, and have no draft.
absl::StatusOr<std::unique_ptr<Assembly>> Assemble(
    const DecoderModel& model, PackedModel packed,
    std::shared_ptr<Device> device, const EngineOptions& options,
    int64_t window_margin);

}  // namespace graft::engine

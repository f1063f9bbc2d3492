// Runs all pieces of a step in one launch of a packed graph.
#pragma once

#include "graft/runtime/decode/batch_state.h"
#include "graft/runtime/engine/packed_model.h"
#include "graft/runtime/engine/runner.h"

namespace graft::engine {

class PackedRunner : public Runner {
 public:
  // Makes the plans. The device must outlive it.
  static absl::StatusOr<std::unique_ptr<PackedRunner>> Create(PackedModel model,
                                                              Device& device);

  const PackedModel& model() const { return model_; }
  // Before the first launch. Its groups are the layout's from `first_group` on.
  absl::Status AllocateCache(const CacheLayout& layout, size_t first_group);

  absl::Status Launch(Batch& batch) override;
  absl::Status Wait() override;
  const StepOutputs& outputs() const override { return outputs_; }
  bool picks() const override { return true; }
  const std::vector<Remark>& remarks() const override { return model_.remarks; }
  const std::vector<Remark>& fusions() const override {
    return decode_plan().fusions();
  }
  void Report(EngineStats& stats) const override;

  // Of the plan for the most single tokens, and of that for the most of all.
  const Plan& decode_plan() const;
  const Plan& prompt_plan() const { return *plans_.back().plan; }
  // After a launch.
  LastStep last_step() const { return {last_, sizes_, kFirstPoolBuffer}; }

 private:
  struct BucketPlan {
    const PackedStep* step;
    const Bucket* bucket;
    std::unique_ptr<Plan> plan;
    bool queued = false;  // Since the last Wait.
  };

  PackedRunner(PackedModel model, Device& device)
      : model_(std::move(model)), device_(device), courier_(device) {}

  absl::Status MakePlans();
  void SetSizes(const BucketPlan& chosen, const Batch& batch, int64_t tokens);

  PackedModel model_;
  Device& device_;
  Courier courier_;
  StepOutputs outputs_;
  std::vector<BucketPlan> plans_;
  std::vector<Buffer> pools_;
  int64_t cache_bytes_ = 0;
  size_t first_group_ = 0;
  SymbolValues sizes_;
  Plan* last_ = nullptr;
};

}  // namespace graft::engine

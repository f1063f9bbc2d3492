// The plan of one stage, made again when its sizes outgrow it.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "graft/runtime/bound_layout.h"
#include "graft/runtime/plan.h"
#include "graft/runtime/session.h"

namespace graft {

// A tensor on a device: dense in a buffer that only grows, or else a caller's.
struct Slot {
  DType dtype = DType::kF32;
  Extents shape;
  Buffer buffer;
  int64_t capacity = 0;  // In bytes.

  // Of a caller's tensor. An output's address comes from `provide`.
  void* bound = nullptr;
  BoundLayout layout;
  std::function<absl::StatusOr<void*>(const Slot&)> provide;

  void* address() const { return bound != nullptr ? bound : buffer.get(); }
  const void* first() const { return layout.FirstOf(address(), dtype); }
  int64_t bytes() const { return Product(shape) * SizeOf(dtype); }
  // Keeps the first `kept` bytes.
  absl::Status Reserve(Device& device, int64_t wanted, int64_t kept = 0);
  // Room for the type at the largest sizes in `ranges`.
  absl::Status Reserve(Device& device, const Type& type,
                       const SymbolRanges& ranges);
  // These two read a dense tensor, or one element.
  absl::Status Assign(Device& device, const Slot& other);
  absl::StatusOr<Tensor> Read(Device& device) const;
};

using Slots = std::vector<std::shared_ptr<Slot>>;

Slots NewSlots(std::span<const Type> types);

class StagePlan;

// What the stages of one session share.
struct StageContext {
  Device& device;
  // The passes for a stage, with its symbols in these ranges.
  std::function<absl::StatusOr<Specialised>(const Graph&, const SymbolRanges&)>
      specialise;
  SymbolRanges symbols;
  // Those that are planned for their whole range. Any other is planned for the
  // values that it has had.
  std::set<std::string> bounded;
  StageObserver observer;

  std::vector<const StagePlan*> stages;
  std::vector<Plan*> queued;  // Launched, and not waited for.
  // Those that a caller has captured, and may replay at any time.
  std::set<std::shared_ptr<Plan>> captured;
  int64_t plannings = 0;
  int64_t draws = 0;

  // Reports the first fault of the queued plans.
  absl::Status Wait();
  int64_t NextDraw() { return draws++ % (kMaxSymbolValue + 1); }
};

class StagePlan {
 public:
  StagePlan(StageContext& context, Graph graph, Slots inputs, Slots outputs);
  StagePlan(const StagePlan&) = delete;
  StagePlan& operator=(const StagePlan&) = delete;

  // Plans, unless there is a plan for these sizes and the inputs' layouts, and
  // makes room for the outputs that are not a caller's.
  absl::Status Prepare(const SymbolValues& sizes);
  // The outputs have their shapes on return, though the work is only queued.
  absl::Status Launch(const SymbolValues& sizes);

  // Null before the first.
  const Plan* plan() const { return plan_.get(); }
  // Of its arena and its slots.
  int64_t bytes() const;

 private:
  bool IsPlannedFor(const SymbolValues& sizes) const;
  SymbolRanges RangesFor(const SymbolValues& sizes, bool with_room) const;
  absl::Status Replan(const SymbolRanges& ranges);
  absl::Status ReserveOutputs();
  absl::Status PlaceOutputs(const SymbolValues& sizes);
  absl::Status Show(const SymbolValues& sizes);
  absl::Status CheckOverflow();

  StageContext& context_;
  Graph graph_;
  Slots slots_;  // The inputs, the outputs, then any that the passes add.
  size_t input_count_;
  std::set<std::string> growing_;  // The symbols whose planned ranges may.
  SymbolRanges ranges_;
  std::vector<BoundLayout> layouts_;  // Of the inputs, as planned.
  std::vector<int64_t> output_bytes_;
  std::vector<void*> addresses_;  // Of all slots, as the plan has them.
  std::vector<std::string> added_results_;
  OverflowWatch overflow_;
  std::shared_ptr<Plan> plan_;
  bool shown_ = false;
};

}  // namespace graft

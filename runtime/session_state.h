// What a Session holds, and how tensors get into it.
#pragma once

#include "graft/passes/shard.h"
#include "graft/runtime/region_plan.h"

namespace graft {

struct Session::State {
  State(std::shared_ptr<Device> own, Graph model)
      : device(std::move(own)), graph(std::move(model)), context{*device} {}

  // The options have a seed.
  static absl::StatusOr<std::unique_ptr<State>> Create(
      Graph graph, std::shared_ptr<Device> device,
      const SessionOptions& options);

  // Once the context says how to specialise.
  absl::Status Open(bool no_copies);
  // The graph's sizes, for inputs of these shapes.
  absl::StatusOr<SymbolValues> SizesFor(const TensorMap& given) const;
  absl::Status CopyInput(size_t index, const Tensor& given);
  // Adds the symbols of its strides to `sizes`.
  absl::Status BindInput(size_t index, const TensorRef& given,
                         SymbolValues& sizes);
  // Queues `times` runs.
  absl::Status Queue(const SymbolValues& sizes, int times = 1);
  // Waits for them. A fault comes before what it has led to.
  absl::Status Finish(const absl::Status& queued);
  absl::StatusOr<TensorMap> Run(const TensorMap& given);
  absl::Status Launch(const LaunchArguments& arguments);

  std::shared_ptr<Device> device;
  Graph graph;  // Its symbols' ranges are the planned ones.
  std::vector<Value> parameters = graph.body.parameters();
  StageContext context;
  Slots inputs;
  Slots outputs;
  std::unique_ptr<RegionPlan> plan;
  std::vector<Remark> remarks;
  std::vector<Remark> fusions;
  int fused_sites = 0;
  uint64_t seed = 0;
  std::shared_ptr<TensorParts> shards;     // Null on one device.
  std::optional<SymbolValues> last_sizes;  // Of a Run that succeeded.

 private:
  void Summarise();
  absl::StatusOr<SymbolValues> SizesFor(const LaunchArguments& arguments);
  absl::Status CheckCapturable(const LaunchArguments& arguments) const;

  int64_t summarised_ = 0;  // The plannings that the remarks reflect.
  // Of the last launch.
  std::vector<Extents> launched_shapes_;
  std::optional<SymbolValues> launched_sizes_;
};

}  // namespace graft

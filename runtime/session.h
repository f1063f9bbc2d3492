// Runs a graph on a device.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graft/backends/fusion.h"
#include "graft/backends/tensor_ref.h"
#include "graft/passes/pipeline.h"
#include "graft/runtime/devices.h"

namespace graft {

// The values that these inputs give the graph's symbols. An error names the
// input that is missing or does not fit. Tensors of other names are ignored.
absl::StatusOr<SymbolValues> BindSizes(const Graph& graph,
                                       const TensorMap& inputs);

// Sees a straight part of a graph before it first runs, with what it is given.
using StageObserver = std::function<absl::Status(
    const Graph& stage, const TensorMap& inputs, const SymbolValues& sizes)>;

class InputFiles;
class Session;

struct SessionOptions {
  ArmRequest arm;
  // Memory is planned for the largest sizes, so bound each symbol of an input.
  // One that comes from data may be bounded too.
  SymbolRanges bounds;
  Fusions fusions = AllFusions();
  PassObserver observer;
  StageObserver stage_observer;
  // For random ops. Without one, each session draws other numbers.
  std::optional<uint64_t> seed;
  // For a session that is only launched. It has no memory for inputs and
  // outputs, and plans at the first launch, when it knows their strides.
  bool no_copies = false;
  // On several ranks: a session of the same model, whose shards of the weights
  // this one uses too.
  const Session* beside = nullptr;
  // Those that still hold the graph's weights. The session reads what its own
  // ranks need, and fails if they have changed.
  std::shared_ptr<const InputFiles> files;
};

// The caller's own tensors, and where the work goes.
struct LaunchArguments {
  // In the device's memory, with any strides. They are read where they lie.
  std::map<std::string, TensorRef> inputs;
  TensorMap host_inputs;  // These are copied, as for Run.
  // Gives dense memory of the device for the output of that number, at a
  // multiple of kBoundAlignment. It must overlap no input.
  std::function<absl::StatusOr<void*>(size_t output, DType, const Extents&)>
      allocate;
  Stream stream;
  // A launch waits for the stream only if the graph has an index that could be
  // bad, and not even then with this or in a capture. Wait then reports it.
  bool asynchronous = false;

  // All the inputs, as tensors that are not to be read.
  TensorMap Outlines() const;
};

// Creating one optimises, compiles and allocates; running it at any sizes
// within the bounds does none of these. Only a graph with control ops plans
// each stage when it first runs, and again when a size from data outgrows the
// plan.
class Session {
 public:
  static absl::StatusOr<Session> Create(Graph graph,
                                        const std::shared_ptr<Device>& device,
                                        const SessionOptions& options = {});
  // With the bounds set to exactly the sizes of `inputs`. In a model from ONNX,
  // an axis that is 1 there stretches.
  static absl::StatusOr<Session> CreateFor(
      Graph graph, const TensorMap& inputs,
      const std::shared_ptr<Device>& device, const ArmRequest& arm = {},
      const Fusions& fusions = AllFusions(),
      const PassObserver& observer = nullptr);
  static absl::StatusOr<Session> CreateFor(
      Graph graph, const TensorMap& inputs,
      const std::shared_ptr<Device>& device, SessionOptions options);
  // For a graph that has been through the passes for this device.
  static absl::StatusOr<Session> CreateAsIs(const Specialised& planned,
                                            std::shared_ptr<Device> device);

  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  // An integer or boolean input may come in another such type if its values
  // survive the conversion. A graph that ConvertPrecision narrowed to f16 fails
  // if it overflows. The session stays usable after an error.
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs);

  // As Run, without copies. On a GPU, a launch whose sizes and addresses have
  // come before is one replay of a CUDA graph. The stream may be in capture if
  // the same shapes and strides have been launched outside one, there is no
  // host input, and the graph has neither control ops nor f16 checks.
  absl::Status Launch(const LaunchArguments& arguments);
  absl::Status Wait();
  // If so, it must live as long as those captures are replayed.
  bool was_captured() const;

  // Repeats the last Run, which must have succeeded, for some milliseconds.
  // Returns its best time in microseconds, without copies to or from the
  // device.
  absl::StatusOr<double> TimeLastRun();

  // How often its runs and their loops have drawn. A session that takes over
  // from another goes on from there, so as not to repeat its random numbers.
  int64_t draws() const;
  void set_draws(int64_t count);

  // Those of attention, and those of the other fusions.
  const std::vector<Remark>& remarks() const;
  const std::vector<Remark>& fusions() const;
  // How many attention sites run arm 1, in the stages that have been planned.
  int fused_sites() const;
  // The device memory of those stages, without the weights.
  int64_t planned_bytes() const;

 private:
  struct State;
  explicit Session(std::unique_ptr<Ranked<State>> state);

  std::unique_ptr<Ranked<State>> state_;
};

}  // namespace graft

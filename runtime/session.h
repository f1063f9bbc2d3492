// Runs a graph on a device.
#pragma once

#include <memory>
#include <vector>

#include "graft/backends/fusion.h"
#include "graft/passes/fuse_attention.h"
#include "graft/runtime/devices.h"

namespace graft {

// The values that these inputs give the graph's symbols. An error names the
// input that is missing or does not fit. Tensors of other names are ignored.
absl::StatusOr<SymbolValues> BindSizes(const Graph& graph,
                                       const TensorMap& inputs);

struct SessionOptions {
  ArmRequest arm;
  // Memory is planned for the largest sizes, so bound each symbol.
  SymbolRanges bounds;
  Fusions fusions = AllFusions();
};

// Creating one optimises, compiles and allocates; running it at any sizes
// within the bounds does none of these.
class Session {
 public:
  static absl::StatusOr<Session> Create(Graph graph,
                                        std::shared_ptr<Device> device,
                                        const SessionOptions& options = {});
  // With the bounds set to exactly the sizes of `inputs`.
  static absl::StatusOr<Session> CreateFor(
      Graph graph, const TensorMap& inputs, std::shared_ptr<Device> device,
      const ArmRequest& arm = {}, const Fusions& fusions = AllFusions());

  Session(Session&&) noexcept;
  Session& operator=(Session&&) noexcept;
  ~Session();

  // An integer or boolean input may come in another such type if its values
  // survive the conversion. The session stays usable after an error.
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs);

  // Repeats the last Run, which must have succeeded, for some milliseconds.
  // Returns its best time in microseconds, without copies to or from the
  // device.
  absl::StatusOr<double> TimeLastRun();

  const std::vector<Remark>& remarks() const;
  // How many sites run arm 1.
  int fused_sites() const;

 private:
  struct State;
  explicit Session(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace graft

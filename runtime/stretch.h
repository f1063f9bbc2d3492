// In ONNX an axis that is 1 at run time stretches, and axes of one name may
// differ. A graph has one size for all such axes, so for inputs like these the
// model is imported again.
#pragma once

#include <list>
#include <memory>

#include "graft/ir/origin.h"
#include "graft/ir/size_checks.h"

namespace graft {

// A model, and the latest few graphs that were made of it for other inputs.
class Stretcher {
 public:
  explicit Stretcher(Graph model);

  const Graph& model() const { return *model_.graph; }
  const std::shared_ptr<const Graph>& shared_model() const {
    return model_.graph;
  }

  // The first that the inputs fit of: the model; the model with the constant 1
  // for their axes of 1; and the model with exactly their shapes. If there is
  // none, the model, which then gives the error.
  absl::StatusOr<std::shared_ptr<const Graph>> For(const TensorMap& inputs);

 private:
  struct Version {
    explicit Version(Graph made);

    bool Takes(const TensorMap& inputs) const;

    std::shared_ptr<const Graph> graph;
    std::vector<SizeCheck> checks;
    // Sizes that a region of a control op takes to be equal.
    std::vector<std::pair<Dim, Dim>> joined;
  };

  // Null if the model makes no sense with these shapes.
  const Version* VersionFor(const InputShapes& shapes);

  Version model_;
  // The latest first.
  std::list<std::pair<InputShapes, std::optional<Version>>> others_;
};

// Stretcher::For, once.
absl::StatusOr<Graph> Stretched(Graph model, const TensorMap& inputs);

// BindSizes, with `advice` after an error that stretching might avoid.
absl::StatusOr<SymbolValues> BindOrAdvise(const Graph& graph,
                                          const TensorMap& inputs,
                                          std::string_view advice);

}  // namespace graft

// What it takes to import a model again, with other shapes for its inputs. It
// shares the graph's weights, and needs no file.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "graft/ir/graph.h"

namespace graft {

// By the input's name. Each extent is a constant or one symbol.
using InputShapes = std::map<std::string, Shape>;

class Origin {
 public:
  // It is given `tensors`.
  using Import = std::function<absl::StatusOr<Graph>(
      const InputShapes&, const std::vector<Tensor>&)>;

  InputShapes declared;
  std::vector<Tensor> tensors;
  Import import;

  // Makes a copy of this the origin of the graph as it is now.
  void AttachTo(Graph& graph) const;
  // Null if the graph has none, or has been edited since.
  static const Origin* Of(const Graph& graph);

 private:
  size_t fingerprint_ = 0;
};

// Calls `visit` on each constant of the region and of those within it.
void ForEachConstant(const Region& region,
                     const std::function<void(const Tensor&)>& visit);

}  // namespace graft

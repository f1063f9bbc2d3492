// The ranks' parts of constants, which are read when they are first looked at.
#pragma once

#include <memory>

#include "graft/ir/tensor.h"
#include "graft/passes/sharding/cut.h"

namespace graft {

class TensorParts {
 public:
  // Asking again gives the same tensor.
  Tensor Of(const Tensor& whole, const sharding::Cut& cut, int rank);

 private:
  class Source;

  std::map<std::tuple<const void*, DType, Extents>, std::shared_ptr<Source>>
      sources_;
  std::map<const Source*, std::vector<Tensor>> parts_;
};

}  // namespace graft

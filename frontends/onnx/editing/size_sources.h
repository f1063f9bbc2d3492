// Where the nodes of an ONNX graph can get the IR's symbolic sizes from.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graft/ir/type.h"

namespace graft::onnx {

struct SizeSource {
  static constexpr int kElement = -1;

  std::string value;
  int axis = kElement;  // Its extent on this axis, or its one element.
  Dim size;

  // Stands for it in an expression.
  std::string symbol() const;
};

class SizeSources {
 public:
  // Earlier ones are preferred.
  void AddExtents(const std::string& value, const Shape& shape);
  void Add(SizeSource source);

  // `size` in the symbols of the sources, if it follows from them.
  std::optional<Dim> Express(const Dim& size) const;
  const SizeSource& Find(const std::string& symbol) const;

 private:
  std::optional<Dim> Match(const Dim& size) const;
  std::optional<Dim> ByAtoms(const Dim& size, int depth) const;
  std::optional<Dim> Express(const Dim& size, int depth) const;

  std::vector<SizeSource> sources_;
};

}  // namespace graft::onnx

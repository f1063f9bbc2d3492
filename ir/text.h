// The text form of a graph, as stored in `.gir` files.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "graft/ir/graph.h"

namespace graft {

inline constexpr int kTextVersion = 1;

// Keeps constants outside the text, and returns the name of the place.
using WeightStore = std::function<std::string(const TensorMap& weights)>;

// With a store, constants of more than 64 elements go there and the text refers
// to them by name. Without, every constant is written out.
std::string Print(const Graph& graph, const WeightStore& store = nullptr);

struct ParseOptions {
  // Opens error messages: `model.gir:3:8: ...`.
  std::string source_name = "<text>";
  // Fetches what a WeightStore kept under this name.
  std::function<absl::StatusOr<TensorMap>(const std::string& name)>
      open_weights;
};

// The result is verified. The version line is optional here.
absl::StatusOr<Graph> Parse(std::string_view text,
                            const ParseOptions& options = {});

}  // namespace graft

// The nodes of one site, as a model of their own.
//
// ONNX Runtime gives each node to one provider, and each claim only what its
// nodes read. So a mask that several sites share comes as a tensor, and so does
// the shape arithmetic that they share. The model works out such sizes again
// from the shapes of its inputs, so that the site is still recognised.
#pragma once

#include "graft/frontends/onnx/parsed_model.h"
#include "graft/frontends/onnx/protos.h"
#include "graft/ir/tensor_ref.h"
#include "graft/runtime/onnx/placed_sites.h"
#include "graft/runtime/provider/shared_mask.h"

namespace graft::onnx {

// Of a dense tensor in host memory, where they lie.
Tensor ElementsOf(const TensorRef& input);

class Claim {
 public:
  using Inputs = std::map<std::string, TensorRef>;

  // `maps` are the model's, and `constants` its initializers. An error says why
  // the site is left to ONNX Runtime.
  static absl::StatusOr<Claim> Of(const pb::ModelProto& model,
                                  const ModelMap& maps,
                                  const TensorMap& constants,
                                  const PlacedSite& site);

  // Which graph some inputs need. Those with the same key can share it.
  struct Variant {
    std::string key;
    // They are not as the whole model let expect, so it is for exactly them.
    bool exact = false;
    std::optional<CompactMask> mask;
  };

  bool Gives(const std::string& output) const {
    return graph_.FindResult(output).valid();
  }
  // It may add an input, which lives as long as the variant.
  Variant Choose(Inputs& inputs) const;
  absl::StatusOr<Graph> GraphFor(const Variant& variant,
                                 const Inputs& inputs) const;

 private:
  void Copy(const GraphMap& map, const PlacedSite& site,
            const TensorMap& constants);
  void Presume(const GraphMap& map, const PlacedSite& site);
  void FindSharedMask(const PlacedSite& site);
  bool Expects(const Inputs& inputs) const;
  absl::StatusOr<Graph> Import(pb::ModelProto model,
                               const std::map<std::string, Type>& inputs,
                               const TensorMap& values) const;
  absl::StatusOr<Graph> ImportExactly(const Inputs& inputs) const;
  absl::StatusOr<Graph> ImportWith(const CompactMask& mask) const;

  pb::ModelProto model_;      // Without inputs and initializers.
  pb::ModelProto presuming_;  // The same, after nodes for `presumed_`.
  TensorMap constants_;
  std::map<std::string, Type> inputs_;
  // Inputs whose elements are in the symbols of `sources_`.
  std::map<std::string, KnownTensor> presumed_;
  SizeSources sources_;
  std::optional<SharedMask> mask_;
  std::string kept_;  // The input that stands in for it.
  Graph graph_;
};

}  // namespace graft::onnx

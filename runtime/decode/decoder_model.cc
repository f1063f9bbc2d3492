#include "graft/runtime/decode/decoder_model.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"

namespace graft {

absl::StatusOr<DecoderModel> DecoderModel::From(const Graph& graph,
                                                const DecoderOptions& options) {
  DecoderModel model;
  GRAFT_ASSIGN_OR_RETURN(model.bound, BindDecoder(graph, options.capacity));
  const Type& ids = graph.body.type(graph.FindParameter(kInputIds));
  if (!ids.shape[0].Bounds(graph.symbols).Contains(options.batch)) {
    return InvalidArgument("{} is {}, which does not take a batch of {}",
                           kInputIds, ids.ToString(), options.batch);
  }
  GRAFT_ASSIGN_OR_RETURN(model.invariance, ProveInvariance(model.bound));
  return model;
}

bool DecoderModel::IsSteady(const Range& lengths) const {
  return !invariance.parts &&
         std::ranges::all_of(invariance.length_uses, [&](const LengthUse& use) {
           return use.IsSteady(lengths);
         });
}

bool DecoderModel::Switches(const Range& lengths) const {
  return std::ranges::any_of(invariance.length_uses, [&](const LengthUse& use) {
    return use.IsSwitch() && !use.IsSteady(lengths);
  });
}

absl::Status DecoderModel::CheckPositions(int64_t length) const {
  if (!invariance.positions || length <= *invariance.positions)
    return absl::OkStatus();
  return OutOfRange("the model has {} positions, and cannot read {} tokens",
                    *invariance.positions, length);
}

absl::Status DecoderModel::BadLogits(size_t sequence, size_t length) const {
  return InvalidArgument(
      "after {} tokens of sequence {}, {}", length, sequence,
      bound.ComputesInF16()
          ? "the logits are not finite: the model overflows f16, whose "
            "greatest value is 65504; run it in bf16 or f32"
          : "every logit is NaN or -inf");
}

}  // namespace graft

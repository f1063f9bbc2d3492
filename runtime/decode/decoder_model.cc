#include "graft/runtime/decode/decoder_model.h"

#include <algorithm>
#include <bit>

#include "graft/ir/decoder_names.h"
#include "graft/ir/opaque_ops.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/linking.h"
#include "graft/runtime/decode/generation_rules.h"

namespace graft {
namespace {

// Most texts then share one set of plans.
constexpr uint64_t kLeastRequestSize = 128;

absl::StatusOr<BoundDecoder> BindPart(const Graph& graph,
                                      const LinkedModel& linked,
                                      int64_t capacity, int64_t batch) {
  std::set<std::string> encoded;
  if (const std::optional<Graph>& encoder = linked.encoder)
    encoded.insert(encoder->result_names.begin(), encoder->result_names.end());
  GRAFT_ASSIGN_OR_RETURN(BoundDecoder bound,
                         BindDecoder(graph, capacity, encoded));
  const Type& ids = graph.body.type(graph.FindParameter(kInputIds));
  const bool runs_apart = ids.shape[0] == 1 && !linked.encoder;
  if (!runs_apart && !ids.shape[0].Bounds(graph.symbols).Contains(batch)) {
    return InvalidArgument("{} is {}, which does not take a batch of {}",
                           kInputIds, ids.ToString(), batch);
  }
  return bound;
}

// Beside a graph for the first call, the other was often traced for one new
// token, and has no causal mask. It gets more only if that is proved harmless.
absl::StatusOr<Invariance> ProveBoth(BoundDecoder& first, BoundDecoder& later) {
  GRAFT_ASSIGN_OR_RETURN(const Invariance opening, ProveInvariance(first));
  BoundDecoder tried = later;
  GRAFT_ASSIGN_OR_RETURN(Invariance proved, ProveInvariance(tried));
  if (opening.parts || proved.parts) {
    GRAFT_RETURN_IF_ERROR(later.TakeOneToken());
    GRAFT_ASSIGN_OR_RETURN(proved, ProveInvariance(later));
  } else {
    later = std::move(tried);
  }
  if (opening.rows) proved.rows = opening.rows;
  if (opening.padding) proved.padding = opening.padding;
  if (opening.straight) proved.straight = opening.straight;
  proved.parts = opening.parts;
  if (!proved.positions) proved.positions = opening.positions;
  return proved;
}

}  // namespace

absl::StatusOr<DecoderModel> DecoderModel::From(const GenerativeModel& given,
                                                const DecoderOptions& options) {
  GRAFT_RETURN_IF_ERROR(
      CheckSupported({&given.decoder, given.first ? &*given.first : nullptr,
                      given.encoder ? &*given.encoder : nullptr}));
  GRAFT_ASSIGN_OR_RETURN(
      const LinkedModel linked,
      LinkModel({given.decoder, given.first, given.encoder}));
  DecoderModel model{.encoder = linked.encoder, .config = given.config};
  GRAFT_ASSIGN_OR_RETURN(
      model.bound,
      BindPart(linked.decoder, linked, options.capacity, options.batch));
  model.may_overflow = ComputesInF16(linked.decoder) ||
                       (linked.encoder && ComputesInF16(*linked.encoder));
  if (!linked.first || model.bound.state.empty()) {
    GRAFT_ASSIGN_OR_RETURN(model.invariance, ProveInvariance(model.bound));
    return model;
  }
  GRAFT_ASSIGN_OR_RETURN(
      BoundDecoder first,
      BindPart(*linked.first, linked, model.capacity(), options.batch));
  first.opens = true;
  GRAFT_ASSIGN_OR_RETURN(model.invariance, ProveBoth(first, model.bound));
  model.first = std::move(first);
  return model;
}

DecoderModel DecoderModel::SizedFor(const SymbolValues& sizes) const {
  DecoderModel sized = *this;
  for (const auto& [name, size] : sizes) {
    Range range = Dim::Symbol(name).Bounds(encoder->symbols);
    const uint64_t room =
        std::max(std::bit_ceil(static_cast<uint64_t>(size)), kLeastRequestSize);
    range = {std::clamp<int64_t>(1, range.min, size),
             std::min(range.max, static_cast<int64_t>(room))};
    sized.encoder->symbols[name] = range;
    sized.bound.graph.symbols[name] = range;
    if (sized.first) sized.first->graph.symbols[name] = range;
  }
  return sized;
}

StepOptions DecoderModel::StepFor(const DecoderOptions& options,
                                  RowLayout rows) const {
  StepOptions step{options.batch, rows, may_overflow,
                   !BarsAfter(config, 0).empty()};
  step.keys = keys;
  // A call that takes a whole prompt needs room for it, and arm 0 reads all.
  if (!invariance.parts && !first &&
      options.arm.policy != ArmPolicy::kDecomposed)
    step.windows = {capacity() - options.prompt_chunk - 1,
                    options.prompt_chunk};
  if (encoder) {
    for (const std::string& name : encoder->result_names)
      step.encoded[name] = encoder->body.type(encoder->FindResult(name));
  }
  return step;
}

bool DecoderModel::Takes(const SymbolValues& sizes) const {
  return Fits(sizes, encoder->symbols);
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

absl::Status BadLogits(int64_t sequence, size_t length, bool may_overflow) {
  return InvalidArgument(
      "after {} tokens of sequence {}, {}", length, sequence,
      may_overflow
          ? "the logits are not finite: the model overflows f16, whose "
            "greatest value is 65504; run it in bf16 or f32"
          : "every logit is NaN or -inf");
}

}  // namespace graft

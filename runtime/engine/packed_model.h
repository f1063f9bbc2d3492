// The graphs of a model whose tokens are packed, each with the sizes of the
// steps that it serves.
#pragma once

#include "graft/passes/decoder/pack_tokens.h"
#include "graft/runtime/decode/decoder_model.h"
#include "graft/runtime/engine/batcher.h"
#include "graft/runtime/engine/parcel.h"

namespace graft::engine {

// The steps of one plan.
struct Bucket {
  Phase phase;
  int64_t granule = 1;  // Tokens are padded to a multiple of this.

  int64_t most_tokens() const { return phase.ranges.at(kNewSymbol).max; }
};

struct PackedStep {
  PackOptions options;
  PlacedGraph placed;  // It has been through `pipeline.Optimise`.
  Pipeline pipeline;
  std::vector<Bucket> buckets;  // From the smallest on.

  // Padding is cut into requests of so many tokens, each on a page of its own.
  int64_t padding_tokens() const;
};

struct PackedModel {
  // A batch takes the first step and bucket that hold it.
  std::vector<PackedStep> steps;
  std::vector<int64_t> windows;
  std::vector<Pool> pools;
  std::vector<Remark> remarks;
  BatchLimits limits;
  Type logits;  // For the most rows.

  // `options` have no default left to choose. The states of the requests that
  // run take no more than `state_bytes`. An error says why the model's tokens
  // cannot be packed.
  static absl::StatusOr<PackedModel> From(const DecoderModel& model,
                                          const EngineOptions& options,
                                          const DeviceInfo& device,
                                          int64_t state_bytes);

  int64_t ScratchPages() const;
  // Of a page of that group, or of a slot.
  int64_t BytesOfEach(std::optional<size_t> group) const;
};

// What the engine asks of a DecoderModel.
DecoderOptions DecoderOptionsFor(const EngineOptions& options);

// `options`, with the model's limits and the device's defaults.
EngineOptions Settled(EngineOptions options, const DecoderModel& model,
                      Backend backend);

}  // namespace graft::engine

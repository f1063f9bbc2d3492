// The greedy decode loop, for one sequence.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "graft/passes/fuse_attention.h"
#include "graft/runtime/devices.h"

namespace graft {

struct DecoderOptions {
  ArmRequest arm;
  // Tokens that the KV cache holds. A cache of fixed size overrides it.
  int64_t capacity = 2048;
  // Longer prompts are fed in parts of this many tokens, to bound memory.
  int64_t prompt_chunk = 512;
};

struct DecoderStats {
  int64_t capacity = 0;
  // Sites that run arm 1.
  int prompt_fused_sites = 0;
  int decode_fused_sites = 0;
  // CUDA graphs recorded so far. One serves every step.
  int64_t recordings = 0;
};

// The model has the Hugging Face names: input_ids and logits, and any of
// attention_mask, position_ids, and past_key_values.* with present.*.
// A call that fails, as on a full cache, leaves the sequence as it was.
class Decoder {
 public:
  static absl::StatusOr<Decoder> Create(const Graph& model,
                                        std::shared_ptr<Device> device,
                                        const DecoderOptions& options = {});

  Decoder(Decoder&&) noexcept;
  Decoder& operator=(Decoder&&) noexcept;
  ~Decoder();

  // Adds tokens to the sequence.
  absl::Status Feed(std::span<const int64_t> tokens);
  // Adds the likeliest token `count` times, and returns those tokens. The last
  // one takes its place in the cache only when the sequence goes on.
  absl::StatusOr<std::vector<int64_t>> Generate(int64_t count);
  // Empties the sequence.
  absl::Status Reset();

  // f32 [vocabulary]: after Feed, for the token to come; after Generate, those
  // that chose its last token.
  const Tensor& logits() const;
  int64_t length() const;
  DecoderStats stats() const;
  const std::vector<Remark>& remarks() const;

 private:
  struct State;
  explicit Decoder(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace graft

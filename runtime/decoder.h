// The decode loop, for a batch of sequences.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graft/backends/fusion.h"
#include "graft/frontends/generative_model.h"
#include "graft/passes/pipeline.h"
#include "graft/passes/state_table.h"
#include "graft/runtime/devices.h"

namespace graft {

using Tokens = std::vector<int64_t>;

struct DecoderOptions {
  ArmRequest arm;
  // Tokens that the KV cache holds for each sequence. A cache of fixed size
  // overrides it.
  int64_t capacity = 2048;
  // Longer prompts are fed in parts of this many tokens, to bound memory, if
  // that is proved to change nothing. A windowed cache has room for one part.
  // On pages, a step takes so many for each sequence, within the engine's
  // budget.
  int64_t prompt_chunk = 512;
  // The number of sequences.
  int64_t batch = 1;
  Fusions fusions = AllFusions();
  PassObserver observer;
};

// Applied in the order repetition_penalty, temperature, top_k, top_p, min_p.
// Equal logits are kept or dropped together.
struct Sampling {
  double temperature = 0;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // 0 keeps all.
  double top_p = 1;
  // Sequence i has the seed `seed + i`. A draw depends only on that and on the
  // token's position in its sequence.
  uint64_t seed = 0;
  // Without a value, these two are the generation config's.
  // Drops the tokens that are less likely than this times the likeliest.
  std::optional<double> min_p;
  // Divides the positive logits of the tokens that the sequence has, and
  // multiplies the negative ones, at any temperature. 1 changes nothing.
  std::optional<double> repetition_penalty;

  // Generate does this too.
  absl::Status Check() const;
};

struct GenerateOptions {
  Sampling sampling;
  // Each ends a sequence, as its last token.
  Tokens stop;
  // Called on the caller's thread with each new token, while the device works
  // ahead. Returning false ends that sequence after the token. It may call only
  // the decoder's const methods.
  std::function<bool(int64_t sequence, int64_t token)> on_token;

  // With what the config adds. Generate does this too.
  GenerateOptions Under(const GenerationConfig& config) const;
};

struct DecoderStats {
  int64_t capacity = 0;
  int64_t vocabulary = 0;
  // Sites that run arm 1.
  int prompt_fused_sites = 0;
  int decode_fused_sites = 0;
  // Positions that the model has been run on, each for all the sequences that
  // ran together. On pages it is their mean, rounded up.
  int64_t positions = 0;
  // CUDA graphs recorded: one for the steps with padding and one for the
  // others, or on pages one for each bucket of sizes.
  int64_t recordings = 0;
  // On the device since Create returned, by any of its users.
  int64_t allocations = 0;
  int64_t kernel_loads = 0;
  // Whether the latest work ran each sequence on its own.
  bool ran_apart = false;
  int encoder_fused_sites = 0;
};

// A slower way that a decoder takes, where the faster one is not proved to give
// the same tokens.
struct Precaution {
  enum class Kind : uint8_t {
    kWholePrompt,   // Each Feed runs the whole sequence, in one part.
    kRowsApart,     // Each sequence runs on its own.
    kNoPadding,     // Each does if their lengths differ.
    kRecompute,     // The cache is computed again at some lengths.
    kStages,        // The host takes part in each step.
    kTokenByToken,  // A prompt takes a step for each token.
  };

  Kind kind = Kind::kWholePrompt;
  std::string text;  // The way, and the node that calls for it.
};

constexpr auto EnumNames(Precaution::Kind) {
  return std::array{"whole_prompt", "rows_apart", "no_padding",
                    "recompute",    "stages",     "token_by_token"};
}

// The model has the Hugging Face names: input_ids and logits, and any of
// attention_mask, position_ids, and past_key_values.* with present.*.
// With an encoder, the sequences are the decoder's, and follow a call of
// Encode. A call that fails, as on a full cache, leaves the sequences as they
// were. One that is interrupted keeps the tokens that `on_token` has been
// given. Not thread-safe.
class Decoder {
 public:
  static absl::StatusOr<Decoder> Create(const Graph& model,
                                        const std::shared_ptr<Device>& device,
                                        const DecoderOptions& options = {});
  // It follows the model's generation config.
  static absl::StatusOr<Decoder> Create(const GenerativeModel& model,
                                        const std::shared_ptr<Device>& device,
                                        const DecoderOptions& options = {});

  Decoder(Decoder&&) noexcept;
  Decoder& operator=(Decoder&&) noexcept;
  ~Decoder();

  // The names of the encoder's inputs. Empty for a model without one.
  std::vector<std::string> encoder_inputs() const;
  // Runs the encoder on a row for each sequence, and empties the sequences.
  // Unless they are then fed, they get the prompt of the generation config. The
  // first call makes the plans, and so does one that outgrows them; the
  // options' observer must last until then.
  absl::Status Encode(const TensorMap& inputs);
  // Likewise for input_ids, whose lengths may differ.
  absl::Status EncodeEach(std::span<const Tokens> tokens);

  // Adds the same tokens to every sequence.
  absl::Status Feed(std::span<const int64_t> tokens);
  // Adds tokens[i] to sequence i. The lengths may differ, but no sequence may
  // stay empty.
  absl::Status FeedEach(std::span<const Tokens> tokens);

  // Adds up to `count` tokens to each sequence, and returns them. The cache
  // must have room for all but the last.
  absl::StatusOr<std::vector<Tokens>> Generate(
      int64_t count, const GenerateOptions& options = {});

  // f32 [batch, vocabulary], for the tokens to come.
  absl::StatusOr<Tensor> Logits();

  // Keeps the first `length` tokens of a sequence.
  absl::Status RollBack(int64_t sequence, int64_t length);
  // Empties every sequence.
  absl::Status Reset();

  // All that was fed and generated.
  const std::vector<Tokens>& sequences() const;
  DecoderStats stats() const;
  // What it holds for the sequences. With an encoder, from the first Encode on.
  const StateTable& state() const;
  // Of attention, and of a step's other fusions.
  const std::vector<Remark>& remarks() const;
  const std::vector<Remark>& fusions() const;
  const std::vector<Remark>& encoder_remarks() const;
  // Empty for most models.
  const std::vector<Precaution>& precautions() const;

 private:
  class State;
  explicit Decoder(std::unique_ptr<Ranked<State>> state);

  std::unique_ptr<Ranked<State>> state_;
};

// The state of a decoder with these options. It needs no device.
absl::StatusOr<StateTable> DescribeState(const GenerativeModel& model,
                                         const DecoderOptions& options = {});

}  // namespace graft

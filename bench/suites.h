// The benchmarks behind `graft bench`.
#pragma once

#include <absl/status/statusor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "graft/runtime/decoder.h"

namespace graft::bench {

struct DecodeShape {
  int64_t batch = 1;
  int64_t heads = 32;
  int64_t kv_heads = 8;
  int64_t head_dim = 128;
  int64_t keys = 1024;
  int64_t queries = 1;
  DType dtype = DType::kBF16;
};

// Microseconds a call.
struct CallTimes {
  double back_to_back = 0;
  // With an ordinary kernel between the calls, less that kernel's own time.
  double apart = 0;
};

// Graft's times are those of the public calls.
struct DecodeResult {
  DecodeShape shape;
  double read = 0;  // A kernel that only streams the cache.
  std::string kernel;
  CallTimes graft;
  std::optional<CallTimes> paged;  // For one query: shuffled pages of 16.
  std::optional<CallTimes> cudnn;
  std::string cudnn_refusal;
  double error = 0;  // Graft's, against fp64.
};

// Common decoder shapes, from short context to long.
std::vector<DecodeShape> DecodeYardstick();

// Checks each result against fp64 before timing it; a wrong one is a
// DataLoss error.
absl::StatusOr<DecodeResult> MeasureDecode(int gpu, const DecodeShape& shape);

struct Comparison {
  std::string name;
  CallTimes time;
  std::string baseline_name;
  CallTimes baseline;
};

// Live lengths, pages, ragged batches, 8-bit caches and batch invariance, at
// 32/8 heads of 128 in bf16. Results are checked as above.
absl::StatusOr<std::vector<Comparison>> MeasureCacheCases(int gpu);

// Beside the causal mask: a softcap of 50; a window of 1,024; the compiled
// function score - |position - key| / 256; the compiled mask key <= position or
// key < 1,024. In place of it: -1e4 selected for, or added to, the later keys.
enum class ScoreFunction : uint8_t {
  kPlain,
  kSoftcap,
  kWindow,
  kDecay,
  kPrefix,
  kSelectedFill,
  kAddedFill
};

constexpr auto EnumNames(ScoreFunction) {
  return std::array{"plain",  "softcap",       "window",    "decay",
                    "prefix", "selected fill", "added fill"};
}

struct PromptShape {
  int64_t batch = 1;
  int64_t heads = 16;
  int64_t kv_heads = 16;
  int64_t head_dim = 128;
  int64_t length = 1024;
  bool causal = true;
  DType dtype = DType::kBF16;
  AttentionKind kind = AttentionKind::kSoftmax;
  ScoreFunction score = ScoreFunction::kPlain;

  std::string ToString() const;
};

inline constexpr const char* kRead = "read";
inline constexpr const char* kThreeStages = "three_stages";

struct PromptResult {
  PromptShape shape;
  std::string routed;  // The kernel that the pass chooses.
  // Microseconds a call of each kernel, and of the two above where they apply.
  std::map<std::string, double> times;
  double routed_apart = 0;  // As CallTimes::apart.
};

std::vector<PromptShape> PrefillYardstick();
std::vector<PromptShape> LinearYardstick();
std::vector<PromptShape> BackwardYardstick();

// Results are checked as above.
absl::StatusOr<PromptResult> MeasurePrompt(int gpu, const PromptShape& shape);
absl::StatusOr<PromptResult> MeasureBackward(int gpu, const PromptShape& shape);

struct StepSettings {
  DecoderOptions decoder;  // The capacity grows to what is needed.
  int64_t context = 1024;
  bool profile = false;
  int ranks = 1;  // Of which the model is one's shard.
  bool checks_tokens = true;
};

// The launches of one kind in a step, together.
struct KernelProfile {
  std::string name;
  int64_t launches = 0;
  int64_t bytes = 0;
  double time = 0;  // Only in a profile.
};

struct StepResult {
  int64_t context = 0;  // The mean over the timed steps.
  double time = 0;      // Microseconds a greedy step, by the host's clock.
  int64_t prompt_tokens = 0;
  double prompt_time = 0;      // For all of those.
  int64_t bytes = 0;           // Of weights, chosen experts and caches.
  double bytes_per_us = 0;     // Of a kernel that only reads.
  int64_t checked_tokens = 0;  // Of those that the timed steps gave.
  std::vector<KernelProfile> kernels;
};

absl::StatusOr<StepResult> MeasureStep(int gpu, const Graph& model,
                                       const StepSettings& settings);

}  // namespace graft::bench

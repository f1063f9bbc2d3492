// Wraps a decoder in the rest of a step, so that the whole step runs on the
// device: it reads columns of tokens, and writes the next column after them.
#pragma once

#include <vector>

#include "graft/lowering/lowering.h"

namespace graft {

// The step's only symbols: the columns already in the cache, those it adds, and
// how many of the last it gives logits for, which is 0 or 1.
inline constexpr const char* kPastSymbol = "past";
inline constexpr const char* kNewSymbol = "new";
inline constexpr const char* kLastSymbol = "last";

enum class CacheKind : uint8_t {
  kAbsent,   // The model is run on the whole sequence at every step.
  kGrowing,  // New keys are joined on.
  kFixed,
};

// Without padding the mask is all ones, and mostly folds away.
enum class RowLayout : uint8_t { kEqual, kPadded };

struct StepOptions {
  int64_t capacity = 0;
  int64_t batch = 1;
  RowLayout rows = RowLayout::kEqual;
};

struct StepGraph {
  enum BufferNumber : uint8_t {
    kTokens,  // [capacity + 1, batch]
    // The same memory. Under its own number, it is written without a copy.
    kNextTokens,
    kLogits,    // [batch, vocabulary]
    kSettings,  // A sampling::Settings for each row, with draw = -padding.
    kMask,      // [batch, capacity], for padded rows.
    kFirstCache,
  };

  Graph graph;                // Its results are the logits, then the caches.
  std::vector<Type> buffers;  // Of rank 0 where no memory is needed.
  LoweringOptions layout;
  int64_t capacity = 0;  // The one asked for, unless the model fixes its own.
  CacheKind cache = CacheKind::kAbsent;

  int64_t vocabulary() const { return buffers[kLogits].shape[1].offset(); }
};

absl::StatusOr<StepGraph> MakeStepGraph(const Graph& model,
                                        const StepOptions& options);

// The logits' buffer is dense in any shape, and a reshape would be a copy to
// it. For a graph whose slice of the last position has been hoisted.
void DropLogitsReshapes(StepGraph& step);

// Makes the step pick the next column from its logits.
absl::Status AddPick(StepGraph& step);

// Only that pick, over the same buffers.
absl::StatusOr<StepGraph> MakePickGraph(const StepGraph& step);

}  // namespace graft

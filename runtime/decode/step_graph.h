// Wraps a decoder in the rest of a step, so that the whole step runs on the
// device: it reads columns of tokens, and writes the next column after them.
// With more than one new column, the same graph runs a part of a prompt.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "graft/lowering/lowering.h"
#include "graft/passes/decoder/binding.h"
#include "graft/passes/decoder/split_keys.h"
#include "graft/passes/decoder/windows.h"

namespace graft {

// Without padding the mask is all ones, and mostly folds away.
enum class RowLayout : uint8_t { kEqual, kPadded };

// How a recurrent step of one token keeps a row's padding out of its state.
enum class PaddingTokens : uint8_t {
  kUndone,  // It keeps the state as it was.
  kAbsent,  // It never gets one.
  kMarked,  // It says which rows have a real token, for UnrollStep.
};

struct StepGraph;

struct StepOptions {
  int64_t batch = 1;
  RowLayout rows = RowLayout::kEqual;
  bool may_overflow = false;
  bool bars_tokens = false;
  WindowOptions windows;
  // What an encoder gives, by name.
  std::map<std::string, Type> encoded;
  // For a decoder that opens a cache: the step that goes on from it.
  const StepGraph* later = nullptr;
  PaddingTokens padding = PaddingTokens::kUndone;
  KeySplit keys;
};

struct StepGraph {
  enum BufferNumber : uint8_t {
    kTokens,  // [capacity + 1, batch]
    // The same memory. Under its own number, it is written without a copy.
    kNextTokens,
    kLogits,    // [batch, vocabulary]
    kSettings,  // A sampling::Settings for each row, with draw = -padding.
    kMask,      // [batch, capacity], for padded rows.
    kBars,  // [batch, vocabulary]: the first column that each token may take.
    // Only a penalised pick has these.
    kSeen,  // [batch, vocabulary]: whether a token is in the sequence.
    kPenalty,
    kFirstNamed,
  };

  Graph graph;  // Its results are the logits, then the caches.
  std::vector<Type>
      buffers;  // Of rank 0 where no memory is needed, but if named.
  std::map<std::string, int> encoded;  // The buffers of an encoder's outputs.
  std::map<std::string, Placement> caches;  // By the name of the input.
  LoweringOptions layout;
  StateTable state;  // Empty for a decoder that opens the caches.
  HeldWindows windows;
  std::set<std::string> divided;  // The caches whose keys ranks share out.
  bool may_overflow = false;      // Then no token is picked beside NaN or +inf.

  // Those of its sizes that go up by 1 from each step to the next.
  LiveSymbols Live() const;
  int64_t batch() const { return buffers[kTokens].shape[1].offset(); }
  int64_t vocabulary() const { return buffers[kLogits].shape[1].offset(); }
};

absl::StatusOr<StepGraph> MakeStepGraph(const BoundDecoder& model,
                                        const StepOptions& options);

// The same for up to `tokens` new columns, from a step that takes one.
absl::StatusOr<StepGraph> UnrollStep(StepGraph step, int64_t tokens,
                                     Backend backend);

// What StepOptions::keys does, for a step that was made without.
absl::Status DivideKeys(StepGraph& step, const BoundDecoder& model,
                        const KeySplit& keys);

// The logits' buffer is dense in any shape, and a reshape would be a copy to
// it. For a graph whose slice of the last position has been hoisted.
void DropLogitsReshapes(StepGraph& step);

}  // namespace graft

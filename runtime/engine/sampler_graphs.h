// The graphs that follow a step for the rows that ask more than a plain pick.
#pragma once

#include "graft/runtime/engine/parcel.h"

namespace graft::engine {

// The sizes of both. The rows of logits that they take are the i32 field of the
// same name.
inline constexpr const char* kChosenRows = "rows";
inline constexpr const char* kEditsSymbol = "edits";
inline constexpr const char* kMasksSymbol = "masks";
inline constexpr const char* kTopSymbol = "top";

// [edits]: i64 places among the logits of the chosen rows, and f32 numbers as
// LogitEdit has them. No place comes twice.
inline constexpr const char* kPlacesField = "places";
inline constexpr const char* kPenaltiesField = "penalties";
inline constexpr const char* kAddendsField = "addends";
inline constexpr const char* kMasksField = "masks";     // [masks, words]
inline constexpr const char* kMaskOfField = "mask_of";  // i32 [rows]

// Edits and masks the logits in f32, and picks again, unless the first pick
// gave no token.
absl::StatusOr<PlacedGraph> MakeAdjustedPick(const Type& logits);

// The fields of `scores`.
inline constexpr const char* kLogprobsField = "logprobs";  // f32 [rows]
inline constexpr const char* kTopField = "top";            // i64 [rows, top]
inline constexpr const char* kTopLogprobsField = "top_logprobs";

absl::StatusOr<PlacedGraph> MakeScoring(const Type& logits, Parcel& scores);

}  // namespace graft::engine

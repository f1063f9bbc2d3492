// Sequences whose length, or a position in which, is not known at import.
#pragma once

#include "graft/frontends/onnx/node_context.h"

namespace graft::onnx {

// The items may differ in their extents on one axis. They are taken to on
// `uneven`, if that is given.
absl::StatusOr<PackedItems> Pack(NodeContext& c, const Sequence& sequence,
                                 std::optional<int64_t> uneven = {});

// The items of `front`, then those of `back`.
absl::StatusOr<PackedItems> Chain(NodeContext& c, PackedItems front,
                                  PackedItems back);

Dim ItemCount(NodeContext& c, const PackedItems& packed);

// A negative position counts from the end.
Result ItemAt(NodeContext& c, const PackedItems& packed, Value position);

// Along an axis of theirs, or else a new one.
Result JoinItems(NodeContext& c, const PackedItems& packed, int64_t axis,
                 bool is_new);

}  // namespace graft::onnx

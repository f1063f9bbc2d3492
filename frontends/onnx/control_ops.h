// The ONNX ops that hold graphs: If, Loop, Scan and FlexAttention.
#pragma once

#include "graft/frontends/onnx/regions.h"

namespace graft::onnx {

namespace pb {
class NodeProto;
}  // namespace pb

// What a name stands for. An omitted input is neither.
struct Item {
  Value tensor;
  std::optional<Sequence> sequence;
  // The type of a value that the IR has none for. `tensor` is then its bytes.
  std::shared_ptr<const pb::TypeProto> foreign;
};

using Items = std::vector<Item>;

// An item of the outer context, within the region.
Item Capture(RegionWriter& region, Item item);

// For each item: nothing for a tensor, else the length of its sequence.
using ItemLengths = std::vector<std::optional<size_t>>;

// The tensors of items whose sequences have constant lengths, and back.
Values Flatten(const Items& items, ItemLengths& lengths);
Items Unflatten(std::span<const Value> values, const ItemLengths& lengths);

// What a control op needs of the importer.
class Subgraphs {
 public:
  virtual ~Subgraphs() = default;

  // Adds the graph of an attribute to a region or, without one, beside the
  // node. Returns its outputs.
  virtual absl::StatusOr<Items> Add(std::string_view attribute,
                                    RegionWriter* region,
                                    const Items& inputs) = 0;
  // Where the ranks of a result depend on a size, only one branch can be
  // imported. Whether to try the one for sizes of 1, not the one for large
  // ones.
  virtual bool PresumeUnitSizes() = 0;
};

using ControlLowering = absl::StatusOr<Items> (*)(NodeContext& c,
                                                  const Items& inputs,
                                                  Subgraphs& subgraphs);

// Null for any other op.
ControlLowering FindControlLowering(const pb::NodeProto& node);

absl::StatusOr<Items> IfOp(NodeContext& c, const Items& inputs,
                           Subgraphs& subgraphs);
absl::StatusOr<Items> FlexAttentionOp(NodeContext& c, const Items& inputs,
                                      Subgraphs& subgraphs);

}  // namespace graft::onnx

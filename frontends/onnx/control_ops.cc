#include "graft/frontends/onnx/control_ops.h"

#include <algorithm>

#include "graft/frontends/onnx/op_index.h"
#include "graft/frontends/onnx/packed_items.h"

namespace graft::onnx {
namespace {

constexpr const char* kBody = "body";

Values Stackable(NodeContext& c, std::span<const Item> outputs) {
  std::vector<Value> pieces;
  for (const Item& output : outputs) {
    if (!output.tensor.valid())
      return InvalidArgument("a scan output is not a tensor");
    pieces.push_back(c.WithAxis(output.tensor, 0));
  }
  return pieces;
}

// A sequence that a loop carries either keeps its length, and is then its
// tensors, or is only added to, and then what is added are pieces.
class LoopImport {
 public:
  LoopImport(NodeContext& c, Items initial, Subgraphs& subgraphs, bool grows)
      : c_(c),
        initial_(std::move(initial)),
        subgraphs_(subgraphs),
        grows_(grows) {}

  absl::StatusOr<Items> Run() {
    Builder& b = c_.builder();
    GRAFT_ASSIGN_OR_RETURN(const std::vector<Value> carried,
                           Flatten(Kept(initial_), lengths_));
    const auto scalar = [&](size_t input) {
      return c_.has(input) ? b.ReshapeTo(c_.input(input), {}) : Value{};
    };
    GRAFT_ASSIGN_OR_RETURN(const std::vector<Value> values,
                           AddLoop(c_, scalar(0), scalar(1), carried,
                                   [&](RegionWriter& body, const Dim& index,
                                       const std::vector<Value>& taken) {
                                     return Iterate(body, index, taken);
                                   }));
    Items results = WithGrowing(Unflatten(values, lengths_));
    auto piece = values.begin() + std::ssize(carried);
    for (size_t i = 0; i < initial_.size(); ++i) {
      if (!Grows(i)) continue;
      GRAFT_ASSIGN_OR_RETURN(results[i].sequence, Grown(i, piece));
    }
    for (; piece != values.end(); ++piece) results.push_back({*piece});
    return results;
  }

 private:
  // How an iteration adds to a sequence.
  struct Addition {
    bool any = false;
    std::optional<int64_t> uneven;  // The axis on which its items differ.
  };

  bool Grows(size_t i) const { return grows_ && initial_[i].sequence; }

  Items Kept(const Items& all) const {
    Items kept;
    for (size_t i = 0; i < initial_.size(); ++i) {
      if (!Grows(i)) kept.push_back(all[i]);
    }
    return kept;
  }

  Items WithGrowing(Items items) const {
    for (int i = 0; i < std::ssize(initial_); ++i) {
      if (Grows(i))
        items.insert(items.begin() + i, {.sequence = Sequence{.continues = i}});
    }
    return items;
  }

  absl::Status AddPieces(NodeContext& inner, size_t i, const Item& given,
                         std::vector<Value>& pieces) {
    if (!given.sequence || given.sequence->continues != static_cast<int>(i))
      return Unimplemented("a sequence must keep its length, or be added to");
    const std::vector<Value>& items = given.sequence->items;
    Addition& addition = additions_[i] = {!items.empty()};
    if (!addition.any) return absl::OkStatus();
    for (int64_t axis = inner.rank(items[0]); axis-- > 0;) {
      if (!c_.solver().CanSee(inner.extent(items[0], axis)))
        addition.uneven = axis;
    }
    GRAFT_ASSIGN_OR_RETURN(const PackedItems packed,
                           Pack(inner, {items}, addition.uneven));
    pieces.push_back(inner.MoveAxis(packed.data, packed.axis, 0));
    if (!packed.lengths.valid()) return absl::OkStatus();
    addition.uneven = packed.axis;
    pieces.push_back(packed.lengths);
    return absl::OkStatus();
  }

  absl::StatusOr<Sequence> Grown(size_t i,
                                 std::vector<Value>::const_iterator& piece) {
    Sequence before = initial_[i].sequence.value_or(Sequence{});
    const auto& [any, uneven] = additions_[i];
    if (!any) return before;
    PackedItems added{c_.MoveAxis(*piece++, 0, uneven.value_or(0))};
    if (uneven) added = {added.data, *piece++, *uneven};
    if (!before.packed && !before.continues && before.items.empty())
      return Sequence{.packed = added};
    GRAFT_ASSIGN_OR_RETURN(const PackedItems front, Pack(c_, before));
    GRAFT_ASSIGN_OR_RETURN(added, Chain(c_, front, added));
    return Sequence{.packed = added};
  }

  absl::StatusOr<Yield> Iterate(RegionWriter& body, const Dim& index,
                                const std::vector<Value>& carried) {
    NodeContext& inner = body.context();
    Builder& b = inner.builder();
    Items inputs = WithGrowing(Unflatten(carried, lengths_));
    inputs.insert(inputs.begin(),
                  {{b.Add(Size{index})}, {b.Scalar(DType::kBool, 1)}});
    GRAFT_ASSIGN_OR_RETURN(Items outputs, subgraphs_.Add(kBody, &body, inputs));
    if (outputs.size() <= initial_.size() || !outputs[0].tensor.valid())
      return InvalidArgument(
          "the body must give a condition and {} carried values",
          initial_.size());
    Yield yield{.goes_on = b.ReshapeTo(outputs[0].tensor, {})};
    outputs.erase(outputs.begin());
    ItemLengths lengths;
    GRAFT_ASSIGN_OR_RETURN(yield.carried, Flatten(Kept(outputs), lengths));
    if (lengths != lengths_)
      return Unimplemented("a loop reads a sequence whose length it changes");
    for (size_t i = 0; i < initial_.size(); ++i) {
      if (Grows(i))
        GRAFT_RETURN_IF_ERROR(AddPieces(inner, i, outputs[i], yield.pieces));
    }
    GRAFT_ASSIGN_OR_RETURN(
        const std::vector<Value> scanned,
        Stackable(inner, std::span(outputs).subspan(initial_.size())));
    yield.pieces.insert(yield.pieces.end(), scanned.begin(), scanned.end());
    return yield;
  }

  NodeContext& c_;
  Items initial_;
  Subgraphs& subgraphs_;
  bool grows_;
  ItemLengths lengths_;
  std::map<size_t, Addition> additions_;
};

absl::StatusOr<Items> LoopOp(NodeContext& c, const Items& inputs,
                             Subgraphs& subgraphs) {
  const Items initial(
      inputs.begin() + std::min<ptrdiff_t>(2, std::ssize(inputs)),
      inputs.end());
  absl::StatusOr<Items> results = LoopImport(c, initial, subgraphs, true).Run();
  const bool has_sequence = std::ranges::any_of(
      initial, [](const Item& item) { return item.sequence.has_value(); });
  if (!has_sequence || !absl::IsUnimplemented(results.status())) return results;
  absl::StatusOr<Items> listed = LoopImport(c, initial, subgraphs, false).Run();
  return listed.ok() ? listed : results;
}

// An entry of an attribute that has one for each scanned tensor, or none.
int64_t ScanSetting(NodeContext& c, std::string_view attribute, size_t i) {
  const Extents given = c.IntList(attribute);
  return i < given.size() ? given[i] : 0;
}

// With the scanned axis first, in the order of the iterations.
Values ScanInputs(NodeContext& c, std::span<const Value> given) {
  std::vector<Value> scanned;
  for (Value x : given) {
    const size_t i = scanned.size();
    GRAFT_ASSIGN_OR_RETURN(
        const int64_t axis,
        ToAxis(ScanSetting(c, "scan_input_axes", i), c.rank(x)));
    x = c.MoveAxis(x, axis, 0);
    if (i > 0) {
      Shape shape = c.shape(x);
      shape[0] = c.extent(scanned[0], 0);
      x = c.Expect(x, shape, "a scan input");
    }
    scanned.push_back(x);
  }
  return scanned;
}

absl::StatusOr<Items> ScanOp(NodeContext& c, const Items& inputs,
                             Subgraphs& subgraphs) {
  if (c.opset() < 9) return Unimplemented("needs opset 9 or later");
  const int64_t states = std::ssize(inputs) - c.Int("num_scan_inputs", 0);
  if (states < 0 || states >= std::ssize(inputs))
    return InvalidArgument("num_scan_inputs does not fit {} inputs",
                           inputs.size());
  GRAFT_ASSIGN_OR_RETURN(const std::vector<Value> scanned,
                         ScanInputs(c, std::span(c.inputs()).subspan(states)));
  const auto iterate =
      [&](RegionWriter& body, const Dim& index,
          const std::vector<Value>& carried) -> absl::StatusOr<Yield> {
    NodeContext& inner = body.context();
    Items given = Unflatten(carried, ItemLengths(states));
    for (size_t i = 0; i < scanned.size(); ++i) {
      const Value x = body.Capture(scanned[i]);
      const bool backwards = ScanSetting(c, "scan_input_directions", i) != 0;
      given.push_back({inner.Entry(
          x, 0, backwards ? inner.extent(x, 0) - 1 - index : index)});
    }
    GRAFT_ASSIGN_OR_RETURN(const Items outputs,
                           subgraphs.Add(kBody, &body, given));
    if (std::ssize(outputs) < states)
      return InvalidArgument("the body must give {} states", states);
    Yield yield;
    for (const Item& state : std::span(outputs).first(states))
      yield.carried.push_back(state.tensor);
    GRAFT_ASSIGN_OR_RETURN(
        yield.pieces, Stackable(inner, std::span(outputs).subspan(states)));
    return yield;
  };
  GRAFT_ASSIGN_OR_RETURN(
      std::vector<Value> results,
      AddLoop(c, c.builder().Add(Size{c.extent(scanned[0], 0)}), {},
              {c.inputs().begin(), c.inputs().begin() + states}, iterate));
  for (size_t i = 0; i + states < results.size(); ++i) {
    Value& y = results[i + states];
    GRAFT_ASSIGN_OR_RETURN(
        const int64_t axis,
        ToAxis(ScanSetting(c, "scan_output_axes", i), c.rank(y)));
    if (ScanSetting(c, "scan_output_directions", i) != 0) y = c.Reversed(y, 0);
    y = c.MoveAxis(y, 0, axis);
  }
  return Unflatten(results, ItemLengths(results.size()));
}

}  // namespace

Item Capture(RegionWriter& region, Item item) {
  item.tensor = region.Capture(item.tensor);
  if (!item.sequence) return item;
  for (Value& value : item.sequence->items) value = region.Capture(value);
  if (std::optional<PackedItems>& packed = item.sequence->packed)
    packed = {region.Capture(packed->data), region.Capture(packed->lengths),
              packed->axis};
  // It is another loop's, which this region's own numbers must not stand for.
  if (item.sequence->continues) item.sequence->continues = -1;
  return item;
}

Values Flatten(const Items& items, ItemLengths& lengths) {
  std::vector<Value> values;
  for (const auto& [tensor, sequence, foreign] : items) {
    if (sequence ? sequence->packed || sequence->continues : !tensor.valid()) {
      return Unimplemented(
          "only tensors and sequences of a constant length can pass through");
    }
    if (sequence) {
      values.insert(values.end(), sequence->items.begin(),
                    sequence->items.end());
      lengths.emplace_back(sequence->items.size());
    } else {
      values.push_back(tensor);
      lengths.emplace_back();
    }
  }
  return values;
}

Items Unflatten(std::span<const Value> values, const ItemLengths& lengths) {
  Items items;
  for (const std::optional<size_t>& length : lengths) {
    const std::span<const Value> own = values.first(length.value_or(1));
    items.push_back(length
                        ? Item{.sequence = Sequence{{own.begin(), own.end()}}}
                        : Item{own[0]});
    values = values.subspan(own.size());
  }
  return items;
}

ControlLowering FindControlLowering(const pb::NodeProto& node) {
  const std::string type = QualifiedType(node);
  if (type == "If") return IfOp;
  if (type == "ai.onnx.preview.FlexAttention") return FlexAttentionOp;
  if (type == "Loop") return LoopOp;
  return type == "Scan" ? ScanOp : nullptr;
}

}  // namespace graft::onnx

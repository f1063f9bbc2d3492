#include "graft/frontends/quantised/pack_weights.h"

#include <algorithm>
#include <numeric>

#include "graft/ir/builder.h"
#include "graft/ir/support/log.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/ir/weight_product.h"

namespace graft::quantised {
namespace {

absl::StatusOr<std::vector<Tensor>> Remember(
    PackedTensors& tensors, const std::string& key,
    absl::FunctionRef<std::vector<Tensor>()> make) {
  if (const auto found = tensors.made.find(key); found != tensors.made.end())
    return found->second;
  if (tensors.sealed) {
    return Unimplemented(
        "for inputs of these shapes it needs quantised weights that were not "
        "loaded");
  }
  return tensors.made[key] = make();
}

class Packer {
 public:
  Packer(const Region& body, const PackingRules& rules, PackedTensors& tensors)
      : body_(body), rules_(rules), tensors_(tensors) {}

  absl::StatusOr<Region> Run() {
    for (int id = 0; id < std::ssize(body_.nodes) && b_.status().ok(); ++id) {
      Node node = body_.nodes[id];
      for (Value& operand : node.operands) operand = Copy(operand);
      for (size_t i = 0; node.IsControl() && i < node.regions.size(); ++i) {
        GRAFT_ASSIGN_OR_RETURN(node.regions[i],
                               PackWeights(node.regions[i], rules_, tensors_));
      }
      // A product keeps its name, which remarks and pins use.
      b_.set_default_name(node.name + ".weights");
      if (node.Is<MatMul>() && !PackOperand(id, 1, node))
        PackOperand(id, 0, node);
      const Value picked = node.Is<Gather>() ? PackGather(id) : Value{};
      b_.set_default_name("");
      copies_.push_back(picked.valid() ? std::vector{picked}
                                       : b_.AddNode(std::move(node)));
    }
    GRAFT_RETURN_IF_ERROR(b_.status());
    std::vector<Value> results = body_.results;
    for (Value& result : results) result = Copy(result);
    return b_.FinishRegion(std::move(results));
  }

 private:
  struct Packed {
    Dequantize op;
    std::vector<Value> operands;
  };

  Value Copy(Value value) const { return copies_[value.node][value.index]; }

  // A stack has a first axis for its matrices.
  Packed Pack(const Arrangement& x, Value value, int64_t axis, bool is_stack) {
    const Type& type = body_.type(value);
    const int64_t last = type.rank() - 1;
    const int64_t rows = type.shape[axis == last ? last - 1 : last].offset();
    const int64_t depth = type.shape[axis].offset();
    const int64_t count = ElementCount(type.shape).offset() / rows / depth;
    const Extents leading(is_stack ? 1 : 0, count);
    const CodeFormat& format = x.sources[0].format;
    Packed packed{{format.codebook, rows, depth, format.group,
                   format.outer_group, format.zero}};
    packed.op.to = type.dtype;
    packed.op.narrows = std::ranges::all_of(x.sources, &RowSource::narrows);
    for (const auto& [input, dtype] : format.inputs)
      packed.op.inputs.push_back(input);
    const absl::StatusOr<std::vector<Tensor>> parts = Remember(
        tensors_,
        fmt::format("{} {} {} {}", x.key, Join(leading, ""), rows, depth), [&] {
          return PackInPanels({x.sources, x.place, leading, rows, depth});
        });
    b_.Fail(parts.status());
    for (const Tensor& part : parts.value_or(std::vector<Tensor>()))
      packed.operands.push_back(b_.Add(Constant{part}));
    return packed;
  }

  // Of the matrices that `indices` choose, if there are any.
  Value Dequantized(Packed packed, Value indices, bool wrap = false) {
    for (Value& part : packed.operands) {
      if (indices.valid()) part = b_.Add(Gather{0, wrap}, {part, indices});
    }
    return b_.Add(packed.op, packed.operands);
  }

  Value SwapLast(Value x) {
    Extents order(std::max(b_.type(x).rank(), 2));
    std::iota(order.begin(), order.end(), 0);
    std::swap(order.back(), order.end()[-2]);
    return b_.Permute(x, order);
  }

  Value Along(Value x, int64_t axis, const Extents& indices) {
    const Tensor list =
        Tensor::FromInts(DType::kI32, {std::ssize(indices)}, indices);
    return b_.Add(Gather{axis}, {x, b_.Add(Constant{list})});
  }

  // With the last axis in the order of the original's.
  Value InOrder(Value x, const Arrangement& arranged) {
    if (arranged.order == nullptr) return x;
    Extents places(arranged.order->size());
    for (int64_t k = 0; k < std::ssize(places); ++k)
      places[(*arranged.order)[k]] = k;
    return Along(x, b_.type(x).rank() - 1, places);
  }

  // `node` is the copy of a matmul. Whether that operand is now packed.
  bool PackOperand(int id, int side, Node& node) {
    const Value operand = body_.nodes[id].operands[side];
    const bool stretched = body_.node(operand).Is<Broadcast>();
    const Value value = stretched ? body_.node(operand).operands[0] : operand;
    const Shape& shape = body_.type(value).shape;
    const int64_t axis = std::ssize(shape) - 1 - side;
    if (shape.size() < 2) return false;
    const std::optional<Arrangement> x =
        Arrange(body_, value, axis, rules_.for_products);
    if (!x || shape[axis] != body_.type(operand).shape.end()[-1 - side])
      return false;
    const Dim count = ElementCount({shape.begin(), shape.end() - 2});
    Value weights = Dequantized(Pack(*x, value, axis, count != 1),
                                count == 1 ? Value{} : b_.Add(Iota{count}));
    weights = b_.ReshapeTo(side == 1 ? SwapLast(weights) : weights, shape);
    node.operands[side] =
        stretched ? b_.Add(body_.node(operand).op, {weights}) : weights;
    // The other side follows the order of the codes.
    if (Value& rows = node.operands[1 - side]; x->order != nullptr)
      rows = Along(rows, b_.type(rows).rank() - 2 + side, *x->order);
    return true;
  }

  // Invalid if the gather stays as it is.
  Value PackGather(int id) {
    const Node& node = body_.nodes[id];
    const Gather& op = *node.As<Gather>();
    const Value table = node.operands[0];
    const Value indices = Copy(node.operands[1]);
    const int rank = body_.type(table).rank();
    if (op.axis != 0 || node.operands.size() != 2 || rank < 2 || rank > 3)
      return {};
    // So that the codes have no more than kMaxRank axes.
    const Shape& shape = b_.type(indices).shape;
    const Value flat = std::ssize(shape) > kMaxRank - kCodeAxes
                           ? b_.ReshapeTo(indices, {ElementCount(shape)})
                           : indices;
    const Value picked =
        rank == 2 ? LookUp(table, flat, op.wrap) : Choose(id, flat, op.wrap);
    return picked.valid() ? b_.ReshapeTo(picked, node.types[0].shape) : picked;
  }

  Value Choose(int gather, Value indices, bool wrap) {
    const Value stack = body_.nodes[gather].operands[0];
    const auto known = summed_axes_.find(gather);
    const bool multiplied = known != summed_axes_.end();
    for (const int64_t axis :
         multiplied ? Extents{known->second} : Extents{2, 1}) {
      const std::optional<Arrangement> x =
          Arrange(body_, stack, axis,
                  multiplied ? rules_.for_products : rules_.for_lookups);
      if (!x) continue;
      const Value matrices =
          InOrder(Dequantized(Pack(*x, stack, axis, true), indices, wrap), *x);
      return axis == 1 ? SwapLast(matrices) : matrices;
    }
    return {};
  }

  // Each row is taken out of its panel, as a panel of its own.
  Value LookUp(Value table, Value indices, bool wrap) {
    const std::optional<Arrangement> x =
        Arrange(body_, table, 1, rules_.for_lookups);
    if (!x) return {};
    Packed packed = Pack(*x, table, 1, false);
    const int64_t rows = std::exchange(packed.op.rows, 1);
    // A gather of zeros refuses a bad index, by the table's own size.
    const Value zeros = b_.Add(Broadcast{{rows}}, {b_.Scalar(DType::kI64, 0)});
    Value row = b_.Apply(Fn::kAdd, {b_.Add(Gather{0, wrap}, {zeros, indices}),
                                    b_.CastTo(indices, DType::kI64)});
    if (wrap) {
      const auto count = static_cast<double>(rows);
      row = b_.Apply(Fn::kRem, b_.Apply(Fn::kAdd, row, count), count);
    }
    const Value panel = b_.Apply(Fn::kDiv, row, kPanelRows);
    const Value lane = b_.Apply(Fn::kRem, row, kPanelRows);
    for (Value& part : packed.operands) {
      Shape own = b_.type(part).shape;
      const bool are_codes = std::ssize(own) == kCodeAxes;
      part = b_.Permute(part,
                        are_codes ? Extents{0, 3, 1, 2, 4} : Extents{0, 2, 1});
      own[0] = own[are_codes ? 3 : 2] = 1;
      const Shape& leading = b_.type(row).shape;
      own.insert(own.begin(), leading.begin(), leading.end());
      part = b_.ReshapeTo(b_.Add(Gather{}, {part, panel, lane}), own);
    }
    return InOrder(b_.Add(packed.op, packed.operands), *x);
  }

  // By the gather that chooses from a stack: the axis that its product sums.
  std::map<int, int64_t> SummedAxes() const {
    std::map<int, int64_t> axes;
    for (int id = 0; id < std::ssize(body_.nodes); ++id) {
      const std::optional<WeightProduct> product =
          MatchWeightProduct(body_, id);
      if (product && product->gather)
        axes[*product->gather] = product->along_last ? 2 : 1;
    }
    return axes;
  }

  const Region& body_;
  const PackingRules& rules_;
  PackedTensors& tensors_;
  const std::map<int, int64_t> summed_axes_ = SummedAxes();
  Builder b_;
  std::vector<std::vector<Value>> copies_;
};

// A model that is imported again gets the tensors that were read the first
// time.
absl::Status KeepExpanded(Region& region, PackedTensors& tensors) {
  constexpr int64_t kNotableBytes = 64 << 20;
  for (Node& node : region.nodes) {
    for (Region& inner : node.regions)
      GRAFT_RETURN_IF_ERROR(KeepExpanded(inner, tensors));
    auto* constant = std::get_if<Constant>(&node.op);
    if (constant == nullptr || constant->value.quantised() == nullptr) continue;
    Tensor& value = constant->value;
    const auto keep = [&] {
      if (value.byte_size() >= kNotableBytes) {
        StderrLog().warn("{} takes {} MB, as no product can read it packed",
                         Quote(node.name), value.byte_size() >> 20);
      }
      return std::vector{value};
    };
    GRAFT_ASSIGN_OR_RETURN(
        const std::vector<Tensor> kept,
        Remember(tensors, value.quantised()->key + value.type().ToString(),
                 keep));
    value = kept[0];
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Region> PackWeights(const Region& body,
                                   const PackingRules& rules,
                                   PackedTensors& tensors) {
  return Packer(body, rules, tensors).Run();
}

absl::StatusOr<Region> PackQuantised(Region body, PackedTensors& tensors) {
  if (!HasQuantised(body)) return body;
  const SourceOf own = [](const Tensor& tensor, int64_t axis) {
    const Quantised* quantised = tensor.quantised();
    return quantised != nullptr ? quantised->along(axis) : std::nullopt;
  };
  GRAFT_ASSIGN_OR_RETURN(body, PackWeights(body, {own, own}, tensors));
  GRAFT_RETURN_IF_ERROR(KeepExpanded(body, tensors));
  return body;
}

bool HasQuantised(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node& node) {
    const auto* constant = node.As<Constant>();
    return (constant != nullptr && constant->value.quantised() != nullptr) ||
           std::ranges::any_of(node.regions, HasQuantised);
  });
}

}  // namespace graft::quantised

#include "graft/backends/calls/call.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::attention {
namespace {

static_assert(static_cast<int>(EmptyRow::kGuarded) == kNanIsZero &&
              static_cast<int>(EmptyRow::kMean) == kEmptyIsMean);
static_assert(kSides == kMaxScoreSides);

int64_t Stride(const TensorRef& tensor, int axis) {
  return axis < tensor.rank() && tensor.shape[axis] != 1 ? tensor.strides[axis]
                                                         : 0;
}

int Narrow(int64_t value) {
  return static_cast<int>(std::clamp<int64_t>(value, -INT32_MAX, INT32_MAX));
}

void ServeList(const TensorRef& list, Call& call) {
  Params& p = call.params;
  p.list = {ToStrided(list), Narrow(list.shape[3]), p.queries,
            list.dtype == DType::kI64};
  p.batch = Narrow(call.total_queries);
  p.queries = call.max_queries = 1;
  p.mask_fill = -std::numeric_limits<float>::infinity();
  call.max_keys = p.list.length;
}

}  // namespace

Strided ToStrided(const TensorRef& tensor) {
  return {tensor.data, Stride(tensor, 0), Stride(tensor, 1), Stride(tensor, 2),
          Stride(tensor, 3)};
}

Indices ToIndices(const TensorRef& tensor) {
  return {tensor.data, Narrow(Stride(tensor, 0)), tensor.dtype == DType::kI64};
}

Table ToTable(const TensorRef& tensor) {
  const Table::Format half =
      tensor.dtype == DType::kF16 ? Table::kF16 : Table::kBF16;
  return {tensor.data, Narrow(Stride(tensor, 0)), Narrow(Stride(tensor, 1)),
          IsHalf(tensor.dtype) ? half : Table::kF32};
}

absl::Status CheckOutput(std::string_view name, const TensorRef& given,
                         const Type& wanted) {
  if (!given.present())
    return InvalidArgument("{} is missing; it takes {}", name,
                           wanted.ToString());
  if (given.type() != wanted)
    return InvalidArgument("{} is {}, not {}", name, given.type().ToString(),
                           wanted.ToString());
  return absl::OkStatus();
}

Call MakeCall(const Attention& op, std::span<const TensorRef> operands,
              const TensorRef& output, const SymbolValues& sizes) {
  const auto input = [&](AttentionInput which) {
    const TensorRef* found = op.Find(which, operands);
    return found == nullptr ? TensorRef{} : *found;
  };
  const Extents& q = operands[0].shape;
  const Extents& v = operands[2].shape;
  Call call{.dtype = output.dtype,
            .cache_dtype = output.dtype,
            .bias_dtype = input(AttentionInput::kBias).dtype,
            .head_dim = Narrow(q[3]),
            .value_dim = Narrow(v[3]),
            .max_queries = Narrow(q[2]),
            .max_keys = Narrow(v[2]),
            .total_queries = q[0] * q[2],
            .cache_rows = q[0],
            .program = op.program};
  Params& p = call.params;
  p.query = ToStrided(operands[0]);
  p.key = ToStrided(operands[1]);
  p.value = ToStrided(operands[2]);
  p.output = ToStrided(output);
  if (op.log_sum_exp) p.log_sum_exp = ToStrided(operands.back());
  p.batch = Narrow(q[0]);
  p.kv_heads = Narrow(v[1]);
  p.group = v[1] == 0 ? 0 : Narrow(q[1] / v[1]);
  const bool grouped = op.head_order == HeadOrder::kGrouped;
  p.head_step = grouped ? p.group : 1;
  p.group_step = grouped ? 1 : p.kv_heads;
  p.queries = call.max_queries;
  p.keys = call.max_keys;
  p.key_length = ToIndices(input(AttentionInput::kKeyLength));
  p.scale = static_cast<float>(op.scale);
  p.softcap = static_cast<float>(op.softcap);
  p.mask_fill = static_cast<float>(op.mask_fill);
  p.position_shift = Narrow(op.offset.Evaluate(sizes).value_or(0));
  p.window = Narrow(op.window);
  p.fixed_prefix = Narrow(op.kept_prefix);
  p.causal = op.causal;
  p.empty_row =
      op.guards_nan() ? kNanIsZero : static_cast<EmptyRowRule>(op.empty_row);
  p.averages_empty_rows = op.averages_empty_rows();
  p.sinks = ToTable(input(AttentionInput::kSinks));
  p.alibi = ToTable(input(AttentionInput::kAlibi));
  p.bias = ToStrided(input(AttentionInput::kBias));
  p.mask = ToStrided(input(AttentionInput::kMask));
  p.latent = op.latent;
  if (const TensorRef* list = op.Find(AttentionInput::kKeyList, operands))
    ServeList(*list, call);
  for (const TensorRef& tensor : op.Sides(operands)) {
    Side& side = p.sides[call.side_dtypes.size()];
    side.at = ToStrided(tensor);
    for (int axis = 0; axis < 4; ++axis)
      side.last[axis] = Narrow(tensor.shape[axis] - 1);
    call.side_dtypes.push_back(tensor.dtype);
  }
  return call;
}

LinearCall MakeLinearCall(const LinearAttention& op,
                          std::span<const TensorRef> operands,
                          const TensorRef& output) {
  const Call dense = MakeCall(Attention{.head_order = op.head_order},
                              operands.first(3), output, {});
  const Params& p = dense.params;
  const bool recurrent = operands.size() > 3;
  return {{.query = p.query,
           .key = p.key,
           .value = p.value,
           .output = p.output,
           .state = recurrent ? ToStrided(operands[3]) : Strided{},
           .normaliser = recurrent ? ToStrided(operands[4]) : Strided{},
           .batch = p.batch,
           .kv_heads = p.kv_heads,
           .group = p.group,
           .head_step = p.head_step,
           .group_step = p.group_step,
           .queries = p.queries,
           .keys = p.keys,
           .head_dim = dense.head_dim,
           .value_dim = dense.value_dim,
           .epsilon = static_cast<float>(op.epsilon),
           .causal = op.causal},
          dense.dtype};
}

RecurrentCall MakeRecurrentCall(const LinearAttention& op,
                                std::span<const TensorRef> operands,
                                const TensorRef& output) {
  const auto gate = [&](bool present, size_t i) {
    return present ? Gate{ToStrided(operands[i]), ToTable(operands[i]).format}
                   : Gate{};
  };
  const Extents& q = operands[0].shape;
  const Extents& v = operands[2].shape;
  return {{.query = ToStrided(operands[0]),
           .key = ToStrided(operands[1]),
           .value = ToStrided(operands[2]),
           .output = ToStrided(output),
           .state = operands.size() > op.state_operand()
                        ? ToStrided(operands.back())
                        : Strided{},
           .decay = gate(op.has_decay(), LinearAttention::kDecayOperand),
           .beta = gate(op.has_beta(), op.beta_operand()),
           .batch = Narrow(v[0]),
           .heads = Narrow(v[1]),
           .query_heads = Narrow(q[1]),
           .key_heads = Narrow(operands[1].shape[1]),
           .tokens = Narrow(v[2]),
           .head_dim = Narrow(q[3]),
           .value_dim = Narrow(v[3]),
           .scale = static_cast<float>(op.scale),
           .tiled_heads = op.head_order == HeadOrder::kTiled},
          output.dtype};
}

}  // namespace graft::attention

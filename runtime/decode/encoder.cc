#include "graft/runtime/decode/encoder.h"

#include <algorithm>

#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/decoder/binding.h"
#include "graft/runtime/session.h"

namespace graft {
namespace {

constexpr const char* kEncodePhase = "encode";

// Of each row in `rows`, in that order.
Tensor CopyRows(const Tensor& tensor, const std::vector<int64_t>& rows) {
  Extents shape = tensor.shape();
  const int64_t bytes = tensor.byte_size() / shape[0];
  shape[0] = std::ssize(rows);
  Tensor copy(tensor.dtype(), shape);
  char* to = static_cast<char*>(copy.mutable_data());
  for (const int64_t row : rows)
    to += tensor.bytes().copy(to, bytes, row * bytes);
  return copy;
}

// Floats may be rounded, as features are for a model in half precision.
absl::StatusOr<Tensor> OwnCopy(const Tensor& given, DType dtype) {
  const Tensor typed = given.Cast(dtype);
  if (IsFloat(given.dtype()) != IsFloat(dtype) ||
      (!IsFloat(dtype) && typed.Cast(given.dtype()) != given)) {
    return InvalidArgument("is {}, but the model takes {}", Name(given.dtype()),
                           Name(dtype));
  }
  Tensor copy(dtype, typed.shape());
  typed.bytes().copy(static_cast<char*>(copy.mutable_data()), copy.byte_size());
  return copy;
}

}  // namespace

absl::StatusOr<Request> Request::For(const Graph& encoder, TensorMap given,
                                     int64_t rows) {
  const std::string mask(kAttentionMask);
  if (const auto ids = given.find(std::string(kInputIds));
      ids != given.end() && !given.contains(mask))
    given[mask] = Tensor::FromInts(DType::kBool, ids->second.shape(), {1});
  Request request{.rows = rows};
  GRAFT_ASSIGN_OR_RETURN(request.sizes, BindSizes(encoder, given));
  for (const Value input : encoder.body.parameters()) {
    const Node& node = encoder.body.node(input);
    const std::string where = "input " + Quote(node.name);
    Tensor& tensor = given.at(node.name);
    if (tensor.size() == 0) return InvalidArgument("{} is empty", where);
    if (node.name == mask) tensor = tensor.Cast(node.types[0].dtype);
    GRAFT_ASSIGN_OR_RETURN(request.inputs[node.name],
                           In(where, OwnCopy(tensor, node.types[0].dtype)));
  }
  if (const auto batch = request.sizes.extract(kBatchSymbol);
      batch && batch.mapped() != rows) {
    return InvalidArgument(
        "the encoder's inputs have {} rows; the batch has {}", batch.mapped(),
        rows);
  }
  return request;
}

Request Request::Row(const Graph& encoder, int64_t row, int64_t count) const {
  Request one{inputs, sizes, count};
  const Dim batch =
      encoder.symbols.contains(kBatchSymbol) ? Dim::Symbol(kBatchSymbol) : rows;
  for (auto& [name, tensor] : one.inputs) {
    const Shape& shape = encoder.body.type(encoder.FindParameter(name)).shape;
    if (!shape.empty() && shape[0] == batch)
      tensor = CopyRows(tensor, std::vector(count, row));
  }
  return one;
}

absl::StatusOr<TensorMap> PadTokens(const Graph& encoder,
                                    std::span<const Tokens> tokens,
                                    int64_t pad) {
  if (!encoder.FindParameter(kInputIds).valid())
    return InvalidArgument("the encoder takes no {}", kInputIds);
  size_t width = 0;
  for (const Tokens& row : tokens) width = std::max(width, row.size());
  Tokens ids;
  Tokens mask;
  for (const Tokens& row : tokens) {
    if (row.empty()) {
      return InvalidArgument("there are no tokens for sequence {}",
                             &row - tokens.data());
    }
    if (row.size() < width && !encoder.FindParameter(kAttentionMask).valid()) {
      return InvalidArgument(
          "the encoder takes no {}, so its rows must have one length",
          kAttentionMask);
    }
    ids.insert(ids.end(), row.begin(), row.end());
    mask.resize(ids.size(), 1);
    ids.resize(ids.size() + width - row.size(), pad);
    mask.resize(ids.size(), 0);
  }
  const Extents shape = {std::ssize(tokens), static_cast<int64_t>(width)};
  return TensorMap{
      {std::string(kInputIds), Tensor::FromInts(DType::kI64, shape, ids)},
      {std::string(kAttentionMask),
       Tensor::FromInts(DType::kI64, shape, mask)}};
}

absl::StatusOr<std::unique_ptr<Encoder>> Encoder::Create(
    const Graph& model, const std::map<std::string, Buffer>& outputs,
    const DecoderOptions& options, Device& device) {
  GRAFT_ASSIGN_OR_RETURN(
      Graph graph, SubstituteSymbols(model, {{kBatchSymbol, options.batch}}));
  graph.symbols.erase(kBatchSymbol);
  std::unique_ptr<Encoder> encoder(new Encoder(device));
  LoweringOptions layout;
  std::vector<Buffer> buffers;
  for (const Value input : graph.body.parameters()) {
    const Node& node = graph.body.node(input);
    layout.inputs.push_back({static_cast<int>(buffers.size())});
    GRAFT_ASSIGN_OR_RETURN(
        buffers.emplace_back(),
        In("input " + Quote(node.name),
           AllocateFor(device, node.types[0], graph.symbols)));
    encoder->inputs_[node.name] = buffers.back();
  }
  for (const std::string& name : graph.result_names) {
    layout.outputs.push_back({static_cast<int>(buffers.size())});
    buffers.push_back(outputs.at(name));
  }
  // Pins and measurements name the decoder's sites.
  ArmRequest arm = options.arm.policy;
  arm.kernel = options.arm.kernel;
  const Phase phase{kEncodePhase};
  Pipeline pipeline =
      PipelineFor(device.info(),
                  {.arm = arm, .phases = {phase}, .fusions = options.fusions},
                  options.observer);
  pipeline.expose_overflow = ComputesInF16(graph);
  GRAFT_ASSIGN_OR_RETURN(encoder->remarks_, pipeline.Optimise(graph));
  GRAFT_ASSIGN_OR_RETURN(
      encoder->plan_,
      PlacedPlan::Create(pipeline, graph, phase, layout, buffers, device));
  AmendRemarks(encoder->plan_->plan().replacements(), phase.name,
               encoder->remarks_);
  return encoder;
}

absl::Status Encoder::Run(const Request& request) {
  for (const auto& [name, tensor] : request.inputs) {
    GRAFT_RETURN_IF_ERROR(device_.Write(inputs_.at(name).get(), tensor.data(),
                                        tensor.byte_size()));
  }
  absl::Status status = plan_->Launch(request.sizes);
  status.Update(plan_->Wait());
  return status;
}

}  // namespace graft

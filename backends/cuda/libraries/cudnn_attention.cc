#include "graft/backends/cuda/libraries/cudnn_attention.h"

#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/ir/support/status.h"

#if GRAFT_BUILT_WITH_CUDNN

#include "graft/backends/cuda/libraries/cudnn_front_end.h"

// The front end looks cuDNN's functions up through this.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace graft::cuda {
namespace {

namespace fe = cudnn_frontend;
using attention::BackwardCall;
using attention::Call;

constexpr int kMaxGridRows = 65535;

absl::Status StartFrontEnd() {
  GRAFT_RETURN_IF_ERROR(LoadCudnn().status());
  static std::once_flag once;
  std::call_once(once, [] { fe::cudnn_dlhandle = LoadCudnn()->handle; });
  return absl::OkStatus();
}

// The front end throws when cuDNN lacks a function.
template <class Function>
absl::Status Guarded(Function function) {
  try {
    fe::error_t error = function();
    return error.is_good() ? absl::OkStatus()
                           : Unavailable("cuDNN: {}", error.get_message());
  } catch (const std::exception& exception) {
    return Unavailable("cuDNN: {}", exception.what());
  }
}

struct Operand {
  attention::Strided at;
  Extents shape;

  // cuDNN wants a stride even for an axis of extent 1.
  Extents Strides() const {
    Extents strides = {at.batch, at.head, at.token, at.channel};
    for (size_t axis = strides.size() - 1; axis-- > 0;) {
      if (shape[axis] == 1) strides[axis] = strides[axis + 1] * shape[axis + 1];
    }
    return strides;
  }
};

// The places of a call's operands. cuDNN knows them by those, from 1.
enum Place : uint8_t {
  kQuery,
  kKey,
  kValue,
  kOutput,
  kOutputGradient,
  kQueryGradient,
  kKeyGradient,
  kValueGradient,
  kLogSumExp,
  // A forward call may have these in place of the gradients.
  kKeyLengths = kOutputGradient,
  kQueryLengths = kQueryGradient
};

bool HasLengths(const attention::Params& p) {
  return p.key_length.data != nullptr;
}

std::vector<Operand> Operands(const Call& call) {
  const attention::Params& p = call.params;
  const int64_t heads = int64_t{p.kv_heads} * p.group;
  std::vector<Operand> all = {
      {p.query, {p.batch, heads, p.queries, call.head_dim}},
      {p.key, {p.batch, p.kv_heads, p.keys, call.head_dim}},
      {p.value, {p.batch, p.kv_heads, p.keys, call.value_dim}},
      {p.output, {p.batch, heads, p.queries, call.value_dim}}};
  if (!HasLengths(p)) return all;
  auto* lengths = static_cast<int*>(const_cast<void*>(p.key_length.data));
  for (int* first : {lengths, lengths + RoundUp(p.batch, 4)})
    all.push_back({{first, 1, 1, 1, 1}, {p.batch, 1, 1, 1}});
  return all;
}

std::vector<Operand> Operands(const BackwardCall& call) {
  const attention::Params& p = call.forward.params;
  std::vector<Operand> all = Operands(call.forward);
  attention::Strided log_sum_exp = p.log_sum_exp;
  log_sum_exp.channel = 1;
  all.insert(all.end(), {{call.output_gradient, all[kOutput].shape},
                         {call.query_gradient, all[kQuery].shape},
                         {call.key_gradient, all[kKey].shape},
                         {call.value_gradient, all[kValue].shape},
                         {log_sum_exp, {p.batch, call.heads(), p.queries, 1}}});
  return all;
}

const Call* Forward(const Call& call) { return &call; }
const Call* Forward(const BackwardCall& call) { return &call.forward; }

bool IsDenseAndAligned(const Operand& operand) {
  return operand.at.data != nullptr &&
         reinterpret_cast<uintptr_t>(operand.at.data) % 16 == 0 &&
         operand.Strides() ==
             TensorRef::Dense(nullptr, DType::kF32, operand.shape).strides;
}

// What the kernel's envelope cannot say.
absl::Status CheckSupport(const Call& call, std::span<const Operand> operands) {
  const attention::Params& p = call.params;
  const bool backward = operands.size() > kLogSumExp;
  for (const Operand& operand :
       operands.first(backward ? kLogSumExp : kKeyLengths)) {
    const Extents strides = operand.Strides();
    if (CopyBytes(operand.at, call.dtype, static_cast<int>(operand.shape[3])) <
            16 ||
        *std::min_element(strides.begin(), strides.end()) <= 0 ||
        Product(operand.shape) == 0)
      return Unavailable(
          "cuDNN needs distinct rows that are aligned to 16 bytes");
  }
  if (backward && !IsDenseAndAligned(operands[kLogSumExp]))
    return Unavailable("cuDNN needs a dense, aligned log-sum-exp");
  for (const auto& [refused, what] :
       {std::pair(!IsHalf(call.dtype), "this type"),
        // It plans for those, and then fails to launch.
        {std::max(p.batch, p.kv_heads * p.group) > kMaxGridRows,
         "more than 65,535 batch entries or heads"},
        {!(p.scale > 0), "a scale that is not positive"},
        {p.group_step != 1 && p.group > 1, "tiled heads"},
        {p.window > 0 && !p.causal, "a window without a causal mask"},
        {p.causal && p.queries > p.keys, "rows with no visible key"},
        {p.empty_row == attention::kNanIsZero, "a guard against NaN"},
        // There the front end uploads the lengths from a temporary, which a
        // captured call would read after it is gone.
        {backward && p.keys % 128 != 0 &&
             fe::detail::get_backend_version() <= 91500,
         "keys that are no multiple of 128, up to version 9.15"},
        {!backward && p.log_sum_exp.data != nullptr, "log-sum-exp"}}) {
    if (refused) return Unavailable("cuDNN does not take {}", what);
  }
  return absl::OkStatus();
}

template <class Options>
Options OptionsFor(const attention::Params& p) {
  Options options;
  options.set_attn_scale(p.scale);
  if (p.causal) {
    options
        .set_diagonal_alignment(p.queries == p.keys && !HasLengths(p)
                                    ? fe::DiagonalAlignment_t::TOP_LEFT
                                    : fe::DiagonalAlignment_t::BOTTOM_RIGHT)
        .set_diagonal_band_right_bound(0);
  }
  if (p.window > 0 && p.window < p.keys)
    options.set_diagonal_band_left_bound(p.window);
  return options;
}

void Describe(const Call& call, std::span<const Operand> operands,
              fe::graph::Graph& graph) {
  graph
      .set_io_data_type(call.dtype == DType::kF16 ? fe::DataType_t::HALF
                                                  : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto place = [&](Place i, auto tensor) {
    tensor->set_uid(i + 1)
        .set_dim(operands[i].shape)
        .set_stride(operands[i].Strides());
    if (i == kLogSumExp) tensor->set_data_type(fe::DataType_t::FLOAT);
    return tensor;
  };
  const auto input = [&](Place i) {
    return place(i, graph.tensor(fe::graph::Tensor_attributes()));
  };
  if (operands.size() <= kLogSumExp) {
    auto options = OptionsFor<fe::graph::SDPA_attributes>(call.params);
    if (HasLengths(call.params)) {
      const auto lengths = [&](Place i) {
        auto tensor = input(i);
        tensor->set_data_type(fe::DataType_t::INT32);
        return tensor;
      };
      options.set_padding_mask(true)
          .set_seq_len_kv(lengths(kKeyLengths))
          .set_seq_len_q(lengths(kQueryLengths));
    }
    const auto results = graph.sdpa(input(kQuery), input(kKey), input(kValue),
                                    options.set_generate_stats(false));
    place(kOutput, results[0])->set_output(true);
    return;
  }
  const auto results = graph.sdpa_backward(
      input(kQuery), input(kKey), input(kValue), input(kOutput),
      input(kOutputGradient), input(kLogSumExp),
      OptionsFor<fe::graph::SDPA_backward_attributes>(call.params));
  for (const Place i : {kQueryGradient, kKeyGradient, kValueGradient})
    place(i, results[i - kQueryGradient])->set_output(true);
}

std::string KeyOf(const Call& call, std::span<const Operand> operands) {
  const attention::Params& p = call.params;
  std::string key =
      fmt::format("{} {} {} {}", Name(call.dtype), p.scale, p.causal, p.window);
  for (const Operand& operand : operands) {
    const Extents strides = operand.Strides();
    for (size_t axis = 0; axis < strides.size(); ++axis)
      key += fmt::format(" {}:{}", operand.shape[axis], strides[axis]);
  }
  return key;
}

}  // namespace

absl::Status CheckCudnnSupport(const Call& call) {
  return CheckSupport(call, Operands(call));
}

struct Cudnn::Built {
  fe::graph::Graph graph;
};

template <class Either>
Cudnn::Outcome Cudnn::Build(const Either& call) {
  const Gpu::Scope scope(gpu_);
  const RelaxedCapture relaxed;
  if (handle_ == nullptr) {
    cudnnHandle_t created = nullptr;
    GRAFT_RETURN_IF_ERROR(Guarded([&] {
      return fe::detail::create_handle(&created) == CUDNN_STATUS_SUCCESS
                 ? fe::error_t{}
                 : fe::error_t{fe::error_code_t::HANDLE_ERROR,
                               "it does not start"};
    }));
    handle_.reset(created, fe::detail::destroy_handle);
  }
  std::shared_ptr<Built> built;
  GRAFT_RETURN_IF_ERROR(Guarded([&] {
    built = std::make_shared<Built>();
    Describe(*Forward(call), Operands(call), built->graph);
    return built->graph.build(handle_.get(), {fe::HeurMode_t::A});
  }));
  return built;
}

template <class Either>
absl::StatusOr<CudnnPlan<Either>> Cudnn::PlanEither(const Either& call) {
  GRAFT_RETURN_IF_ERROR(StartFrontEnd());
  const std::vector<Operand> operands = Operands(call);
  GRAFT_RETURN_IF_ERROR(CheckSupport(*Forward(call), operands));
  const std::scoped_lock lock(mutex_);
  const auto [entry, added] =
      plans_.try_emplace(KeyOf(*Forward(call), operands));
  if (added) entry->second = Build(call);
  GRAFT_RETURN_IF_ERROR(entry->second.status());
  const std::shared_ptr<Built> built = *entry->second;
  const auto launch = [this, built](const Either& own, void* workspace,
                                    StreamHandle stream) {
    const Gpu::Scope scope(gpu_);
    std::unordered_map<int64_t, void*> addresses;
    for (const Operand& operand : Operands(own))
      addresses.emplace(addresses.size() + 1, operand.at.data);
    const std::scoped_lock inner(mutex_);
    return Guarded([&] {
      fe::detail::set_stream(handle_.get(), stream);
      return built->graph.execute(handle_.get(), addresses, workspace);
    });
  };
  return CudnnPlan<Either>{built->graph.get_workspace_size(), launch};
}

absl::StatusOr<CudnnPlan<Call>> Cudnn::Plan(const Call& call) {
  return PlanEither(call);
}

absl::StatusOr<CudnnPlan<BackwardCall>> Cudnn::Plan(const BackwardCall& call) {
  return PlanEither(call);
}

}  // namespace graft::cuda

#else

namespace graft::cuda {

absl::Status CheckCudnnSupport(const attention::Call&) {
  return CudnnVersion().status();
}

absl::StatusOr<CudnnPlan<attention::Call>> Cudnn::Plan(const attention::Call&) {
  return CudnnVersion().status();
}

absl::StatusOr<CudnnPlan<attention::BackwardCall>> Cudnn::Plan(
    const attention::BackwardCall&) {
  return CudnnVersion().status();
}

}  // namespace graft::cuda

#endif

#include "graft/bench/dense_decode.h"

#include <cmath>

#include "graft/backends/catalog.h"
#include "graft/backends/reference/reference.h"
#include "graft/ir/support/status.h"
#include "graft/passes/gate.h"

namespace graft::bench {

absl::StatusOr<DenseDecode> DenseDecode::Create(Harness& harness,
                                                const DecodeShape& shape,
                                                int64_t capacity) {
  DenseDecode bench(harness, shape, capacity);
  const int64_t outputs =
      shape.batch * shape.heads * shape.queries * shape.head_dim;
  GRAFT_ASSIGN_OR_RETURN(
      bench.caches_,
      harness.RandomRotation(
          shape.dtype,
          2 * shape.batch * shape.kv_heads * capacity * shape.head_dim, 1,
          static_cast<double>(shape.keys) / static_cast<double>(capacity)));
  GRAFT_ASSIGN_OR_RETURN(bench.query_, harness.Random(shape.dtype, outputs));
  GRAFT_ASSIGN_OR_RETURN(bench.output_,
                         harness.gpu().Allocate(outputs * SizeOf(shape.dtype)));
  GRAFT_ASSIGN_OR_RETURN(bench.length_, harness.Upload(Tensor::FromInts(
                                            DType::kI64, {}, {shape.keys})));
  GRAFT_RETURN_IF_ERROR(bench.ComputeExpected());
  return bench;
}

float DenseDecode::scale() const {
  return 1 / std::sqrt(static_cast<float>(shape_.head_dim));
}

DenseDecode::Tensors DenseDecode::Operands(int64_t turn) const {
  const Extents rows = {shape_.batch, shape_.heads, shape_.queries,
                        shape_.head_dim};
  const TensorRef key = TensorRef::Dense(
      caches_.At(turn), shape_.dtype,
      {shape_.batch, shape_.kv_heads, capacity_, shape_.head_dim});
  return {TensorRef::Dense(query_.get(), shape_.dtype, rows), key,
          TensorRef::Dense(key.At(key.size()), shape_.dtype, key.shape),
          TensorRef::Dense(output_.get(), shape_.dtype, rows)};
}

attention::Call DenseDecode::Call(int64_t turn) const {
  const Tensors t = Operands(turn);
  Attention op{.scale = scale()};
  if (capacity_ != shape_.keys) op.inputs = {AttentionInput::kKeyLength};
  return attention::MakeCall(
      op,
      std::array{t.query, t.key, t.value,
                 TensorRef::Dense(length_.get(), DType::kI64, {})},
      t.output, {});
}

cuda::DensePlan DenseDecode::Plan(const cuda::FlashTuning& tuning) const {
  attention::Call call = Call(0);
  std::vector<KernelEnvelope> own = BuiltinKernels();
  std::erase_if(own, [](const KernelEnvelope& kernel) {
    return kernel.library == kCudnn;
  });
  const Tensors t = Operands(0);
  const AttentionProblem problem = DescribeProblem(
      Attention{}, std::array{t.query.type(), t.key.type(), t.value.type()});
  call.kernel =
      ChooseKernel(problem, {own, {harness_->gpu().info()}}, Backend::kCuda)
          .kernel;
  return {call, harness_->gpu().limits(), nullptr, tuning};
}

absl::Status DenseDecode::ComputeExpected() {
  const Tensors t = Operands(0);
  const Extents rows = {1, shape_.heads / shape_.kv_heads, shape_.queries,
                        shape_.head_dim};
  const Extents keys = {1, 1, shape_.keys, shape_.head_dim};
  for (const int64_t head : {int64_t{0}, shape_.batch * shape_.kv_heads - 1}) {
    std::vector<reference::Array> operands;
    for (const auto& [data, shape] :
         {std::pair(t.query.At(head * Product(rows)), rows),
          {t.key.At(head * t.key.strides[1]), keys},
          {t.value.At(head * t.value.strides[1]), keys}}) {
      GRAFT_ASSIGN_OR_RETURN(const Tensor tensor,
                             harness_->Download(data, shape_.dtype, shape));
      operands.push_back(reference::Array::From(tensor));
    }
    GRAFT_ASSIGN_OR_RETURN(reference::Array result,
                           reference::Attend({.scale = scale()}, operands));
    expected_.push_back(std::move(result.values));
  }
  return absl::OkStatus();
}

absl::StatusOr<double> DenseDecode::CheckAndTime(const cuda::DensePlan& plan) {
  GRAFT_ASSIGN_OR_RETURN(const DenseRunner run, harness_->Prepare(plan));
  const auto call = [&](int64_t turn) { return run(Call(turn)); };
  const TensorRef output = Operands(0).output;
  GRAFT_RETURN_IF_ERROR(harness_->gpu().Fill(
      output.data, 0xff, output.size() * SizeOf(output.dtype),
      harness_->stream()));
  GRAFT_RETURN_IF_ERROR(call(0));
  const int64_t count = std::ssize(expected_[0]);
  error_ = 0;
  for (const int last : {0, 1}) {
    GRAFT_ASSIGN_OR_RETURN(
        const Tensor got,
        harness_->Download(output.At(last * (output.size() - count)),
                           output.dtype, {count}));
    GRAFT_ASSIGN_OR_RETURN(const double error,
                           CheckResult(got, {{count}, expected_[last]}));
    error_ = std::max(error_, error);
  }
  return harness_->Time(caches_.turns(), call);
}

absl::StatusOr<double> DenseDecode::TimeGraft(const cuda::FlashTuning& tuning) {
  return CheckAndTime(Plan(tuning));
}

absl::StatusOr<double> DenseDecode::TimeCudnn() {
  attention::Call call = Call(0);
  call.kernel = kCudnn;
  GRAFT_RETURN_IF_ERROR(harness_->cudnn().Plan(call).status());
  return CheckAndTime({call, harness_->gpu().limits(), &harness_->cudnn()});
}

absl::StatusOr<double> DenseDecode::TimeRead() {
  return harness_->ReadLimit(caches_, caches_.bytes);
}

absl::StatusOr<DecodeResult> MeasureDecode(int gpu, const DecodeShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                         DenseDecode::Create(harness, shape, shape.keys));
  DecodeResult result{shape};
  GRAFT_ASSIGN_OR_RETURN(result.read, bench.TimeRead());
  GRAFT_ASSIGN_OR_RETURN(result.graft, bench.TimeGraft());
  result.error = bench.error();
  if (const absl::StatusOr<double> cudnn = bench.TimeCudnn(); cudnn.ok()) {
    result.cudnn = *cudnn;
  } else {
    result.cudnn_refusal = Message(cudnn.status());
  }
  return result;
}

}  // namespace graft::bench

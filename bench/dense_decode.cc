#include "graft/bench/dense_decode.h"

#include <cmath>

#include "graft/backends/catalog.h"
#include "graft/backends/reference/reference.h"
#include "graft/bench/packed_decode.h"
#include "graft/ir/support/status.h"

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

FlashArguments DenseDecode::Arguments(int64_t turn,
                                      std::string_view kernel) const {
  const Extents rows = {shape_.batch, shape_.heads, shape_.queries,
                        shape_.head_dim};
  const TensorRef key = TensorRef::Dense(
      caches_.At(turn), shape_.dtype,
      {shape_.batch, shape_.kv_heads, capacity_, shape_.head_dim});
  return {
      .query = TensorRef::Dense(query_.get(), shape_.dtype, rows),
      .key = key,
      .value = TensorRef::Dense(key.At(key.size()), shape_.dtype, key.shape),
      .output = TensorRef::Dense(output_.get(), shape_.dtype, rows),
      .options = {.scale = 1 / std::sqrt(shape_.head_dim),
                  .kernel = std::string(kernel)}};
}

KernelCall DenseDecode::WithLiveLength(KernelCall call) const {
  if (capacity_ != shape_.keys)
    std::get<attention::Call>(call.of).params.key_length = {length_.get(), 0,
                                                            true};
  return call;
}

absl::StatusOr<cuda::Launches> DenseDecode::Tune(
    const cuda::FlashTuning& tuning, std::string_view kernel) const {
  GRAFT_ASSIGN_OR_RETURN(CheckedCall checked, CheckCall(Arguments(0, kernel)));
  checked.call = WithLiveLength(checked.call);
  return harness_->Tune(std::move(checked), {.dense = {.tuning = tuning}});
}

absl::Status DenseDecode::ComputeExpected() {
  const FlashArguments t = Arguments(0);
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
                           reference::Attend(t.options, operands));
    expected_.push_back(std::move(result.values));
  }
  return absl::OkStatus();
}

absl::StatusOr<CallTimes> DenseDecode::CheckAndTime(const Turn& call) {
  const TensorRef output = Arguments(0).output;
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
  return harness_->TimeBothWays(caches_.turns(), call);
}

absl::StatusOr<CallTimes> DenseDecode::TimeCall(std::string_view kernel) {
  GRAFT_ASSIGN_OR_RETURN(const std::string runs,
                         harness_->KernelOf(Arguments(0, kernel)));
  if (!kernel.empty() && runs != kernel)
    return Unavailable("{} refuses the call", kernel);
  return CheckAndTime(
      [&](int64_t turn) { return harness_->Call(Arguments(turn, kernel)); });
}

absl::StatusOr<CallTimes> DenseDecode::Time(const cuda::Launches& launches) {
  GRAFT_ASSIGN_OR_RETURN(const PlanRunner run, harness_->Load(launches));
  return CheckAndTime([&](int64_t turn) {
    return run(WithLiveLength(BindCall(Arguments(turn))));
  });
}

absl::StatusOr<double> DenseDecode::TimeRead() {
  return harness_->ReadLimit(caches_, caches_.bytes);
}

namespace {

absl::StatusOr<DecodeResult> MeasureDense(Harness& harness,
                                          const DecodeShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(DenseDecode bench,
                         DenseDecode::Create(harness, shape, shape.keys));
  DecodeResult result{shape};
  GRAFT_ASSIGN_OR_RETURN(result.read, bench.TimeRead());
  GRAFT_ASSIGN_OR_RETURN(result.kernel, harness.KernelOf(bench.Arguments(0)));
  GRAFT_ASSIGN_OR_RETURN(result.graft, bench.TimeCall());
  result.error = bench.error();
  if (const auto cudnn = bench.TimeCall(kCudnn); cudnn.ok()) {
    result.cudnn = *cudnn;
  } else {
    result.cudnn_refusal = Message(cudnn.status());
  }
  return result;
}

}  // namespace

absl::StatusOr<DecodeResult> MeasureDecode(int gpu, const DecodeShape& shape) {
  GRAFT_ASSIGN_OR_RETURN(Harness harness, Harness::Open(gpu));
  GRAFT_ASSIGN_OR_RETURN(DecodeResult result, MeasureDense(harness, shape));
  if (shape.queries != 1) return result;
  PackedDecode paged(harness, {.lengths = Extents(shape.batch, shape.keys),
                               .page_size = 16,
                               .rows = shape});
  GRAFT_ASSIGN_OR_RETURN(result.paged, In("pages", paged.Time()));
  return result;
}

}  // namespace graft::bench

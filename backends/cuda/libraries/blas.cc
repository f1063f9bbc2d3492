#include "graft/backends/cuda/libraries/blas.h"

#include <absl/cleanup/cleanup.h>
#include <cublasLt.h>

#include "graft/backends/cuda/driver/dynamic_library.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

// What NVIDIA recommends for Hopper.
constexpr size_t kWorkspaceBytes = size_t{32} << 20;
// The grid limit of batched kernels.
constexpr int64_t kMaxBatch = 65535;

// clang-format off
#define GRAFT_BLAS_FUNCTIONS(X) \
  X(cublasLtGetVersion) X(cublasLtGetStatusName) X(cublasLtCreate) \
  X(cublasLtDestroy) X(cublasLtMatmul) X(cublasLtMatmulDescCreate) \
  X(cublasLtMatmulDescDestroy) X(cublasLtMatmulDescSetAttribute) \
  X(cublasLtMatrixLayoutCreate) X(cublasLtMatrixLayoutDestroy) \
  X(cublasLtMatrixLayoutSetAttribute) X(cublasLtMatmulPreferenceCreate) \
  X(cublasLtMatmulPreferenceDestroy) X(cublasLtMatmulPreferenceSetAttribute) \
  X(cublasLtMatmulAlgoGetHeuristic)
// clang-format on

struct BlasApi {
  GRAFT_BLAS_FUNCTIONS(GRAFT_DECLARE_FUNCTION)
};

const absl::StatusOr<BlasApi>& LoadBlas() {
  static const auto* const kApi =
      new absl::StatusOr<BlasApi>([]() -> absl::StatusOr<BlasApi> {
        // The same major version as NVRTC, which was picked to suit the driver.
        GRAFT_ASSIGN_OR_RETURN(const CompilerInfo compiler, DescribeCompiler());
        GRAFT_ASSIGN_OR_RETURN(
            DynamicLibrary library,
            DynamicLibrary::Open(
                {"libcublasLt.so." +
                 compiler.version.substr(0, compiler.version.find('.'))}));
        BlasApi api;
        GRAFT_BLAS_FUNCTIONS(GRAFT_BIND_FUNCTION)
        GRAFT_RETURN_IF_ERROR(library.status());
        return api;
      }());
  return *kApi;
}

const BlasApi& Api() { return *LoadBlas(); }

absl::Status Check(cublasStatus_t status, const char* call) {
  return status == CUBLAS_STATUS_SUCCESS
             ? absl::OkStatus()
             : Internal("{}: {}", call, Api().cublasLtGetStatusName(status));
}

#define GRAFT_BLAS(function, ...) \
  GRAFT_RETURN_IF_ERROR(Check(Api().function(__VA_ARGS__), #function))

cudaDataType_t DataType(DType dtype) {
  if (IsHalf(dtype)) return dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == DType::kF32 ? CUDA_R_32F : CUDA_R_64F;
}

// A batch of column-major matrices, as they lie in memory.
struct Stored {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t pitch = 0;
  int64_t stride = 0;
  int32_t count = 0;
  uint32_t alignment = 0;

  bool operator==(const Stored&) const = default;
};

uint32_t CommonAlignment(const void* address, uint64_t distances = 0) {
  const uint64_t bits = reinterpret_cast<uintptr_t>(address) | distances | 256;
  return static_cast<uint32_t>(bits & -bits);
}

Stored StoredAs(const TensorRef& tensor, const MatrixLayout& layout,
                const SymbolValues& sizes) {
  Stored stored{tensor.shape[layout.transposed ? 1 : 2],
                tensor.shape[layout.transposed ? 2 : 1],
                layout.pitch.Evaluate(sizes).value_or(0),
                tensor.shape[0] > 1 ? tensor.strides[0] : 0,
                static_cast<int32_t>(tensor.shape[0])};
  stored.alignment = CommonAlignment(
      tensor.data, (stored.pitch | stored.stride) * SizeOf(tensor.dtype));
  return stored;
}

}  // namespace

// cuBLASLt is column-major, so it is asked for the transposed product: its A is
// our right operand, and its B our left.
struct BlasProduct::Algorithm {
  Algorithm() = default;
  Algorithm(const Algorithm&) = delete;
  Algorithm& operator=(const Algorithm&) = delete;
  ~Algorithm() {
    if (operation != nullptr) Api().cublasLtMatmulDescDestroy(operation);
    for (cublasLtMatrixLayout_t matrix : matrices) {
      if (matrix != nullptr) Api().cublasLtMatrixLayoutDestroy(matrix);
    }
  }

  absl::Status DescribeOperands(DType dtype,
                                const std::array<MatrixLayout, 4>& layouts) {
    const bool wide = dtype == DType::kF64;
    GRAFT_BLAS(cublasLtMatmulDescCreate, &operation,
               wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
               wide ? CUDA_R_64F : CUDA_R_32F);
    for (const int i : {0, 1}) {
      const cublasOperation_t turn =
          layouts[i].transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      GRAFT_BLAS(
          cublasLtMatmulDescSetAttribute, operation,
          i == 0 ? CUBLASLT_MATMUL_DESC_TRANSB : CUBLASLT_MATMUL_DESC_TRANSA,
          &turn, sizeof(turn));
    }
    for (size_t i = 0; i < stored.size(); ++i) {
      const Stored& s = stored[i];
      GRAFT_BLAS(cublasLtMatrixLayoutCreate, &matrices[i], DataType(dtype),
                 s.rows, s.columns, s.pitch);
      GRAFT_BLAS(cublasLtMatrixLayoutSetAttribute, matrices[i],
                 CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &s.count, sizeof(s.count));
      GRAFT_BLAS(cublasLtMatrixLayoutSetAttribute, matrices[i],
                 CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &s.stride,
                 sizeof(s.stride));
    }
    return absl::OkStatus();
  }

  // The heuristic looks at the address too, for its alignment.
  absl::Status SetBias(const void* bias) const {
    const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
    GRAFT_BLAS(cublasLtMatmulDescSetAttribute, operation,
               CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof(epilogue));
    GRAFT_BLAS(cublasLtMatmulDescSetAttribute, operation,
               CUBLASLT_MATMUL_DESC_BIAS_POINTER,
               static_cast<const void*>(&bias), sizeof(bias));
    return absl::OkStatus();
  }

  absl::Status Choose(const Blas& blas) {
    cublasLtMatmulPreference_t preference = nullptr;
    GRAFT_BLAS(cublasLtMatmulPreferenceCreate, &preference);
    const absl::Cleanup destroy = [&] {
      Api().cublasLtMatmulPreferenceDestroy(preference);
    };
    GRAFT_BLAS(cublasLtMatmulPreferenceSetAttribute, preference,
               CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &kWorkspaceBytes,
               sizeof(kWorkspaceBytes));
    // Partial sums must not be rounded to half precision.
    for (const auto& [attribute, value] :
         {std::pair<cublasLtMatmulPreferenceAttributes_t, uint32_t>(
              CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
              CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE),
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, stored[1].alignment},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, stored[0].alignment},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, stored[3].alignment},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, stored[2].alignment}}) {
      GRAFT_BLAS(cublasLtMatmulPreferenceSetAttribute, preference, attribute,
                 &value, sizeof(value));
    }
    int found = 0;
    GRAFT_BLAS(cublasLtMatmulAlgoGetHeuristic, blas.handle.get(), operation,
               matrices[1], matrices[0], matrices[3], matrices[2], preference,
               1, &choice, &found);
    return found > 0 ? absl::OkStatus()
                     : Internal("cuBLASLt has no algorithm for this product");
  }

  std::array<Stored, 4> stored;
  uint32_t bias_alignment = 0;
  cublasLtMatmulDesc_t operation = nullptr;
  std::array<cublasLtMatrixLayout_t, 4> matrices = {};
  cublasLtMatmulHeuristicResult_t choice = {};
};

absl::StatusOr<std::string> BlasVersion() {
  GRAFT_RETURN_IF_ERROR(LoadBlas().status());
  const size_t version = Api().cublasLtGetVersion();
  return fmt::format("{}.{}", version / 10000, version / 100 % 100);
}

absl::StatusOr<Blas> Blas::Open(const Gpu& gpu) {
  GRAFT_RETURN_IF_ERROR(LoadBlas().status());
  const Gpu::Scope scope(gpu);
  cublasLtHandle_t handle = nullptr;
  GRAFT_BLAS(cublasLtCreate, &handle);
  Blas blas{std::shared_ptr<cublasLtContext>(handle, Api().cublasLtDestroy),
            nullptr};
  GRAFT_ASSIGN_OR_RETURN(blas.workspace, gpu.Allocate(kWorkspaceBytes));
  return blas;
}

bool BlasProduct::TakeOperands(const Instruction& instruction) {
  const std::vector<View>& inputs = instruction.inputs;
  if (std::holds_alternative<MatMul>(instruction.op)) {
    views_ = {inputs[0], inputs[1], instruction.output, instruction.output};
    return instruction.output.rank() == 3;
  }
  const auto* fused = std::get_if<FusedRegion>(&instruction.op);
  if (fused == nullptr || fused->kind != Fused::Kind::kAddmm) return false;
  const auto& [rows, weights, bias, residual] = fused->addmm;
  has_residual_ = residual.has_value();
  if (bias) bias_ = inputs[*bias];
  views_ = {inputs[rows], inputs[weights], instruction.output,
            residual ? inputs[*residual] : instruction.output};
  return std::ranges::all_of(views_, [](View& view) {
    const std::optional<View> matrix = view.Reshaped(
        {1, ElementCount({view.shape.begin(), view.shape.end() - 1}),
         view.shape.back()});
    if (matrix) view = *matrix;
    return matrix.has_value();
  });
}

std::optional<BlasProduct> BlasProduct::For(const Instruction& instruction,
                                            const Program& program) {
  BlasProduct product;
  if (!product.TakeOperands(instruction) ||
      !IsArithmeticFloat(instruction.output.dtype) ||
      product.views_[2].shape[0].Bounds(program.symbols).max > kMaxBatch ||
      product.views_[0].shape[2].Bounds(program.symbols).min < 1) {
    return std::nullopt;
  }
  for (size_t i = 0; i < product.views_.size(); ++i) {
    const View& view = product.views_[i];
    const auto layout =
        BlasLayout(view.shape[1], view.shape[2], view.strides[1],
                   view.strides[2], program.symbols);
    // The library takes its sizes from the host, so it cannot follow a live
    // one.
    if (!layout || (i >= 2 && layout->transposed) ||
        UsesAny(view, program.live) ||
        !ProveLessEqual(0, view.strides[0], program.symbols)) {
      return std::nullopt;
    }
    product.layouts_[i] = *layout;
  }
  if (product.bias_ && UsesAny(*product.bias_, program.live))
    return std::nullopt;
  return LoadBlas().ok() ? std::optional(product) : std::nullopt;
}

absl::Status BlasProduct::Launch(const Blas& blas,
                                 std::span<void* const> buffers,
                                 const SymbolValues& sizes,
                                 StreamHandle stream) {
  std::array<TensorRef, 4> tensors;
  std::array<Stored, 4> stored;
  for (size_t i = 0; i < views_.size(); ++i) {
    tensors[i] = views_[i].Resolve(buffers, sizes);
    stored[i] = StoredAs(tensors[i], layouts_[i], sizes);
  }
  if (tensors[2].size() == 0) return absl::OkStatus();
  const void* bias = bias_ ? bias_->Resolve(buffers, sizes).data : nullptr;
  const DType dtype = tensors[2].dtype;
  if (algorithm_ == nullptr || algorithm_->stored != stored ||
      algorithm_->bias_alignment != CommonAlignment(bias)) {
    auto algorithm = std::make_shared<Algorithm>();
    algorithm->stored = stored;
    algorithm->bias_alignment = CommonAlignment(bias);
    GRAFT_RETURN_IF_ERROR(algorithm->DescribeOperands(dtype, layouts_));
    if (bias_) GRAFT_RETURN_IF_ERROR(algorithm->SetBias(bias));
    GRAFT_RETURN_IF_ERROR(algorithm->Choose(blas));
    algorithm_ = std::move(algorithm);
  }
  static constexpr double kWideOne = 1;
  static constexpr float kOne = 1;
  static constexpr double kZero = 0;  // As a float, too.
  const void* one =
      dtype == DType::kF64 ? static_cast<const void*>(&kWideOne) : &kOne;
  const Algorithm& a = *algorithm_;
  if (bias_) GRAFT_RETURN_IF_ERROR(a.SetBias(bias));
  GRAFT_BLAS(cublasLtMatmul, blas.handle.get(), a.operation, one,
             tensors[1].data, a.matrices[1], tensors[0].data, a.matrices[0],
             has_residual_ ? one : &kZero, tensors[3].data, a.matrices[3],
             tensors[2].data, a.matrices[2], &a.choice.algo,
             blas.workspace.get(), kWorkspaceBytes, stream);
  return absl::OkStatus();
}

}  // namespace graft::cuda

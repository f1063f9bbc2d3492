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

Stored StoredAs(const TensorRef& tensor, const MatrixLayout& layout,
                const SymbolValues& sizes) {
  Stored stored{tensor.shape[layout.transposed ? 1 : 2],
                tensor.shape[layout.transposed ? 2 : 1],
                layout.pitch.Evaluate(sizes).value_or(0),
                tensor.shape[0] > 1 ? tensor.strides[0] : 0,
                static_cast<int32_t>(tensor.shape[0])};
  const uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data) | 256 |
                        static_cast<uint64_t>((stored.pitch | stored.stride) *
                                              SizeOf(tensor.dtype));
  stored.alignment = static_cast<uint32_t>(bits & -bits);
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
                                const std::array<MatrixLayout, 3>& layouts) {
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
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, stored[2].alignment},
          {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, stored[2].alignment}}) {
      GRAFT_BLAS(cublasLtMatmulPreferenceSetAttribute, preference, attribute,
                 &value, sizeof(value));
    }
    int found = 0;
    GRAFT_BLAS(cublasLtMatmulAlgoGetHeuristic, blas.handle.get(), operation,
               matrices[1], matrices[0], matrices[2], matrices[2], preference,
               1, &choice, &found);
    return found > 0 ? absl::OkStatus()
                     : Internal("cuBLASLt has no algorithm for this product");
  }

  std::array<Stored, 3> stored;
  cublasLtMatmulDesc_t operation = nullptr;
  std::array<cublasLtMatrixLayout_t, 3> matrices = {};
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

std::optional<BlasProduct> BlasProduct::For(const Instruction& instruction,
                                            const Program& program) {
  const View& output = instruction.output;
  if (!std::holds_alternative<MatMul>(instruction.op) ||
      !IsArithmeticFloat(output.dtype) || output.rank() != 3 ||
      output.shape[0].Bounds(program.symbols).max > kMaxBatch ||
      instruction.inputs[0].shape[2].Bounds(program.symbols).min < 1) {
    return std::nullopt;
  }
  BlasProduct product;
  product.instruction_ = &instruction;
  for (size_t i = 0; i < 3; ++i) {
    const View& view = i < 2 ? instruction.inputs[i] : output;
    const auto layout =
        BlasLayout(view.shape[1], view.shape[2], view.strides[1],
                   view.strides[2], program.symbols);
    // The library takes its sizes from the host, so it cannot follow a live
    // one.
    if (!layout || (program.live && view.Uses(program.live->name)) ||
        !ProveLessEqual(0, view.strides[0], program.symbols)) {
      return std::nullopt;
    }
    product.layouts_[i] = *layout;
  }
  return product.layouts_[2].transposed || !LoadBlas().ok()
             ? std::nullopt
             : std::optional(product);
}

absl::Status BlasProduct::Launch(const Blas& blas,
                                 std::span<void* const> buffers,
                                 const SymbolValues& sizes,
                                 StreamHandle stream) {
  const std::array tensors = {instruction_->inputs[0].Resolve(buffers, sizes),
                              instruction_->inputs[1].Resolve(buffers, sizes),
                              instruction_->output.Resolve(buffers, sizes)};
  if (tensors[2].size() == 0) return absl::OkStatus();
  std::array<Stored, 3> stored;
  for (size_t i = 0; i < 3; ++i)
    stored[i] = StoredAs(tensors[i], layouts_[i], sizes);
  const DType dtype = tensors[2].dtype;
  if (algorithm_ == nullptr || algorithm_->stored != stored) {
    auto algorithm = std::make_shared<Algorithm>();
    algorithm->stored = stored;
    GRAFT_RETURN_IF_ERROR(algorithm->DescribeOperands(dtype, layouts_));
    GRAFT_RETURN_IF_ERROR(algorithm->Choose(blas));
    algorithm_ = std::move(algorithm);
  }
  static constexpr double kWideOne = 1;
  static constexpr float kOne = 1;
  static constexpr double kZero = 0;  // As a float, too.
  const Algorithm& a = *algorithm_;
  GRAFT_BLAS(cublasLtMatmul, blas.handle.get(), a.operation,
             dtype == DType::kF64 ? static_cast<const void*>(&kWideOne) : &kOne,
             tensors[1].data, a.matrices[1], tensors[0].data, a.matrices[0],
             &kZero, tensors[2].data, a.matrices[2], tensors[2].data,
             a.matrices[2], &a.choice.algo, blas.workspace.get(),
             kWorkspaceBytes, stream);
  return absl::OkStatus();
}

}  // namespace graft::cuda

// The buffers, stream and graphs that gpu_cuda_attention.h works with. They are
// those of the first GPU, and any thread may use them. A function returns 1 on
// success, or 0 and leaves the cause for cuda_last_error.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

// NOLINTBEGIN(readability-identifier-naming): the names are the interface's.
namespace ml {

// Why this thread's latest call returned 0.
const std::string& cuda_last_error();

int cuda_available();
// The cudaStream_t that all work is queued on; null without a GPU.
void* cuda_stream();
int cuda_synchronize();

enum class CudaDType : uint8_t { F32, F16, BF16 };

// Device memory. Copies share it.
class CudaBuffer {
 public:
  CudaBuffer() = default;
  // Zeros. After a failure it is empty.
  explicit CudaBuffer(int64_t size, CudaDType dtype = CudaDType::F32);

  void* data() const { return memory_.get(); }
  int64_t size() const { return size_; }  // In elements.
  CudaDType dtype() const { return dtype_; }

  // Both convert, and take as many values as the buffer has.
  int upload(std::span<const float> values) const;
  int download(std::span<float> values) const;

 private:
  std::shared_ptr<void> memory_;
  int64_t size_ = 0;
  CudaDType dtype_ = CudaDType::F32;
};

class CudaGraph {
 public:
  // Records what `calls` queues, without running it; `calls` returns 1 or 0.
  int capture(const std::function<int()>& calls);
  int launch() const;

 private:
  std::function<int()> replay_;
};

}  // namespace ml
// NOLINTEND(readability-identifier-naming)

// Serves requests that join and leave from one paged KV cache. Each step packs
// new prompts and single decode tokens into one attention call. Random numbers
// stand in for a model's projections.
//
// Usage: serve_requests [auto|cpu|cuda|cuda:N]
#include <cmath>
#include <deque>
#include <iostream>
#include <random>

#include "graft/ir/support/status.h"
#include "graft/runtime/devices.h"
#include "graft/runtime/paged_kv_cache.h"

namespace {

using graft::DType;
using graft::PagedKvCache;
using graft::Tensor;
using graft::TensorRef;

constexpr int64_t kHeads = 8;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kHeadDim = 64;
constexpr int64_t kMaxRequests = 3;
constexpr int64_t kMaxTokens = 256;
constexpr int64_t kWorkspaceBytes = int64_t{16} << 20;

struct Request {
  int64_t prompt = 0;
  int64_t answer = 0;  // Tokens still to generate.
  PagedKvCache::RequestId id = 0;
};

class Server {
 public:
  Server(std::shared_ptr<graft::Device> device, PagedKvCache cache)
      : device_(std::move(device)), cache_(std::move(cache)) {}

  absl::Status Serve(std::deque<Request> waiting) {
    GRAFT_RETURN_IF_ERROR(AllocateTensors());
    std::vector<Request> running;
    for (int step = 0; !waiting.empty() || !running.empty(); ++step) {
      std::vector<PagedKvCache::Growth> growth;
      growth.reserve(kMaxRequests);
      for (const Request& request : running) growth.push_back({request.id, 1});
      if (!waiting.empty() && std::ssize(running) < kMaxRequests) {
        Request& joined = running.emplace_back(waiting.front());
        waiting.pop_front();
        joined.id = cache_.Allocate();
        growth.push_back({joined.id, joined.prompt});
        std::cout << "step " << step << ": request " << joined.id
                  << " joins with " << joined.prompt << " tokens\n";
      }
      GRAFT_RETURN_IF_ERROR(Attend(growth));
      for (Request& request : running) {
        if (--request.answer > 0) continue;
        GRAFT_RETURN_IF_ERROR(cache_.Free(request.id));
        std::cout << "step " << step << ": request " << request.id
                  << " leaves; " << cache_.free_blocks()
                  << " blocks are free\n";
      }
      std::erase_if(running,
                    [](const Request& request) { return request.answer == 0; });
    }
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<TensorRef> Upload(const Tensor& tensor) {
    GRAFT_ASSIGN_OR_RETURN(buffers_.emplace_back(),
                           graft::Allocate(*device_, tensor.byte_size()));
    GRAFT_RETURN_IF_ERROR(graft::CopyToDevice(
        *device_, buffers_.back().get(), tensor.data(), tensor.byte_size()));
    return TensorRef::Dense(buffers_.back().get(), tensor.dtype(),
                            tensor.shape());
  }

  absl::Status AllocateTensors() {
    std::mt19937 engine(std::random_device{}());
    std::normal_distribution<double> normal;
    for (const auto& [tensor, heads] : {std::pair(&call_.query, kHeads),
                                        {&call_.key, kKvHeads},
                                        {&call_.value, kKvHeads},
                                        {&call_.output, kHeads}}) {
      Tensor values(DType::kBF16, {kMaxTokens, heads, kHeadDim});
      for (int64_t i = 0; i < values.size(); ++i)
        values.SetDouble(i, normal(engine));
      GRAFT_ASSIGN_OR_RETURN(*tensor, Upload(values));
    }
    constexpr int64_t kPairs = kHeadDim / 2;
    Tensor cos(DType::kF32, {1024, kPairs});
    Tensor sin(DType::kF32, cos.shape());
    for (int64_t i = 0; i < cos.size(); ++i) {
      const int64_t position = i / kPairs;
      const double angle =
          static_cast<double>(position) *
          std::pow(1e4, -static_cast<double>(i % kPairs) / kPairs);
      cos.SetDouble(i, std::cos(angle));
      sin.SetDouble(i, std::sin(angle));
    }
    GRAFT_ASSIGN_OR_RETURN(call_.rope_cos, Upload(cos));
    GRAFT_ASSIGN_OR_RETURN(call_.rope_sin, Upload(sin));
    GRAFT_ASSIGN_OR_RETURN(workspace_,
                           graft::Allocate(*device_, kWorkspaceBytes));
    return absl::OkStatus();
  }

  // A model would do this for each layer, with the same indices.
  absl::Status Attend(const std::vector<PagedKvCache::Growth>& growth) {
    GRAFT_ASSIGN_OR_RETURN(const PagedKvCache::StepIndices indices,
                           cache_.Grow(growth));
    GRAFT_RETURN_IF_ERROR(cache_.Attach(indices, 0, call_));
    return graft::GroupQueryAttentionVarlen(
        *device_, call_,
        {.workspace = workspace_.get(), .workspace_bytes = kWorkspaceBytes});
  }

  std::shared_ptr<graft::Device> device_;
  PagedKvCache cache_;
  std::vector<graft::Buffer> buffers_;
  graft::Buffer workspace_;
  graft::VarlenArguments call_;
};

absl::Status Run(const char* device_name) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<graft::Device> device,
                         graft::OpenDevice(device_name));
  // The window lets 24 blocks of 16 tokens serve 1,000 tokens and more.
  GRAFT_ASSIGN_OR_RETURN(
      PagedKvCache cache,
      PagedKvCache::Create(device, {.kv_heads = kKvHeads,
                                    .head_dim = kHeadDim,
                                    .blocks = 24,
                                    .max_requests = kMaxRequests,
                                    .max_blocks_per_request = 12,
                                    .sliding_window = 64,
                                    .kept_prefix = 4}));
  return Server(device, std::move(cache))
      .Serve({{40, 400}, {7, 30}, {100, 12}, {25, 200}, {90, 150}});
}

}  // namespace

int main(
    int argc,
    char** argv) {  // NOLINT(bugprone-exception-escape): only out of memory.
  const absl::Status status = Run(argc > 1 ? argv[1] : "auto");
  if (!status.ok()) std::cerr << status << "\n";
  return status.ok() ? 0 : 1;
}

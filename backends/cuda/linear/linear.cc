#include "graft/backends/cuda/linear/linear.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/flash/hopper.h"
#include "graft/backends/cuda/linear/launch.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::LinearCall;
using attention::LinearParams;

// A shorter segment spends more on its state than on its tokens.
constexpr int kMinSegment = 256;
// Summing a segment's keys takes about this share of the time to answer it.
constexpr double kOpeningShare = 0.45;
// Blocks' registers, less their sums. With them, this sets how many are
// resident.
constexpr int kOtherRegisters = 88;

// The length of at most `wanted` equal segments.
int SegmentLength(int tokens, int64_t wanted, int chunk) {
  return std::max(static_cast<int>(RoundUp(CeilDiv(tokens, wanted), chunk)),
                  kMinSegment);
}

// The blocks of one kernel, and how they share the tokens.
class LinearLayout {
 public:
  LinearLayout(const LinearCall& call, std::string_view kernel,
               const DeviceInfo& gpu, const LinearTuning& tuning);

  // In the order in which Queue takes them.
  std::vector<KernelSource> Sources() const;
  int SharedBytes() const;
  int64_t workspace_bytes() const { return workspace_bytes_; }
  std::string ToString() const {
    return fmt::format("c{}s{}b{}o{}", channels_, stages_, resident_,
                       opening_share_);
  }

  absl::Status Queue(const LinearCall& call, const LaunchSite& site) const;

 private:
  enum class Method : uint8_t { kWarpgroups, kChunks, kTokens };

  void ChooseWarpgroups(const DeviceInfo& gpu, const LinearTuning& tuning);
  void ChooseChunks(const DeviceInfo& gpu, const LinearTuning& tuning);
  void ChooseTokens();
  int threads() const;
  int chunk() const;
  int terms() const;
  int64_t shares() const { return CeilDiv(value_dim_, channels_); }
  int pitch() const { return (value_dim_ + 8) / 8 * 8; }
  LinearLaunch Cut(const LinearParams& p) const;

  DType dtype_;
  int head_dim_;
  int value_dim_;
  int copy_bytes_;
  bool vector_output_;
  bool grouped_;
  double opening_share_;
  Method method_ = Method::kTokens;
  int features_ = 0;  // The head dim, padded.
  int channels_ = 0;  // Of the values, in one block.
  int stages_ = 1;
  int resident_ = 1;  // Blocks on a multiprocessor.
  int64_t slots_ = 0;
  int64_t workspace_bytes_ = 0;
};

LinearLayout::LinearLayout(const LinearCall& call, std::string_view kernel,
                           const DeviceInfo& gpu, const LinearTuning& tuning)
    : dtype_(call.dtype),
      head_dim_(call.params.head_dim),
      value_dim_(call.params.value_dim),
      copy_bytes_(std::min({CopyBytes(call.params.query, dtype_, head_dim_),
                            CopyBytes(call.params.key, dtype_, head_dim_),
                            CopyBytes(call.params.value, dtype_, value_dim_)})),
      vector_output_(CopyBytes(call.params.output, dtype_, value_dim_) == 16),
      grouped_(call.params.group > 1),
      opening_share_(tuning.opening_share > 0 ? tuning.opening_share
                                              : kOpeningShare) {
  if (kernel == kLinearHopper) {
    ChooseWarpgroups(gpu, tuning);
  } else if (kernel == kLinearChunked) {
    ChooseChunks(gpu, tuning);
  } else {
    ChooseTokens();
  }
  slots_ = int64_t{resident_} * gpu.multiprocessors;
  const LinearParams& p = call.params;
  if (std::max(p.queries, p.keys) <= kMinSegment) return;
  // Cut gives a head as many segments of its lead and of its queries as fill
  // the slots, and one more state for their total.
  const int64_t states = std::min<int64_t>(
      3 * slots_ / shares(),
      std::min(int64_t{p.batch} * p.kv_heads, slots_) *
          (CeilDiv(p.queries, kMinSegment) + CeilDiv(p.keys, kMinSegment) + 1));
  workspace_bytes_ = states * head_dim_ * pitch() * int64_t{sizeof(float)};
}

int LinearLayout::terms() const {
  return dtype_ == DType::kBF16 ? 1 : dtype_ == DType::kF16 ? 2 : 3;
}

int LinearLayout::threads() const {
  return method_ == Method::kWarpgroups ? 256
         : method_ == Method::kChunks   ? 128
                                        : 4 * channels_;
}

int LinearLayout::chunk() const {
  return method_ == Method::kWarpgroups ? kLinearGroupChunk : kLinearChunk;
}

void LinearLayout::ChooseWarpgroups(const DeviceInfo& gpu,
                                    const LinearTuning& tuning) {
  method_ = Method::kWarpgroups;
  features_ = static_cast<int>(RoundUp(head_dim_, 64));
  channels_ = static_cast<int>(RoundUp(value_dim_, 64));
  stages_ = tuning.stages > 0 ? tuning.stages : 3;
  resident_ = tuning.resident > 0
                  ? tuning.resident
                  : std::min(gpu.BlocksSharing(SharedBytes()), 2);
}

void LinearLayout::ChooseChunks(const DeviceInfo& gpu,
                                const LinearTuning& tuning) {
  method_ = Method::kChunks;
  features_ = static_cast<int>(RoundUp(head_dim_, head_dim_ > 128 ? 64 : 32));
  // Wider blocks repeat less of the work on queries and keys.
  channels_ = value_dim_ > 64 && features_ <= 128 && terms() == 1 ? 128 : 64;
  if (tuning.channels > 0) channels_ = tuning.channels;
  const int registers =
      features_ * channels_ / threads() + kOtherRegisters + 24 * (terms() - 1);
  const auto resident = [&] {
    return std::min(gpu.BlocksSharing(SharedBytes()),
                    std::max(512 / registers, 2));
  };
  const int with_one_stage = resident();
  stages_ = 2;
  if (resident() < with_one_stage || SharedBytes() > gpu.shared_per_block)
    stages_ = 1;
  if (tuning.stages > 0) stages_ = tuning.stages;
  resident_ = tuning.resident > 0 ? tuning.resident : resident();
}

void LinearLayout::ChooseTokens() {
  method_ = Method::kTokens;
  features_ = static_cast<int>(RoundUp(head_dim_, 32));
  channels_ = std::min(static_cast<int>(RoundUp(value_dim_, 32)),
                       head_dim_ > 128 ? 64 : 128);
  resident_ = head_dim_ > 128 ? 1 : 512 / threads();
}

int LinearLayout::SharedBytes() const {
  if (method_ == Method::kTokens)
    return kLinearEvents * (4 * (features_ + channels_) + 16);
  const auto row = [&](int size) {
    return 2 * RowPitch(features_ * size) + RowPitch(channels_ * size);
  };
  if (method_ == Method::kWarpgroups)
    return stages_ * chunk() * row(2) +
           2 * features_ * (chunk() + channels_ + 1);
  return kLinearChunk * (stages_ * row(static_cast<int>(SizeOf(dtype_))) +
                         terms() * (row(2) + 2 * kLinearChunk) + 24);
}

std::vector<KernelSource> LinearLayout::Sources() const {
  ConfigText config;
  config.AddTypes({{"Element", dtype_}});
  config.AddIntegers({{"HeadDim", head_dim_},
                      {"ValueDim", value_dim_},
                      {"Features", features_},
                      {"Channels", channels_},
                      {"Threads", threads()},
                      {"SharedBytes", SharedBytes()}});
  Entry entry{"linear/recurrent", "LinearByTokens<Config>",
              "LinearLaunch",     threads(),
              resident_,          SharedBytes()};
  if (method_ != Method::kTokens) {
    config.AddIntegers(
        {{"Chunk", chunk()}, {"Stages", stages_}, {"CopyBytes", copy_bytes_}});
    config.AddFlags({{"Grouped", grouped_}});
  }
  if (method_ == Method::kChunks) {
    entry.header = "linear/chunked";
    entry.function = "LinearByChunks<Config>";
    config.AddIntegers({{"Terms", terms()}});
    config.AddFlags({{"VectorOutput", vector_output_}});
  } else if (method_ == Method::kWarpgroups) {
    entry.header = "linear/hopper";
    entry.function = "LinearByWarpgroups<Config>";
    config.AddIntegers({{"WarpRows", 16},
                        {"PaddedValueDim", channels_},
                        {"OutputCopyBytes", vector_output_ ? 16 : 2}});
    config.AddFunction(ValueProductSource(dtype_, channels_));
    if (channels_ != chunk())
      config.AddFunction(ValueProductSource(dtype_, chunk()));
  }
  std::vector<KernelSource> sources = {EntrySource(entry, config)};
  if (workspace_bytes_ > 0)
    sources.push_back(
        EntrySource({"linear/job", "ScanSums", "LinearLaunch", kScanThreads}));
  return sources;
}

LinearLaunch LinearLayout::Cut(const LinearParams& p) const {
  LinearLaunch launch{
      .lead = p.causal ? std::max(p.keys - p.queries, 0) : p.keys,
      .channel_blocks = static_cast<int>(shares()),
      .pitch = pitch(),
      .params = p};
  const int64_t wanted = slots_ / (int64_t{p.batch} * p.kv_heads * shares());
  if (wanted < 2 || std::max(p.queries, launch.lead) <= kMinSegment) {
    if (p.normaliser.data != nullptr) launch.channel_blocks = 1;
    return launch;
  }
  launch.pass = LinearPass::kAnswer;
  launch.lead_length = SegmentLength(launch.lead, wanted, chunk());
  launch.lead_segments =
      static_cast<int>(CeilDiv(launch.lead, launch.lead_length));
  if (launch.lead == 0 && p.normaliser.data == nullptr && p.causal) {
    const double share =
        opening_share_ / (static_cast<double>(wanted) + opening_share_);
    launch.opening = static_cast<int>(share * p.queries) / chunk() * chunk();
    launch.lead_segments = launch.opening > 0 ? 1 : 0;
  }
  const int rest = p.queries - launch.opening;
  launch.query_length = SegmentLength(rest, wanted, chunk());
  launch.segments = static_cast<int>(CeilDiv(rest, launch.query_length));
  // Only a state that is returned needs the last queries' keys.
  const int own = p.normaliser.data != nullptr
                      ? launch.segments
                      : std::max(launch.segments - 1, 0);
  launch.summed = launch.lead_segments + (p.causal ? own : 0);
  return launch;
}

absl::Status LinearLayout::Queue(const LinearCall& call,
                                 const LaunchSite& site) const {
  const int64_t units = int64_t{call.params.batch} * call.params.kv_heads;
  if (units == 0) return absl::OkStatus();
  LinearParams params = call.params;
  if (params.group == 0) params.queries = 0;
  LinearLaunch launch = Cut(params);
  launch.sums = static_cast<float*>(site.workspace);
  const auto walk = [&](const LinearLaunch& pass) {
    return site.Launch(0, units * pass.segments * pass.channel_blocks, pass);
  };
  if (launch.pass == LinearPass::kAnswer) {
    LinearLaunch sum = launch;
    sum.pass = LinearPass::kSum;
    sum.segments = launch.summed;
    GRAFT_RETURN_IF_ERROR(walk(sum));
    GRAFT_RETURN_IF_ERROR(site.Launch(
        1, units * CeilDiv(int64_t{head_dim_} * pitch() / 4, kScanThreads),
        launch));
  }
  return walk(launch);
}

}  // namespace

absl::StatusOr<Launches> PlanLinear(const LinearCall& call,
                                    std::string_view kernel,
                                    const DeviceInfo& gpu,
                                    const LinearTuning& tuning) {
  const LinearLayout layout(call, kernel, gpu, tuning);
  if (layout.SharedBytes() > gpu.shared_per_block) {
    return Refusal(fmt::format(
        "a block needs {} bytes of shared memory, but {} gives {}",
        layout.SharedBytes(), gpu.ToString(), gpu.shared_per_block));
  }
  return Launches{std::string(kernel), layout.ToString(), layout.Sources(),
                  layout.workspace_bytes(),
                  [layout](const KernelCall& bound, const LaunchSite& site) {
                    return layout.Queue(bound.As<LinearCall>(), site);
                  }};
}

}  // namespace graft::cuda

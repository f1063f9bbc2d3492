#include "graft/backends/cuda/flash/varlen.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/backends/cuda/codegen/kernel_text.h"
#include "graft/backends/cuda/flash/copy.h"
#include "graft/backends/cuda/flash/flash.h"
#include "graft/ir/support/status.h"

namespace graft::cuda {
namespace {

using attention::Call;
using attention::VarlenCall;

constexpr int kThreads = kPrologueThreads;
// Beside long requests, those that fill at most one warp's rows count as short.
constexpr int kShortRows = 16;
constexpr int kWavePieces = 3;
constexpr int kMaxBalancedSplits = 4 * kMergeBatch;
// In batch-invariant mode a split has at least this many keys: enough to keep
// its start small, while 8 KV heads of one long request still fill the memory.
constexpr int kInvariantSplitKeys = 512;
constexpr int kMaxInvariantSplits = 8;
// The splits that the model may ask for when the lengths are not known to be
// near the capacity.
constexpr int kMaxBlindSplits = 4;
// A few queries after many keys make too few row tiles to fill the GPU. They
// are split into about so many waves, of at least so many keys.
constexpr int kLongWaves = 6;
constexpr int kLongSplitKeys = 1024;

// Above this mean, uneven requests repay smaller pieces. Measured on an H200.
constexpr int64_t kLongPieceBytes = 3 << 19;
// This leaves the registers that a block of attention needs beside it.
constexpr int kPrologueResident = 4;
// Larger batches take blocks longer to deal than to wait for the prologue.
constexpr int kMostDealtPerLane = 2;

// Whether the blocks of a call's only attention launch can start beside the
// prologue. They then read no tensor through the L1 cache, which only the wait
// for the prologue brings up to date.
bool StartsBesidePrologue(const VarlenCall& packed, std::string_view kernel,
                          const DeviceInfo& gpu) {
  const Call& call = packed.call;
  if (gpu.sm < 90) return false;
  const FlashConfig config =
      ChooseFlashConfig(call, {.kernel = kernel, .deals = true}, gpu);
  // Later waves would deal again, where a look at the prologue's list does.
  const bool one_wave =
      int64_t{call.params.batch} * call.params.kv_heads <= config.Slots(gpu);
  return one_wave && !config.prompt && packed.copies.empty() &&
         packed.limits.has_past && call.params.kept_prefix.data == nullptr &&
         call.params.batch <= 32 * kMostDealtPerLane &&
         int64_t{call.max_queries} * call.params.group <= config.block_rows() &&
         config.query_copy_bytes == 16 && config.cache_copy_bytes == 16;
}

// Pieces if no request is split.
int64_t RowTiles(const Call& call, const PieceRule& rule) {
  const attention::Params& p = call.params;
  const int64_t requests =
      std::min<int64_t>(p.batch, call.total_queries / rule.min_queries);
  return std::min(
      requests * CeilDiv(int64_t{rule.max_queries} * p.group, rule.block_rows),
      requests + call.total_queries * p.group / rule.block_rows);
}

int64_t PieceCount(const Call& call, const PieceRule& rule) {
  const int64_t unsplit = RowTiles(call, rule);
  return std::min(
      unsplit * rule.max_splits,
      rule.balanced_pieces > 0 ? unsplit + rule.balanced_pieces : INT32_MAX);
}

// The launches of a packed call, and their places in the workspace.
class PackedLayout {
 public:
  PackedLayout(const VarlenCall& packed, std::string_view kernel,
               const DeviceInfo& gpu, const PackedOptions& options);

  // In the order of their launches.
  std::vector<KernelSource> Sources() const;
  std::string_view last_kernel() const { return classes_.back().kernel; }
  std::string ToString() const {
    return fmt::format("{}/{}", classes_.back().config.ToString(),
                       classes_.back().rule.balanced_pieces);
  }
  int64_t workspace_bytes() const { return workspace_bytes_; }
  int64_t kept_bytes() const { return shares() ? partials_offset_ : 0; }

  absl::Status Queue(VarlenCall packed, const LaunchSite& site) const;

 private:
  // The launch for the requests whose query counts are in one range.
  struct Class {
    std::string kernel;
    FlashConfig config;
    PieceRule rule;
    int partial_rows = 0;
    bool merges_apart = false;
    int64_t blocks = 0;  // That start at once, if they deal for themselves.
    // With fewer requests than were planned for, the pieces go down to this.
    int fewest_pieces = INT32_MAX;
    int64_t pieces_offset = 0;
    int64_t first_counter = 0;
  };

  void AddClass(Call call, int min_queries, int max_queries,
                std::string_view kernel, const DeviceInfo& gpu);
  void Balance(const Call& call, bool is_long, const DeviceInfo& gpu,
               Class& own) const;
  int64_t Reserve(int64_t bytes);

  absl::Status QueueClass(const Class& own, const VarlenCall& packed,
                          const LaunchSite& site, size_t& kernel) const;
  PieceRule RuleAt(const Class& own, const Call& call,
                   const LaunchSite& site) const;

  bool shares() const { return options_.layers.count > 1; }
  // Of what the prologue writes.
  template <class T>
  T* DealtAt(const LaunchSite& site, int64_t offset) const {
    return reinterpret_cast<T*>(
        static_cast<std::byte*>(shares() ? site.kept : site.workspace) +
        offset);
  }
  absl::Status QueuePrologue(const VarlenCall& packed,
                             const LaunchSite& site) const;

  PackedOptions options_;
  int requests_;
  std::vector<Class> classes_;
  DType cache_dtype_;
  bool appends_;
  bool copies_;
  bool deals_ = false;  // The blocks of attention do so for themselves.
  int64_t counters_ = 0;
  int64_t partial_bytes_ = 0;
  int64_t counters_offset_ = 0;
  int64_t partials_offset_ = 0;
  int64_t staging_offset_ = 0;
  int64_t workspace_bytes_ = 0;
};

PackedLayout::PackedLayout(const VarlenCall& packed, std::string_view kernel,
                           const DeviceInfo& gpu, const PackedOptions& options)
    : options_(options),
      requests_(std::max(packed.call.params.batch, 1)),
      cache_dtype_(packed.call.cache_dtype),
      appends_(packed.call.params.preparation.new_key.data != nullptr),
      copies_(!packed.copies.empty()) {
  const Call& call = packed.call;
  Reserve(sizeof(Verdicts));
  // Which kernel serves a request must not depend on the others' lengths.
  if (call.max_queries <= kMaxDecodeQueries && !call.batch_invariant) {
    deals_ = StartsBesidePrologue(packed, kernel, gpu);
    AddClass(call, 1, std::max(call.max_queries, 1), kernel, gpu);
  } else {
    const int short_queries = std::max(kShortRows / call.params.group, 1);
    const bool tensor_cores = IsHalf(call.dtype) && kernel != kFlashGeneral;
    AddClass(call, 1, short_queries,
             tensor_cores ? kFlashDecode : kFlashGeneral, gpu);
    if (call.max_queries > short_queries)
      AddClass(call, short_queries + 1, call.max_queries, kernel, gpu);
  }
  counters_offset_ =
      Reserve(options.layers.count * counters_ * int64_t{sizeof(CounterWord)});
  partials_offset_ = Reserve(partial_bytes_);
  staging_offset_ = Reserve(packed.staging_bytes);
}

int64_t PackedLayout::Reserve(int64_t bytes) {
  return std::exchange(workspace_bytes_,
                       workspace_bytes_ + RoundUp(bytes, 256));
}

// Lets the splits follow the lengths of all requests.
void PackedLayout::Balance(const Call& call, bool is_long,
                           const DeviceInfo& gpu, Class& own) const {
  const attention::Params& p = call.params;
  const int64_t slots =
      std::max<int64_t>(own.config.Slots(gpu) / p.kv_heads, 1);
  // With a tight bound, requests of about that length get the model's splits.
  // Without one they get its best of a few.
  FlashTuning blind = options_.tuning;
  if (call.max_keys >= p.keys)
    blind.most_splits = static_cast<int>(
        std::max<int64_t>(kMaxBlindSplits, slots / std::max(p.batch, 1)));
  const FlashGrid model = ChooseFlashGrid(call, own.config, gpu, blind);
  int64_t pieces = is_long ? 0 : int64_t{p.batch} * model.splits;
  if (deals_) {
    // An even batch gets the grid of a dense call. Idle blocks would crowd the
    // others onto fewer multiprocessors.
    own.blocks = std::min(model.blocks, own.config.Slots(gpu));
    own.rule.first_pieces = static_cast<int>(std::max<int64_t>(pieces, 1));
    own.rule.long_batch_tiles =
        static_cast<float>(pieces * kLongPieceBytes) /
        static_cast<float>(own.config.tile_keys * own.config.key_bytes());
    if (model.splits == 1) pieces *= kWavePieces;
  } else {
    // When blocks come in waves, smaller pieces even out the last one.
    pieces = std::max(
        pieces, !is_long && p.batch > slots ? kWavePieces * slots : slots);
    own.fewest_pieces = static_cast<int>(kWavePieces * slots);
  }
  own.merges_apart = model.merges_apart;
  own.rule.balanced_pieces = static_cast<int>(std::max<int64_t>(pieces, 1));
  own.rule.max_splits =
      own.merges_apart ? own.rule.balanced_pieces
                       : std::min(kMaxBalancedSplits, own.rule.balanced_pieces);
}

void PackedLayout::AddClass(Call call, int min_queries, int max_queries,
                            std::string_view kernel, const DeviceInfo& gpu) {
  const bool is_long =
      min_queries > 1 || (kernel != kFlashDecode && kernel != kFlashGeneral);
  call.max_queries = is_long && call.batch_invariant ? INT32_MAX : max_queries;
  Class& added = classes_.emplace_back(Class{
      std::string(kernel),
      ChooseFlashConfig(
          call,
          {kernel, appends_ && !is_long, options_.tuning, deals_, shares()},
          gpu)});
  const FlashConfig& config = added.config;
  PieceRule& rule = added.rule;
  rule = {.min_queries = min_queries,
          .max_queries = max_queries,
          .block_rows = config.block_rows(),
          .tile_keys = config.tile_keys,
          .split_tiles = config.teams};
  added.partial_rows = static_cast<int>(std::min<int64_t>(
      int64_t{max_queries} * call.params.group, rule.block_rows));
  const int64_t slots =
      std::max<int64_t>(config.Slots(gpu) / call.params.kv_heads, 1);
  if (call.batch_invariant) {
    rule.split_tiles = kInvariantSplitKeys / config.tile_keys;
    rule.max_splits = is_long ? 1 : kMaxInvariantSplits;
  } else if (!is_long || RowTiles(call, rule) <= 4 * slots) {
    Balance(call, is_long, gpu, added);
  } else if (options_.serves_smaller) {
    rule.balanced_pieces = static_cast<int>(kLongWaves * slots);
    rule.split_tiles = std::max(kLongSplitKeys / config.tile_keys, 1);
    rule.max_splits = kMergeBatch;
  }
  rule.max_splits = static_cast<int>(std::clamp<int64_t>(
      CeilDiv(call.max_keys, int64_t{rule.split_tiles} * rule.tile_keys), 1,
      rule.max_splits));
  const int64_t pieces = PieceCount(call, rule);
  added.pieces_offset = Reserve(pieces * int64_t{sizeof(Piece)});
  // The pieces of split requests come first, and their shares are rounded down.
  const int64_t split =
      rule.balanced_pieces > 0
          ? std::min(pieces,
                     rule.balanced_pieces + CeilDiv(rule.balanced_pieces, 1000))
          : pieces;
  const int64_t merging =
      rule.max_splits == 1 ? 0 : split * call.params.kv_heads;
  added.first_counter = counters_;
  counters_ += 1 + merging;
  partial_bytes_ = std::max(
      partial_bytes_, merging * added.partial_rows * config.state_bytes());
}

std::vector<KernelSource> PackedLayout::Sources() const {
  std::vector<KernelSource> sources = {
      EntrySource({"flash/prologue", "Prologue", "PrologueLaunch", kThreads,
                   kPrologueResident})};
  sources[0].leaves_room = true;
  if (copies_) sources.push_back(CopySource(DeviceType(cache_dtype_)));
  for (const Class& each : classes_) {
    if (appends_ && !each.config.append)
      sources.push_back(AppendSource(each.config));
    sources.push_back(FlashSource(each.config, options_.append_functions));
    if (each.merges_apart) sources.push_back(MergeSource(each.config));
  }
  return sources;
}

PieceRule PackedLayout::RuleAt(const Class& own, const Call& call,
                               const LaunchSite& site) const {
  PieceRule rule = own.rule;
  rule.pieces = DealtAt<Piece>(site, own.pieces_offset);
  rule.balanced_pieces = static_cast<int>(std::max<int64_t>(
      CeilDiv(int64_t{rule.balanced_pieces} * call.params.batch, requests_),
      std::min(rule.balanced_pieces, own.fewest_pieces)));
  rule.count = static_cast<int>(PieceCount(call, rule));
  return rule;
}

// `kernel` is the number of its first kernel, and becomes that of the next.
absl::Status PackedLayout::QueueClass(const Class& own,
                                      const VarlenCall& packed,
                                      const LaunchSite& site,
                                      size_t& kernel) const {
  const Call& call = packed.call;
  CounterWord* counters = DealtAt<CounterWord>(site, counters_offset_) +
                          options_.layers.own * counters_ + own.first_counter;
  const FlashLaunch launch{
      .partial_rows = own.partial_rows,
      .merges_apart = own.merges_apart,
      .partials = static_cast<float*>(site.WorkspaceAt(partials_offset_)),
      .counters = counters + 1,
      .drawn = counters,
      .verdicts = DealtAt<Verdicts>(site, 0),
      .rule = RuleAt(own, call, site),
      .limits = packed.limits,
      .params = call.params};
  const int64_t blocks = int64_t{launch.rule.count} * call.params.kv_heads;
  if (appends_ && !own.config.append)
    GRAFT_RETURN_IF_ERROR(site.Launch(kernel++, blocks, launch));
  const int64_t at_once = deals_ ? std::min(own.blocks, blocks) : blocks;
  GRAFT_RETURN_IF_ERROR(
      site.fused != nullptr
          ? site.Launch(kernel++, at_once, AppendLaunch{launch, *site.fused})
          : LaunchFlash(site, kernel++, own.config, call, launch, at_once));
  return own.merges_apart ? site.Launch(kernel++, blocks, launch)
                          : absl::OkStatus();
}

absl::Status PackedLayout::QueuePrologue(const VarlenCall& packed,
                                         const LaunchSite& site) const {
  const Call& call = packed.call;
  // One block more checks what concerns all requests.
  const bool across = packed.limits.checks_slots || AppendsToPages(call.params);
  const PrologueLaunch prologue{
      .verdicts = DealtAt<Verdicts>(site, 0),
      .fault = site.fault,
      .instruction = site.instruction,
      .check_blocks = static_cast<int>(std::clamp<int64_t>(
          int64_t{call.params.batch} + (across ? 1 : 0), 1, kCheckBlocks)),
      .holds_next = deals_,
      .counter_count = static_cast<int>(options_.layers.count * counters_),
      .counters = DealtAt<CounterWord>(site, counters_offset_),
      .short_requests = RuleAt(classes_.front(), call, site),
      .long_requests = RuleAt(classes_.back(), call, site),
      .limits = packed.limits,
      .params = call.params};
  return site.Launch(
      0, prologue.check_blocks + (deals_ ? 0 : std::ssize(classes_)), prologue);
}

absl::Status PackedLayout::Queue(VarlenCall packed,
                                 const LaunchSite& site) const {
  packed.StageAt(site.WorkspaceAt(staging_offset_));
  if (options_.layers.own == 0)
    GRAFT_RETURN_IF_ERROR(QueuePrologue(packed, site));
  size_t kernel = 1;
  for (const auto& [from, to] : packed.copies) {
    CopyLaunch copy =
        CopyOf(attention::ToStrided(from), attention::ToStrided(to), to.shape);
    copy.verdicts = DealtAt<Verdicts>(site, 0);
    GRAFT_RETURN_IF_ERROR(
        LaunchCopy(*site.gpu, site.kernels[kernel], copy, site.stream));
  }
  if (copies_) ++kernel;
  for (const Class& each : classes_)
    GRAFT_RETURN_IF_ERROR(QueueClass(each, packed, site, kernel));
  return absl::OkStatus();
}

}  // namespace

Launches PlanPacked(const VarlenCall& packed, std::string_view kernel,
                    const DeviceInfo& gpu, const PackedOptions& options) {
  const PackedLayout layout(packed, kernel, gpu, options);
  return {std::string(layout.last_kernel()),
          layout.ToString(),
          layout.Sources(),
          layout.workspace_bytes(),
          [layout](const KernelCall& bound, const LaunchSite& site) {
            return layout.Queue(bound.As<VarlenCall>(), site);
          },
          layout.kept_bytes()};
}

absl::Status ReadVarlenStatus(const Gpu& gpu, const void* workspace,
                              StreamHandle stream) {
  const auto* verdicts = static_cast<const Verdicts*>(workspace);
  std::array<int, kCheckBlocks> failed = {};
  GRAFT_RETURN_IF_ERROR(
      gpu.Read(failed.data(), verdicts->failed, sizeof(failed), stream));
  const auto* first = std::find_if(failed.begin(), failed.end(),
                                   [](int flag) { return flag != 0; });
  if (first == failed.end()) return absl::OkStatus();
  attention::Fault fault;
  GRAFT_RETURN_IF_ERROR(gpu.Read(&fault,
                                 &verdicts->faults[first - failed.begin()],
                                 sizeof(fault), stream));
  return attention::Explain(fault);
}

KernelSource RmsNormSource(DType dtype) {
  return EntrySource({"flash/utilities",
                      fmt::format("RmsNorm<{}>", DeviceType(dtype)),
                      "NormLaunch", kThreads});
}

absl::Status LaunchRmsNorm(Gpu& gpu, const TensorRef& input,
                           const TensorRef& gain, double epsilon,
                           const TensorRef& output, StreamHandle stream) {
  GRAFT_ASSIGN_OR_RETURN(const Kernel kernel,
                         gpu.Load(RmsNormSource(input.dtype)));
  const auto strided = [](const TensorRef& t) {
    return attention::Strided{t.data, 0, t.strides[1], t.strides[0],
                              t.strides[2]};
  };
  const NormLaunch launch{strided(input),
                          strided(output),
                          attention::ToTable(gain),
                          input.shape[0] * input.shape[1],
                          static_cast<int>(input.shape[1]),
                          static_cast<int>(input.shape[2]),
                          static_cast<float>(epsilon)};
  return gpu.Launch(kernel, CeilDiv(launch.rows, kThreads / 32), launch, stream,
                    Ordering::kOverlapsPrevious);
}

}  // namespace graft::cuda

// Cuts an attention call into tasks for the thread pool. How a request is cut
// depends on that request alone, so its bits depend neither on the rest of the
// batch nor on the number of threads.
#include "graft/backends/cpu/flash/attention.h"
#include "graft/backends/cpu/flash/block.h"
#include "graft/backends/cpu/flash/prepare.h"
#include "graft/backends/cpu/vector/tasks.h"
#include "graft/ir/support/arithmetic.h"

namespace graft::cpu {
namespace {

using attention::Call;
using attention::Params;
using attention::Request;

// A request's keys are split until it has one of these many tasks, or until a
// split would have too few tiles to be worth its merge.
struct SplitRule {
  int64_t tasks;
  int64_t least_tiles;
};
constexpr std::array<SplitRule, 2> kSplitRules = {{{16, 2}, {64, 8}}};
// Tasks are run in waves, which bounds the memory for them and their results.
constexpr size_t kWaveTasks = 4096;
constexpr int64_t kWaveFloats = 1 << 21;

class Partials {
 public:
  Partial Take(int64_t rows, int64_t width) {
    states_.resize(std::max(rows, kLeastRows));
    return {states_.data(), sums_.Take(rows, width)};
  }

 private:
  static constexpr int64_t kLeastRows = 4096;

  std::vector<SoftmaxState> states_;
  Scratch sums_;
};

class Wave {
 public:
  // A growing sequence must not make them allocate.
  Wave() {
    tasks_.reserve(kWaveTasks);
    merges_.reserve(kWaveTasks);
  }

  // The request has this many `blocks`, over all KV heads.
  void Add(const Call& call, const Block& block, int64_t blocks) {
    const int tiles = KeyTiles(call.params, block).size();
    int splits = 1;
    for (const auto& [tasks, least_tiles] : kSplitRules) {
      splits = std::max(splits, static_cast<int>(std::min(
                                    tasks / blocks, tiles / least_tiles)));
    }
    for (int split = 0; split < splits; ++split)
      tasks_.push_back({block, tiles, split, splits, partial_rows_});
    if (splits > 1) {
      merges_.push_back(tasks_.back());
      partial_rows_ += splits * block.rows;
    }
    // Reading a key costs about as much as multiplying it by four rows.
    work_ += static_cast<double>(tiles) * kTile * (block.rows + 4) *
             (static_cast<double>(call.head_dim) + call.value_dim);
    if (tasks_.size() >= kWaveTasks ||
        partial_rows_ * call.value_dim >= kWaveFloats)
      Run(call);
  }

  void Run(const Call& call) {
    const Partial shared = partials_.Take(partial_rows_, call.value_dim);
    RunTasks(tasks_.size(), work_,
             [&](size_t i) { RunTask(call, tasks_[i], shared); });
    RunTasks(merges_.size(),
             static_cast<double>(partial_rows_) * call.value_dim,
             [&](size_t i) {
               const Task& task = merges_[i];
               FinishBlock(call, task.block, shared.From(task.first_partial),
                           task.splits);
             });
    Clear();
  }

  void Clear() {
    tasks_.clear();
    merges_.clear();
    partial_rows_ = 0;
    work_ = 0;
  }

 private:
  struct Task {
    Block block;
    int64_t tiles;
    int split;
    int splits;
    int64_t first_partial;  // Of the block, if it is split.
  };

  static void RunTask(const Call& call, const Task& task, Partial shared) {
    thread_local Partials own;
    const Block& block = task.block;
    const Partial to =
        task.splits == 1
            ? own.Take(block.rows, call.value_dim)
            : shared.From(task.first_partial + task.split * block.rows);
    AttendTiles(
        call, block, static_cast<int>(task.tiles * task.split / task.splits),
        static_cast<int>(task.tiles * (task.split + 1) / task.splits), to);
    if (task.splits == 1) FinishBlock(call, block, to, 1);
  }

  std::vector<Task> tasks_;
  std::vector<Task> merges_;
  Partials partials_;
  int64_t partial_rows_ = 0;
  double work_ = 0;
};

void AppendAll(const Call& call) {
  const Params& p = call.params;
  // An element is rotated and converted one at a time.
  const double work = static_cast<double>(call.total_queries) * p.kv_heads *
                      call.head_dim * 4 * kLanes;
  RunTasks(static_cast<size_t>(p.batch) * p.kv_heads, work, [&](size_t i) {
    Append(call, FindRequest(p, static_cast<int>(i / p.kv_heads)),
           static_cast<int>(i % p.kv_heads));
  });
}

}  // namespace

attention::Fault Attend(const Call& call) {
  const Params& p = call.params;
  for (int index = 0; index < p.batch; ++index) {
    const Request request = FindRequest(p, index);
    const int64_t keys = !p.list.present() ? request.keys
                         : p.key_length.data != nullptr
                             ? LiveKeys(p, request.index)
                             : p.keys;
    if (keys < 0 || keys > p.keys)
      return {.instruction = 1, .index = keys, .extent = p.keys};
  }
  if (p.preparation.new_key.data != nullptr) AppendAll(call);
  thread_local Wave wave;
  wave.Clear();
  for (int index = 0; index < p.batch; ++index) {
    const Request request = FindRequest(p, index);
    const int64_t rows = int64_t{request.queries} * p.group;
    const int64_t blocks = CeilDiv(rows, kBlockRows);
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      // Under a causal mask the last rows take longest, so they start first.
      for (int64_t i = blocks - 1; i >= 0; --i) {
        const auto count = static_cast<int>(
            std::min<int64_t>(kBlockRows, rows - i * kBlockRows));
        wave.Add(call, {request, kv_head, i * kBlockRows, count},
                 blocks * p.kv_heads);
      }
    }
  }
  wave.Run(call);
  return {};
}

}  // namespace graft::cpu

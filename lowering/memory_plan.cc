#include "graft/lowering/memory_plan.h"

#include <map>

#include "graft/ir/support/status.h"

namespace graft {
namespace {

// Best fit over a list of gaps; the arena grows when none is large enough.
class Arena {
 public:
  int64_t size() const { return size_; }

  int64_t Take(int64_t bytes) {
    auto best = gaps_.end();
    for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
      if (gap->second >= bytes &&
          (best == gaps_.end() || gap->second < best->second))
        best = gap;
    }
    if (best == gaps_.end()) {
      Release(std::exchange(size_, size_ + bytes), bytes);
      best = std::prev(gaps_.end());
      size_ = best->first + bytes;
      best->second = bytes;
    }
    const auto [offset, room] = *best;
    gaps_.erase(best);
    if (room > bytes) gaps_[offset + bytes] = room - bytes;
    return offset;
  }

  void Release(int64_t offset, int64_t bytes) {
    auto gap = gaps_.emplace(offset, bytes).first;
    if (const auto next = std::next(gap);
        next != gaps_.end() && offset + bytes == next->first) {
      gap->second += next->second;
      gaps_.erase(next);
    }
    if (gap == gaps_.begin()) return;
    if (const auto previous = std::prev(gap);
        previous->first + previous->second == offset) {
      previous->second += gap->second;
      gaps_.erase(gap);
    }
  }

 private:
  std::map<int64_t, int64_t> gaps_;
  int64_t size_ = 0;
};

int64_t Padded(const BufferPlan& buffer) {
  return (std::max<int64_t>(buffer.bytes, 1) + kBufferAlignment - 1) /
         kBufferAlignment * kBufferAlignment;
}

}  // namespace

absl::Status PlanMemory(Program& program) {
  std::vector<size_t> last_use(program.buffers.size());
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    for (const View& view : program.instructions[i].Views())
      last_use[view.buffer] = i;
  }
  Arena arena;
  std::vector<bool> placed(program.buffers.size());
  std::vector<std::vector<int>> released_after(program.instructions.size());
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    const Instruction& instruction = program.instructions[i];
    for (const View& output : instruction.Outputs()) {
      const int id = output.buffer;
      BufferPlan& buffer = program.buffers[id];
      if (buffer.kind != BufferPlan::Kind::kScratch || placed[id]) continue;
      if (buffer.bytes > kMaxBufferBytes || arena.size() > kMaxBufferBytes) {
        return ResourceExhausted(
            "{}: a result of shape {} is too large to plan for; bound its "
            "sizes",
            instruction.label, ToString(output.shape));
      }
      buffer.arena_offset = arena.Take(Padded(buffer));
      placed[id] = true;
      released_after[last_use[id]].push_back(id);
    }
    for (const int done : released_after[i])
      arena.Release(program.buffers[done].arena_offset,
                    Padded(program.buffers[done]));
  }
  program.arena_bytes = arena.size();
  return absl::OkStatus();
}

}  // namespace graft

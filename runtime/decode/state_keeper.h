// Looks after the state in a runner's buffers between launches: it starts it,
// slides its windows, and takes it back to an earlier column.
#pragma once

#include "graft/runtime/decode/step_graph.h"
#include "graft/runtime/plan.h"

namespace graft {

class StateKeeper {
 public:
  // `buffers` are the step's, and hold zeros. The device must outlive it.
  static absl::StatusOr<std::unique_ptr<StateKeeper>> Create(
      const StepGraph& step, const std::vector<Buffer>& buffers,
      Device& device);

  // Whether it can always go back so many steps, and no further than that.
  bool TakesBack(int64_t steps) const;
  // Goes back to the state before `column`, or else as little further as it
  // can. Returns the column that is then next.
  int64_t Rewind(int64_t column);

  // For a prompt that runs from `first` to `end`: the column at which a launch
  // should start, so that the prompt's last tokens can be taken back.
  std::optional<int64_t> ExpectPrompt(int64_t first, int64_t end);
  // Queues what must come before a launch that adds columns to the `past` ones,
  // and gives the windows' sizes. After an error, only Rewind(0) is of use.
  absl::Status Prepare(int64_t past, int64_t added, SymbolValues& sizes);

 private:
  // A chat template rewrites fewer of a prompt's last tokens.
  static constexpr int64_t kRewritten = 16;
  // Copying the state costs less than a step, so this adds under 2%.
  static constexpr int64_t kSnapshotPeriod = 64;

  struct Bytes {
    Buffer memory;
    int64_t count = 0;
  };

  // A copy of the recurrent state as it was before a column.
  struct Snapshot {
    std::vector<Buffer> copies;
    int64_t column = 0;  // 0 if it holds none.
  };

  // The caches of one reach, which slide together.
  struct Window {
    HeldWindow held;
    int64_t first = 0;  // The column of their first row.
    std::vector<std::pair<Plan*, Buffer>> slides;

    // Half of the spare rows stay, for a roll-back.
    int64_t margin() const { return (held.room - held.reach) / 2; }
    bool Serves(int64_t column) const {
      return first == 0 || column - first >= held.reach;
    }
  };

  explicit StateKeeper(Device& device) : device_(device) {}

  absl::Status AddWindow(const HeldWindow& held, const Type& type,
                         const Buffer& memory);
  absl::Status Restore(int64_t past);
  absl::Status Save(Snapshot& snapshot, int64_t past);
  absl::Status Slide(Window& window, int64_t past, int64_t added);

  Device& device_;
  std::vector<Bytes> fixed_;
  std::vector<Bytes> recurrent_;
  std::map<std::string, Window> windows_;  // By their symbol.
  // One for the caches of each type and axis.
  std::map<std::string, std::unique_ptr<Plan>> slide_plans_;
  // The first is from the latest prompt; the others take turns. With a fixed
  // cache, which may be written anywhere, they would be of no use.
  std::vector<Snapshot> snapshots_;
  int64_t prompt_mark_ = 0;  // Where the first is to be taken next.
  bool rewound_ = false;     // The buffers are ahead of the next launch.
};

}  // namespace graft

#include "graft/runtime/decode/state_keeper.h"

#include <algorithm>

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"

namespace graft {
namespace {

constexpr const char* kDroppedRows = "dropped";
constexpr const char* kKeptRows = "kept";

// Moves rows of buffer 0, which has this type, to its start.
absl::StatusOr<std::unique_ptr<Plan>> PlanSlide(Type type, int axis,
                                                const Buffer& memory,
                                                Device& device) {
  const Shape strides = DenseStrides(type.shape);
  const Range rows{0, type.shape[axis].offset()};
  type.shape[axis] = Dim::Symbol(kKeptRows);
  Builder b;
  GRAFT_ASSIGN_OR_RETURN(Graph move,
                         b.Finish({{"moved", b.Input("rows", type)}},
                                  {{kDroppedRows, rows}, {kKeptRows, rows}}));
  return Plan::Create(
      {std::move(move)},
      {.inputs = {{0, Dim::Symbol(kDroppedRows) * strides[axis], strides}},
       .outputs = {{0, 0, strides}}},
      {memory}, device);
}

}  // namespace

absl::StatusOr<std::unique_ptr<StateKeeper>> StateKeeper::Create(
    const StepGraph& step, const std::vector<Buffer>& buffers, Device& device) {
  std::unique_ptr<StateKeeper> keeper(new StateKeeper(device));
  for (const StateTensor& tensor : step.state) {
    const Buffer& memory = buffers[step.caches.at(tensor.name).buffer];
    if (const auto held = step.windows.find(tensor.name);
        held != step.windows.end()) {
      GRAFT_RETURN_IF_ERROR(
          keeper->AddWindow(held->second, tensor.type, memory));
    } else if (tensor.kind == StateKind::kFixed && tensor.bytes > 0) {
      keeper->fixed_.push_back({memory, tensor.bytes});
    } else if (tensor.kind == StateKind::kRecurrent && tensor.bytes > 0) {
      keeper->recurrent_.push_back({memory, tensor.bytes});
    }
  }
  if (keeper->fixed_.empty() && !keeper->recurrent_.empty())
    keeper->snapshots_.resize(3);
  for (Snapshot& snapshot : keeper->snapshots_) {
    for (const Bytes& state : keeper->recurrent_) {
      GRAFT_ASSIGN_OR_RETURN(
          snapshot.copies.emplace_back(),
          In("recurrent state", device.Allocate(state.count)));
    }
  }
  return keeper;
}

absl::Status StateKeeper::AddWindow(const HeldWindow& held, const Type& type,
                                    const Buffer& memory) {
  std::unique_ptr<Plan>& plan =
      slide_plans_[fmt::format("{} {}", type.ToString(), held.axis)];
  if (plan == nullptr) {
    GRAFT_ASSIGN_OR_RETURN(plan, PlanSlide(type, held.axis, memory, device_));
  }
  Window& window = windows_.try_emplace(held.rows, Window{held}).first->second;
  window.slides.emplace_back(plan.get(), memory);
  return absl::OkStatus();
}

bool StateKeeper::TakesBack(int64_t steps) const {
  return fixed_.empty() && recurrent_.empty() &&
         std::ranges::all_of(windows_, [&](const auto& entry) {
           return entry.second.margin() >= steps;
         });
}

int64_t StateKeeper::Rewind(int64_t column) {
  int64_t reached = fixed_.empty() && recurrent_.empty() ? column : 0;
  for (const Snapshot& snapshot : snapshots_) {
    if (snapshot.column <= column) reached = std::max(reached, snapshot.column);
  }
  for (const auto& [symbol, window] : windows_) {
    if (!window.Serves(reached)) reached = 0;
  }
  for (Snapshot& snapshot : snapshots_) {
    if (snapshot.column > reached) snapshot.column = 0;
  }
  for (auto& [symbol, window] : windows_) {
    if (reached == 0) window.first = 0;
  }
  rewound_ = true;
  return reached;
}

std::optional<int64_t> StateKeeper::ExpectPrompt(int64_t first, int64_t end) {
  prompt_mark_ = 0;
  if (snapshots_.empty()) return std::nullopt;
  const int64_t mark = std::max(first, end - kRewritten);
  // Tokens that are fed a few at a time share one.
  if (mark - snapshots_[0].column < kRewritten) return std::nullopt;
  return prompt_mark_ = mark;
}

absl::Status StateKeeper::Prepare(int64_t past, int64_t added,
                                  SymbolValues& sizes) {
  if (rewound_) GRAFT_RETURN_IF_ERROR(Restore(past));
  rewound_ = false;
  if (!snapshots_.empty()) {
    const auto [older, newer] = std::ranges::minmax(
        {&snapshots_[1], &snapshots_[2]}, {}, &Snapshot::column);
    if (past > 0 && past == prompt_mark_) {
      prompt_mark_ = 0;
      GRAFT_RETURN_IF_ERROR(Save(snapshots_[0], past));
    } else if (past - newer->column >= kSnapshotPeriod) {
      GRAFT_RETURN_IF_ERROR(Save(*older, past));
    }
  }
  for (auto& [symbol, window] : windows_) {
    if (past + added - window.first > window.held.room)
      GRAFT_RETURN_IF_ERROR(Slide(window, past, added));
    sizes[symbol] = past - window.first;
  }
  return absl::OkStatus();
}

absl::Status StateKeeper::Restore(int64_t past) {
  if (past == 0) {
    for (const auto* states : {&fixed_, &recurrent_}) {
      for (const Bytes& state : *states)
        GRAFT_RETURN_IF_ERROR(device_.Zero(state.memory.get(), state.count));
    }
    return absl::OkStatus();
  }
  const auto snapshot = std::ranges::find(snapshots_, past, &Snapshot::column);
  for (size_t i = 0; i < recurrent_.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(device_.Copy(recurrent_[i].memory.get(),
                                       snapshot->copies[i].get(),
                                       recurrent_[i].count));
  }
  return absl::OkStatus();
}

absl::Status StateKeeper::Save(Snapshot& snapshot, int64_t past) {
  for (size_t i = 0; i < recurrent_.size(); ++i) {
    GRAFT_RETURN_IF_ERROR(device_.Copy(snapshot.copies[i].get(),
                                       recurrent_[i].memory.get(),
                                       recurrent_[i].count));
  }
  snapshot.column = past;
  return absl::OkStatus();
}

absl::Status StateKeeper::Slide(Window& window, int64_t past, int64_t added) {
  const int64_t kept =
      std::min(window.held.reach + window.margin(), window.held.room - added);
  const SymbolValues sizes = {{kDroppedRows, past - kept - window.first},
                              {kKeptRows, kept}};
  for (const auto& [plan, memory] : window.slides) {
    plan->Rebind(0, memory.get());
    GRAFT_RETURN_IF_ERROR(plan->Launch(sizes));
  }
  window.first = past - kept;
  return absl::OkStatus();
}

}  // namespace graft

// A session, a decoder or an engine, once for each rank of its device.
#pragma once

#include "graft/ir/support/status.h"
#include "graft/runtime/ranks/group.h"

namespace graft {

template <class State>
class Ranked {
 public:
  using Make = absl::FunctionRef<absl::StatusOr<std::unique_ptr<State>>(
      size_t local, std::shared_ptr<Device> device)>;

  // On one device, whether or not that is a rank.
  explicit Ranked(std::unique_ptr<State> state) {
    states_.push_back(std::move(state));
  }

  static absl::StatusOr<std::unique_ptr<Ranked>> Create(
      const std::shared_ptr<Device>& device, ranks::Call call, Make make) {
    ranks::Group* group = ranks::Group::Of(*device);
    if (group == nullptr) {
      GRAFT_ASSIGN_OR_RETURN(std::unique_ptr<State> state, make(0, device));
      return std::make_unique<Ranked>(std::move(state));
    }
    auto all = std::make_unique<Ranked>(nullptr);
    all->group_ = group->shared_from_this();
    all->states_.resize(group->numbers().size());
    call.interruptible = true;
    GRAFT_RETURN_IF_ERROR(
        group->Run(call, [&](size_t local, std::string&) -> absl::Status {
          GRAFT_ASSIGN_OR_RETURN(all->states_[local],
                                 make(local, group->device(local)));
          return absl::OkStatus();
        }));
    return all;
  }

  size_t size() const { return states_.size(); }
  State& first() const { return *states_[0]; }
  State& at(size_t local) const { return *states_[local]; }
  // Null on one device.
  ranks::Group* group() const { return group_.get(); }

  // What `work(state)` gives on the first rank: a Status or a StatusOr. If it
  // also takes a string, all ranks must leave the same in that.
  template <class Work>
  auto Each(const ranks::Call& call, Work work) {
    const auto run = [&](size_t local, std::string& outcome) {
      if constexpr (std::is_invocable_v<Work, State&>) {
        return work(at(local));
      } else {
        return work(at(local), outcome);
      }
    };
    std::string unread;
    if (group_ == nullptr) return run(0, unread);
    decltype(run(0, unread)) result;
    const absl::Status status =
        group_->Run(call, [&](size_t local, std::string& outcome) {
          return local == 0 ? StatusOf(result = run(local, outcome))
                            : StatusOf(run(local, outcome));
        });
    if (!status.ok()) result = status;
    return result;
  }

 private:
  static absl::Status StatusOf(const absl::Status& status) { return status; }
  template <class T>
  static absl::Status StatusOf(const absl::StatusOr<T>& result) {
    return result.status();
  }

  std::shared_ptr<ranks::Group> group_;
  std::vector<std::unique_ptr<State>> states_;
};

}  // namespace graft

// The ranks of one process: all of them, or one under a launcher. The first
// runs on the caller's thread, and each other on its own.
#pragma once

#include "graft/backends/communicator.h"
#include "graft/backends/device.h"
#include "graft/runtime/ranks/launcher.h"
#include "graft/runtime/ranks/link.h"
#include "graft/runtime/ranks/worker.h"

namespace graft::ranks {

// Each rank picks the tokens, so all must be of a kind that rounds alike.
std::string KindOf(const DeviceInfo& device);
absl::Status CheckAlike(std::span<const std::string> kinds);

class Group;

class Rank : public Communicator {
 public:
  Rank(Group& group, int number, std::shared_ptr<Device> device, Socket socket,
       Seconds timeout);
  ~Rank() override;

  int ranks() const override;
  int sharers() const override { return sharers_; }
  Collectives& collectives() override { return *collectives_; }
  absl::StatusOr<std::vector<std::string>> Exchange(
      std::string_view topic, std::string_view offer) override {
    return link_.Exchange(topic, offer, "");
  }
  absl::Status QueueTogether(int64_t collectives,
                             absl::FunctionRef<absl::Status()> queue) override;
  void Advance() override { link_.Advance(); }
  absl::Status status() const override { return link_.status(); }

  Group& group() const { return group_; }
  int number() const { return number_; }
  Device& device() const { return *device_; }
  Link& link() { return link_; }
  // Checks that the ranks' devices go together, and connects them.
  absl::Status Connect();

 private:
  Group& group_;
  const int number_;
  const std::shared_ptr<Device> device_;
  int sharers_ = 1;
  // Collectives, under the group's mutex.
  int64_t announced_ = 0;
  int64_t queued_ = 0;
  std::unique_ptr<Collectives> collectives_;
  Link link_;
};

// What all ranks do together.
struct Call {
  std::string_view name;
  // A digest, by which processes check that they were asked for the same.
  std::function<std::string()> arguments;
  // If so, the group cannot go on after it has failed on some ranks only.
  bool changes_state = true;
  // An interrupt breaks the group, so most calls leave it for later.
  bool interruptible = false;
};

class Group : public std::enable_shared_from_this<Group> {
 public:
  // Gives the first device, which keeps the group alive.
  static absl::StatusOr<std::shared_ptr<Device>> Open(
      std::vector<std::shared_ptr<Device>> devices,
      const std::optional<Launch>& launch, Seconds timeout,
      std::optional<bool> split_keys);
  // Null for a device that is no rank.
  static Group* Of(const Device& device);

  int ranks() const { return ranks_; }
  // Those of this process. `local` counts among them.
  std::vector<int> numbers() const;
  Rank& rank(size_t local) const { return *members_[local]; }
  std::shared_ptr<Device> device(size_t local);
  bool spans_processes() const { return std::ssize(members_) < ranks_; }
  std::optional<bool> split_keys() const { return split_keys_; }

  // Ranks that succeed must leave the same `outcome`. An error that all of them
  // meet is given as it is, and any other names its rank.
  using Work =
      absl::FunctionRef<absl::Status(size_t local, std::string& outcome)>;
  absl::Status Run(const Call& call, Work work);
  // Of the rank that has the least.
  absl::StatusOr<int64_t> FreeBytes();

 private:
  friend class Rank;

  Group() = default;
  absl::Status RunOn(size_t local, const Call& call, Work work);

  int ranks_ = 0;
  std::optional<bool> split_keys_;
  bool busy_ = false;
  std::mutex mutex_;
  std::condition_variable counted_;
  std::jthread hub_;
  std::vector<std::unique_ptr<Rank>> members_;
  std::vector<std::unique_ptr<Worker>> workers_;  // For all but the first.
};

}  // namespace graft::ranks

// Runs a model on inputs of any sizes, with a Session for each that it needs.
#pragma once

#include <list>
#include <memory>
#include <optional>
#include <set>

#include "graft/runtime/session.h"
#include "graft/runtime/stretch.h"

namespace graft::c {

// On the CPU a session serves a bucket of sizes, and several are kept. On a GPU
// the best kernels depend on the very sizes, and only small ones are kept. The
// inputs alone decide which session runs, so the bits do not depend on history.
class SessionCache {
 public:
  // A size that `options` bounds is planned for those bounds.
  SessionCache(Graph model, std::shared_ptr<Device> device,
               SessionOptions options);

  const Graph& model() const { return versions_.model(); }

  // For a model whose sizes all have bounds.
  absl::Status PlanNow();
  absl::StatusOr<TensorMap> Run(const TensorMap& inputs);
  absl::Status Launch(const LaunchArguments& arguments);
  absl::Status Wait();
  Device& device() const { return *device_; }

 private:
  struct Key {
    std::shared_ptr<const Graph> graph;
    SymbolRanges bounds;

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key;
    std::optional<Session> session;  // None for a bucket that was given up.
    // Those of its last launch, if it had no input to copy.
    std::optional<std::map<std::string, Extents>> shapes;
  };

  Key KeyFor(std::shared_ptr<const Graph> graph, const SymbolValues& sizes,
             Range (*range_of)(int64_t)) const;
  // These leave the entry first.
  Entry* Find(const Key& key);
  absl::StatusOr<Session*> SessionFor(const Key& key, bool no_copies);
  Session* SessionForBucket(const Key& key, bool no_copies);
  absl::Status WithSessionFor(const TensorMap& inputs, bool no_copies,
                              absl::FunctionRef<absl::Status(Session&)> work);
  void DropIdle();
  absl::Status TakeTurn(Session& session,
                        absl::FunctionRef<absl::Status(Session&)> work);

  Stretcher versions_;
  std::shared_ptr<Device> device_;
  SessionOptions options_;
  // The sizes that the model divides, as a convolution with a stride does. They
  // have no buckets, whose plans took a tenth to a quarter longer to run.
  std::set<std::string> divided_;
  int64_t draws_ = 0;         // Of all its sessions.
  absl::Status unreported_;   // A fault of a session that has been dropped.
  std::list<Entry> entries_;  // The latest first.
};

}  // namespace graft::c

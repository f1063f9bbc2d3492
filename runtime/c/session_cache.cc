#include "graft/runtime/c/session_cache.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::c {
namespace {

// Of one bucket's plan, and of all idle ones. Planning takes little time beside
// a run that needs more. Only the pages that runs touch cost memory.
constexpr int64_t kMostSpareBytes = 512 << 20;
constexpr size_t kMostSessions = 16;

Range Exactly(int64_t size) { return {size, size}; }

// 0, 1, 2 to 32, 33 to 128, and so on.
Range BucketOf(int64_t size) {
  if (size < 2) return Exactly(size);
  Range bucket{2, 32};
  while (bucket.max < size) bucket = {bucket.max + 1, bucket.max * 4};
  return bucket;
}

}  // namespace

SessionCache::SessionCache(Graph model, std::shared_ptr<Device> device,
                           SessionOptions options)
    : versions_(std::move(model)),
      device_(std::move(device)),
      options_(std::move(options)) {}

SessionCache::Key SessionCache::KeyFor(std::shared_ptr<const Graph> graph,
                                       const SymbolValues& sizes,
                                       Range (*range_of)(int64_t)) const {
  Key key{std::move(graph), options_.bounds};
  for (const auto& [name, size] : sizes)
    key.bounds.try_emplace(name, range_of(size));
  return key;
}

SessionCache::Entry* SessionCache::Find(const Key& key) {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return &*found;
}

void SessionCache::DropIdle() {
  if (entries_.size() > kMostSessions) entries_.pop_back();
  int64_t room =
      Describe(*device_).backend == Backend::kCpu ? kMostSpareBytes : -1;
  entries_.remove_if([&](const Entry& entry) {
    if (&entry == &entries_.front() || !entry.session) return false;
    room -= entry.session->planned_bytes();
    return room < 0;
  });
}

absl::StatusOr<Session*> SessionCache::SessionFor(const Key& key) {
  if (Entry* entry = Find(key); entry != nullptr && entry->session)
    return &*entry->session;
  SessionOptions options = options_;
  options.bounds = key.bounds;
  // While the old plans live, the new one finds its weights on the device.
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         Session::Create(*key.graph, device_, options));
  entries_.push_front({key, std::move(session)});
  return &*entries_.front().session;
}

Session* SessionCache::SessionForBucket(const Key& key) {
  if (Entry* entry = Find(key))
    return entry->session ? &*entry->session : nullptr;
  const absl::StatusOr<Session*> session = SessionFor(key);
  if (!session.ok()) {
    entries_.push_front({key});
  } else if ((*session)->planned_bytes() > kMostSpareBytes) {
    entries_.front().session.reset();
  }
  return SessionForBucket(key);
}

absl::Status SessionCache::PlanNow() {
  return SessionFor({versions_.shared_model(), options_.bounds}).status();
}

absl::StatusOr<TensorMap> SessionCache::Run(const TensorMap& inputs) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<const Graph> graph,
                         versions_.For(inputs));
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(*graph, inputs));
  const Key exact = KeyFor(graph, sizes, Exactly);
  const Key bucket = KeyFor(graph, sizes, BucketOf);
  if (Session* session =
          Describe(*device_).backend == Backend::kCpu && bucket != exact
              ? SessionForBucket(bucket)
              : nullptr) {
    DropIdle();
    // A graph with control ops plans its stages as it runs.
    absl::StatusOr<TensorMap> outputs = session->Run(inputs);
    if (!absl::IsResourceExhausted(outputs.status())) return outputs;
    entries_.front().session.reset();
  }
  GRAFT_ASSIGN_OR_RETURN(Session * session, SessionFor(exact));
  DropIdle();
  return session->Run(inputs);
}

}  // namespace graft::c

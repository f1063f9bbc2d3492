#include "graft/runtime/c/session_cache.h"

#include <algorithm>

#include "graft/ir/support/status.h"

namespace graft::c {
namespace {

// Of one bucket's plan, and of all idle ones. Planning takes little time beside
// a run that needs more. Only the pages that runs touch cost memory.
constexpr int64_t kMostSpareBytes = 512 << 20;
constexpr int64_t kMostIdleGpuBytes = 64 << 20;
constexpr size_t kMostSessions = 16;

Range Exactly(int64_t size) { return {size, size}; }

// 0, 1, 2 to 32, 33 to 128, and so on.
Range BucketOf(int64_t size) {
  if (size < 2) return Exactly(size);
  Range bucket{2, 32};
  while (bucket.max < size) bucket = {bucket.max + 1, bucket.max * 4};
  return bucket;
}

void NoteDivided(const Dim& dim, std::set<std::string>& names) {
  for (const Dim::Term& term : dim.terms()) {
    for (const Dim::Atom& atom : term.atoms) {
      for (const Dim& argument : atom.args) {
        if (atom.kind == Dim::AtomKind::kFloorDiv)
          names.merge(argument.Symbols());
        NoteDivided(argument, names);
      }
    }
  }
}

}  // namespace

SessionCache::SessionCache(Graph model, std::shared_ptr<Device> device,
                           SessionOptions options)
    : versions_(std::move(model)),
      device_(std::move(device)),
      options_(std::move(options)) {
  for (const Node& node : this->model().body.nodes) {
    for (const Type& type : node.types) {
      for (const Dim& extent : type.shape) NoteDivided(extent, divided_);
    }
  }
}

SessionCache::Key SessionCache::KeyFor(std::shared_ptr<const Graph> graph,
                                       const SymbolValues& sizes,
                                       Range (*range_of)(int64_t)) const {
  Key key{std::move(graph), options_.bounds};
  for (const auto& [name, size] : sizes)
    key.bounds.try_emplace(
        name, divided_.contains(name) ? Exactly(size) : range_of(size));
  return key;
}

SessionCache::Entry* SessionCache::Find(const Key& key) {
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return &*found;
}

void SessionCache::DropIdle() {
  int64_t room = Describe(*device_).backend == Backend::kCpu
                     ? kMostSpareBytes
                     : kMostIdleGpuBytes;
  size_t kept = 0;
  entries_.remove_if([&](Entry& entry) {
    if (kept++ == 0) return false;
    if (!entry.session) return kept > kMostSessions;
    if (entry.session->was_captured()) return false;
    room -= entry.session->planned_bytes();
    if (room >= 0 && kept <= kMostSessions) return false;
    unreported_.Update(entry.session->Wait());
    return true;
  });
}

absl::StatusOr<Session*> SessionCache::SessionFor(const Key& key,
                                                  bool no_copies) {
  if (Entry* entry = Find(key); entry != nullptr && entry->session)
    return &*entry->session;
  SessionOptions options = options_;
  options.bounds = key.bounds;
  options.no_copies |= no_copies;
  for (const Entry& entry : entries_) {
    if (entry.session) options.beside = &*entry.session;
  }
  // While the old plans live, the new one finds its weights on the device.
  GRAFT_ASSIGN_OR_RETURN(Session session,
                         Session::Create(*key.graph, device_, options));
  entries_.push_front({key, std::move(session)});
  return &*entries_.front().session;
}

Session* SessionCache::SessionForBucket(const Key& key, bool no_copies) {
  if (Entry* entry = Find(key))
    return entry->session ? &*entry->session : nullptr;
  const absl::StatusOr<Session*> session = SessionFor(key, no_copies);
  if (!session.ok()) {
    entries_.push_front({key});
  } else if ((*session)->planned_bytes() > kMostSpareBytes) {
    entries_.front().session.reset();
  }
  return SessionForBucket(key, no_copies);
}

absl::Status SessionCache::PlanNow() {
  return SessionFor({versions_.shared_model(), options_.bounds}, false)
      .status();
}

absl::Status SessionCache::TakeTurn(
    Session& session, absl::FunctionRef<absl::Status(Session&)> work) {
  session.set_draws(draws_);
  absl::Status status = work(session);
  draws_ = session.draws();
  return status;
}

absl::Status SessionCache::WithSessionFor(
    const TensorMap& inputs, bool no_copies,
    absl::FunctionRef<absl::Status(Session&)> work) {
  GRAFT_ASSIGN_OR_RETURN(const std::shared_ptr<const Graph> graph,
                         versions_.For(inputs));
  GRAFT_ASSIGN_OR_RETURN(const SymbolValues sizes, BindSizes(*graph, inputs));
  const Key exact = KeyFor(graph, sizes, Exactly);
  const Key bucket = KeyFor(graph, sizes, BucketOf);
  if (Session* session =
          Describe(*device_).backend == Backend::kCpu && bucket != exact
              ? SessionForBucket(bucket, no_copies)
              : nullptr) {
    DropIdle();
    // A graph with control ops plans its stages as it runs.
    absl::Status status = TakeTurn(*session, work);
    if (!absl::IsResourceExhausted(status)) return status;
    entries_.front().session.reset();
  }
  GRAFT_ASSIGN_OR_RETURN(Session * session, SessionFor(exact, no_copies));
  absl::Status status = TakeTurn(*session, work);
  // Only now has a session without copies found the weights of the others.
  if (!session->was_captured()) DropIdle();
  return status;
}

absl::StatusOr<TensorMap> SessionCache::Run(const TensorMap& inputs) {
  absl::StatusOr<TensorMap> outputs;
  GRAFT_RETURN_IF_ERROR(WithSessionFor(inputs, false, [&](Session& session) {
    return (outputs = session.Run(inputs)).status();
  }));
  return outputs;
}

absl::Status SessionCache::Launch(const LaunchArguments& arguments) {
  const auto same = [](const auto& given, const auto& known) {
    return given.first == known.first && given.second.shape == known.second;
  };
  const auto launch = [&](Session& session) {
    return session.Launch(arguments);
  };
  if (!entries_.empty() && arguments.host_inputs.empty()) {
    if (Entry& last = entries_.front();
        last.session && last.shapes &&
        std::ranges::equal(arguments.inputs, *last.shapes, same))
      return TakeTurn(*last.session, launch);
  }
  GRAFT_RETURN_IF_ERROR(WithSessionFor(arguments.Outlines(), true, launch));
  auto& shapes = entries_.front().shapes;
  shapes.reset();
  if (!arguments.host_inputs.empty()) return absl::OkStatus();
  auto& known = shapes.emplace();
  for (const auto& [name, tensor] : arguments.inputs)
    known[name] = tensor.shape;
  return absl::OkStatus();
}

absl::Status SessionCache::Wait() {
  for (Entry& entry : entries_) {
    if (entry.session) unreported_.Update(entry.session->Wait());
  }
  return std::exchange(unreported_, absl::OkStatus());
}

}  // namespace graft::c

#include "graft/ir/support/host_pool.h"

#include <utility>

namespace graft {
namespace {

const HostPool*& PoolOfThread() {
  thread_local const HostPool* pool = nullptr;
  return pool;
}

}  // namespace

HostPool::HostPool(Run run)
    : run_(run), outer_(std::exchange(PoolOfThread(), this)) {}

HostPool::~HostPool() { PoolOfThread() = outer_; }

const HostPool* HostPool::Current() { return PoolOfThread(); }

void HostPool::Share(size_t workers, absl::FunctionRef<void()> work) const {
  run_(workers, [work] {
    const auto alone = [](size_t, absl::FunctionRef<void()> inner) { inner(); };
    const HostPool within(alone);
    work();
  });
}

}  // namespace graft

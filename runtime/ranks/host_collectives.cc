#include "graft/runtime/ranks/host_collectives.h"

#include <algorithm>

#include "graft/ir/storage.h"
#include "graft/ir/support/status.h"

namespace graft::ranks {
namespace {

template <class Stored>
void AddUp(const std::vector<std::string>& terms, std::span<Stored> sum) {
  using Wide = std::conditional_t<std::is_integral_v<Stored>, uint64_t, double>;
  for (size_t i = 0; i < sum.size(); ++i) {
    Wide total = 0;
    for (const std::string& bytes : terms)
      total += Convert<Wide>(reinterpret_cast<const Stored*>(bytes.data())[i]);
    sum[i] = Convert<Stored>(total);
  }
}

class OnHost : public Collectives {
 public:
  explicit OnHost(Communicator& peers) : peers_(peers) {}

  absl::Status AllReduce(const TensorRef& data, void*) override {
    GRAFT_ASSIGN_OR_RETURN(const auto terms, Swap("an all-reduce", data));
    VisitStorage(data.dtype, [&]<class Stored>(Stored) {
      AddUp(terms, std::span(static_cast<Stored*>(data.data), data.size()));
    });
    return absl::OkStatus();
  }

  absl::Status AllGather(const TensorRef& part, void* all, void*) override {
    GRAFT_ASSIGN_OR_RETURN(const auto parts, Swap("an all-gather", part));
    auto* to = static_cast<char*>(all);
    for (const std::string& bytes : parts)
      to = std::ranges::copy(bytes, to).out;
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<std::vector<std::string>> Swap(const char* op,
                                                const TensorRef& own) {
    const size_t size = own.size() * SizeOf(own.dtype);
    GRAFT_ASSIGN_OR_RETURN(
        std::vector<std::string> all,
        peers_.Exchange(fmt::format("{} of {}", op, own.type().ToString()),
                        {static_cast<const char*>(own.data), size}));
    if (std::ranges::count(all, size, &std::string::size) != peers_.ranks())
      return Internal("{} has brought parts of other sizes", op);
    return all;
  }

  Communicator& peers_;
};

}  // namespace

std::unique_ptr<Collectives> HostCollectives(Communicator& peers) {
  return std::make_unique<OnHost>(peers);
}

}  // namespace graft::ranks

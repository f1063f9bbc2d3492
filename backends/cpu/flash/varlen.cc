#include <absl/container/flat_hash_set.h>

#include <numeric>

#include "graft/backends/cpu/flash/attention.h"
#include "graft/backends/cpu/ops/ops.h"
#include "graft/backends/cpu/vector/cursor.h"

namespace graft::cpu {
namespace {

using attention::Fault;

Fault CheckOne(const attention::Params& p, const attention::Limits& limits,
               int index) {
  if (const Fault fault = CheckStarts(p, limits, index); fault.instruction != 0)
    return fault;
  const attention::Request request = FindRequest(p, index);
  Fault fault = CheckRequest(p, limits, request);
  for (int query = 0;
       fault.instruction == 0 && p.preparation.cos.data != nullptr &&
       query < request.queries;
       ++query) {
    fault = CheckPosition(p, limits, request, query);
  }
  absl::flat_hash_set<int64_t> pages;
  for (int entry = 0;
       fault.instruction == 0 && entry < limits.pages_per_request; ++entry) {
    const int64_t page = PageOf(p, request, entry);
    fault = FirstOf(CheckPage(p, limits, request, entry, page),
                    Require(page == -1 || pages.insert(page).second,
                            attention::kPageTwice, page, 0, index));
  }
  return fault;
}

// For requests that passed CheckOne.
Fault CheckAppendedPages(const attention::Params& p) {
  absl::flat_hash_set<int64_t> pages;
  for (int index = 0; AppendsToPages(p) && index < p.batch; ++index) {
    const attention::Request request = FindRequest(p, index);
    for (int nth = 0;; ++nth) {
      const int64_t page = AppendedPage(p, request, nth);
      if (page < 0) break;
      if (!pages.insert(page).second) return {1, attention::kPageShared, page};
    }
  }
  return {};
}

}  // namespace

Fault AttendPacked(attention::VarlenCall packed) {
  const attention::Params& p = packed.call.params;
  absl::flat_hash_set<int64_t> slots;
  for (int index = 0; index < p.batch; ++index) {
    if (const Fault fault = CheckOne(p, packed.limits, index);
        fault.instruction != 0)
      return fault;
    if (packed.limits.checks_slots && !slots.insert(p.slots[index]).second)
      return {1, attention::kSlotTwice, p.slots[index]};
  }
  if (const Fault fault = CheckAppendedPages(p); fault.instruction != 0)
    return fault;
  for (const attention::CacheCopy& copy : packed.copies)
    Copy(copy.from, copy.to);
  std::vector<std::byte> staging(packed.staging_bytes);
  packed.StageAt(staging.data());
  return Attend(packed.call);
}

void RmsNorm(const TensorRef& input, const TensorRef& gain, double epsilon,
             const TensorRef& output) {
  std::vector<double> gains(gain.size());
  std::vector<double> row(gains.size());
  Cursor(gain).Read(std::span(gains));
  Cursor from(input);
  Cursor to(output);
  for (int64_t left = input.size(); left > 0; left -= gain.size()) {
    from.Read(std::span(row));
    const double root =
        std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) /
                      static_cast<double>(row.size()) +
                  epsilon);
    for (size_t i = 0; i < row.size(); ++i) row[i] *= gains[i] / root;
    to.Write(std::span(row));
  }
}

}  // namespace graft::cpu

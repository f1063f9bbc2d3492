#include "graft/passes/arm_request.h"

#include <absl/strings/numbers.h>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

bool Matches(std::string_view pattern, std::string_view name) {
  size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  // Each piece between two stars takes its first occurrence.
  for (size_t end = star; star != std::string_view::npos;) {
    name.remove_prefix(end);
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    end = name.find(pattern.substr(0, star));
    if (end == std::string_view::npos) return false;
    end += std::min(star, pattern.size());
  }
  return name.ends_with(pattern);
}

absl::StatusOr<std::vector<size_t>> FindSites(
    const std::string& sites, std::span<const std::string> names) {
  std::vector<size_t> found;
  for (size_t i = 0; i < names.size(); ++i) {
    if (Matches(sites, names[i])) found.push_back(i);
  }
  if (!found.empty()) return found;
  if (names.empty())
    return InvalidArgument("no site is {}: the graph has none", Quote(sites));
  const size_t dash = sites.find('-');
  size_t first = 0;
  size_t last = 0;
  if (!absl::SimpleAtoi(sites.substr(0, dash), &first) ||
      !absl::SimpleAtoi(sites.substr(dash == std::string::npos ? 0 : dash + 1),
                        &last) ||
      first > last || last >= names.size()) {
    return InvalidArgument(
        "no site is {}: the sites are numbered 0 to {}, and the first is "
        "named {}",
        Quote(sites), names.size() - 1, Quote(names[0]));
  }
  while (first <= last) found.push_back(first++);
  return found;
}

}  // namespace

std::optional<Fused::Kind> SitePin::FusedKind() const {
  const size_t colon = sites.find(':');
  if (colon == std::string::npos) return std::nullopt;
  return EnumFromName<Fused::Kind>(sites.substr(0, colon));
}

bool SitePin::Names(std::string_view name) const {
  return Matches(
      std::string_view(sites).substr(FusedKind() ? sites.find(':') + 1 : 0),
      name);
}

absl::StatusOr<std::vector<ArmRequest>> RequestsBySite(
    const ArmRequest& request, std::span<const std::string> names) {
  std::vector requests(names.size(),
                       ArmRequest(request.policy, request.kernel));
  for (const SitePin& pin : request.pins) {
    if (pin.FusedKind()) continue;
    GRAFT_ASSIGN_OR_RETURN(const std::vector<size_t> sites,
                           FindSites(pin.sites, names));
    for (const size_t site : sites) {
      requests[site].policy = pin.policy.value_or(requests[site].policy);
      requests[site].kernel = pin.kernel.value_or(requests[site].kernel);
    }
  }
  for (const Measurement& measurement : request.measurements) {
    if (measurement.site < 0 || measurement.site >= std::ssize(names)) {
      return InvalidArgument("a measurement is of site {}, but there are {}",
                             measurement.site, names.size());
    }
    requests[measurement.site].measurements.push_back(measurement);
  }
  for (ArmRequest& own : requests) {
    if (own.policy == ArmPolicy::kAuto && !own.kernel.empty())
      own.policy = ArmPolicy::kFused;
  }
  return requests;
}

}  // namespace graft

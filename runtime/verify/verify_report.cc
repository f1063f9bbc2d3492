// What VerifySites found, as JSON.
#include <algorithm>

#include "graft/runtime/json.h"
#include "graft/runtime/verify.h"

namespace graft {
namespace {

Json SiteJson(const SiteReport& site, const std::string& phase) {
  Json arms = Json::array();
  for (const ArmReport& arm : site.arms) {
    arms.push_back({{"arm", arm.kernel.empty() ? 0 : 1},
                    {"kernel", OrNull(arm.kernel)},
                    {"max_error", arm.max_error},
                    {"relative_error", arm.relative_error},
                    {"us", arm.microseconds},
                    {"passed", arm.passed}});
  }
  const bool fused = !site.arms.empty();
  return {{"site", site.site},
          {"node", site.node},
          {"kind", site.kind},
          {"phase", phase},
          {"description", OrNull(site.description)},
          {"fused", fused},
          {"passed", site.passed()},
          {"reason", fused ? Json() : Json(site.decision.text)},
          {"tolerance", fused ? Json(site.tolerance) : Json()},
          {"nan_share", site.nan_share},
          {"arms", arms}};
}

}  // namespace

bool SiteReport::passed() const {
  return std::ranges::all_of(arms, &ArmReport::passed);
}

std::string ToJson(const std::vector<PhaseReport>& phases,
                   const DeviceInfo& device) {
  Json json = {{"device", device.ToString()},
               {"passed", true},
               {"phases", Json::object()},
               {"sites", Json::array()},
               {"fusions", Json::array()}};
  for (const PhaseReport& phase : phases) {
    json["phases"][phase.phase] = {{"sizes", phase.sizes},
                                   {"made_up", phase.made_up}};
    for (const auto& [key, sites] :
         {std::pair("sites", &phase.sites), {"fusions", &phase.fusions}}) {
      for (const SiteReport& site : *sites) {
        json[key].push_back(SiteJson(site, phase.phase));
        if (!site.passed()) json["passed"] = false;
      }
    }
  }
  return Dump(json);
}

}  // namespace graft

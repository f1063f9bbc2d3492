#include "graft/tools/site_list.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <map>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/tools/output.h"

namespace graft::tools {
namespace {

constexpr size_t kMostRanges = 5;

bool IsEvenlySpaced(const Group& numbers) {
  for (size_t i = 2; i < numbers.size(); ++i) {
    if (numbers[i] - numbers[i - 1] != numbers[1] - numbers[0]) return false;
  }
  return true;
}

}  // namespace

std::vector<Group> GroupByKey(std::span<const std::string> keys) {
  std::map<std::string_view, size_t> places;
  std::vector<Group> groups;
  for (int i = 0; i < std::ssize(keys); ++i) {
    const auto [place, added] = places.try_emplace(keys[i], groups.size());
    if (added) groups.emplace_back();
    groups[place->second].push_back(i);
  }
  return groups;
}

std::string ListNumbers(const Group& numbers) {
  std::vector<std::string> ranges;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1)
      ++last;
    ranges.push_back(first == last
                         ? std::to_string(numbers[first])
                         : fmt::format("{}-{}", numbers[first], numbers[last]));
  }
  if (ranges.size() > kMostRanges) {
    const auto shown = ranges.begin() + (IsEvenlySpaced(numbers) ? 2 : 3);
    ranges.insert(ranges.erase(shown, ranges.end() - 1), "..");
  }
  return Join(ranges, ",");
}

std::string NameFirst(const std::string& name, size_t count) {
  return count == 1 ? Printable(name)
                    : fmt::format("{} and {} more", Printable(name), count - 1);
}

std::string Counted(size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string ListRefusals(std::span<const Refusal> refusals, bool all) {
  std::vector<std::string> keys;
  for (const auto& [site, node, decision, phase] : refusals) {
    std::string key = phase + decision.node + decision.text + decision.remedy;
    // Recognition names nodes, which differ from layer to layer.
    if (!all && !decision.node.empty()) std::erase_if(key, absl::ascii_isdigit);
    keys.push_back(key);
  }
  std::string text;
  for (const Group& group : GroupByKey(keys)) {
    const auto& [site, node, decision, phase] = refusals[group[0]];
    Group sites;
    for (const int i : group) sites.push_back(refusals[i].site);
    text += fmt::format("\n{} {} ({}){}\n  Why:        {}\n",
                        group.size() == 1 ? "Site" : "Sites",
                        ListNumbers(sites), NameFirst(node, group.size()),
                        phase.empty() ? "" : ", " + Printable(phase) + " phase",
                        Printable(decision.text));
    if (!decision.node.empty()) {
      text += fmt::format("  Stopped at: {}\n", Printable(decision.node));
    }
    if (!decision.remedy.empty())
      text += fmt::format("  Remedy:     {}\n", Printable(decision.remedy));
    if (decision.reason == Reason::kNoDevice) {
      text +=
          "  Flags:      `graft devices` lists the devices, and "
          "--target cuda:sm_90 assumes one\n";
    }
  }
  return text;
}

std::vector<Refusal> RefusalsIn(std::span<const Remark> remarks) {
  std::vector<Refusal> refusals;
  for (int site = 0; site < std::ssize(remarks); ++site) {
    const std::vector<PhaseOutcome>& phases = remarks[site].phases;
    const bool alike =
        std::ranges::all_of(phases, [&](const PhaseOutcome& one) {
          return one.decision.text == phases[0].decision.text;
        });
    for (const PhaseOutcome& outcome : phases) {
      if (!outcome.decision.admitted()) {
        refusals.push_back({site, remarks[site].node, outcome.decision,
                            alike ? "" : outcome.phase});
      }
      if (alike) break;
    }
  }
  return refusals;
}

}  // namespace graft::tools

#include "graft/passes/phase.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

int64_t TypicalLength(const Range& range) {
  constexpr int64_t kWithoutBound = 512;
  return range.max < kMaxSymbolValue ? range.max : kWithoutBound;
}

}  // namespace

SymbolRanges RangesIn(const Graph& graph, const Phase& phase) {
  SymbolRanges ranges = graph.symbols;
  for (const auto& [name, limit] : phase.ranges) {
    Range& range = ranges[name];
    range = {std::clamp(limit.min, range.min, range.max),
             std::clamp(limit.max, range.min, range.max)};
  }
  return ranges;
}

std::vector<Phase> DefaultPhases(const Graph& graph, int64_t capacity) {
  const Value ids = FindDecoderInput(graph, kInputIds);
  const std::vector<CachePair> caches = FindCachePairs(graph);
  if (!ids.valid() || graph.body.type(ids).rank() != 2 || caches.empty())
    return {Phase{}};
  Phase prompt{kPromptPhase, {}};
  for (const CachePair& cache : caches) {
    for (const Dim& extent : graph.body.type(cache.past).shape) {
      for (const std::string& name : extent.Symbols())
        prompt.ranges[name] = {0, capacity};
    }
  }
  Phase decode{kDecodePhase, prompt.ranges};
  const Dim& tokens = graph.body.type(ids).shape[1];
  if (tokens == 1) return {decode};
  if (tokens.AsSymbol() == nullptr) return {prompt};
  prompt.ranges[*tokens.AsSymbol()] = {1, capacity};
  decode.ranges[*tokens.AsSymbol()] = {1, 1};
  return {prompt, decode};
}

bool Fits(const SymbolValues& sizes, const SymbolRanges& ranges) {
  return std::ranges::all_of(sizes, [&](const auto& size) {
    return Dim::Symbol(size.first).Bounds(ranges).Contains(size.second);
  });
}

absl::Status CheckSizes(const Graph& graph, std::span<const Phase> phases,
                        const SymbolValues& sizes) {
  const SymbolValues known = TypicalSizes(graph, {});
  for (const auto& [name, value] : sizes) {
    if (!known.contains(name)) {
      return InvalidArgument(
          "the model has no size {}; it has: {}", Quote(name),
          known.empty() ? "none" : Join(known, ", ", [](const auto& size) {
            return QuoteIfNeeded(size.first);
          }));
    }
    const SymbolValues size = {{name, value}};
    if (std::ranges::none_of(phases, [&](const Phase& phase) {
          return Fits(size, RangesIn(graph, phase));
        })) {
      return OutOfRange(
          "the size {} must be in {}, not {}", QuoteIfNeeded(name),
          Dim::Symbol(name).Bounds(RangesIn(graph, phases[0])).ToString(),
          value);
    }
  }
  return absl::OkStatus();
}

Phase AsPlanned(const Graph& graph, Phase phase, const SymbolValues& sizes) {
  const Value ids = FindDecoderInput(graph, kInputIds);
  if (phase.name == kRunPhase || !ids.valid() ||
      graph.body.type(ids).rank() != 2) {
    for (const auto& [name, size] : sizes) phase.ranges[name] = {size, size};
  } else if (const std::string* batch =
                 graph.body.type(ids).shape[0].AsSymbol()) {
    const int64_t size = sizes.contains(*batch) ? sizes.at(*batch) : 1;
    phase.ranges[*batch] = {size, size};
  }
  return phase;
}

SymbolValues TypicalSizes(const Graph& graph, const SymbolRanges& ranges) {
  SymbolValues sizes;
  for (const Value input : graph.body.parameters()) {
    const Shape& shape = graph.body.type(input).shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (const std::string& name : shape[axis].Symbols()) {
        const Range range = Dim::Symbol(name).Bounds(ranges);
        sizes.try_emplace(name, std::clamp(axis == 0 ? 1 : TypicalLength(range),
                                           range.min, range.max));
      }
    }
  }
  // Those that control ops give.
  for (const Node& node : graph.body.nodes) {
    for (const std::string& name : SymbolsOf(node)) {
      const Range range = Dim::Symbol(name).Bounds(ranges);
      sizes.try_emplace(name,
                        std::clamp(TypicalLength(range), range.min, range.max));
    }
  }
  return sizes;
}

}  // namespace graft

#include "graft/passes/decoder/invariance.h"

#include <algorithm>

#include "graft/ir/builder.h"
#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/tracer.h"

namespace graft {
namespace {

using dependence::Axis;
using dependence::Description;
using dependence::Factor;
using dependence::Influence;
using dependence::Influences;
using dependence::Trace;

// The influences on a result, whose rows must be on axis 0.
Influences OnResult(const Trace& trace, Value value) {
  dependence::Frame frame = trace.frame;
  frame.node = value.node;
  Description result = trace[value];
  for (size_t axis = 0; axis < result.layout.size(); ++axis) {
    const Axis& factors = result.layout[axis];
    const bool rows = axis == 0 && factors.size() == 1 &&
                      factors[0].kind == Factor::Kind::kRows;
    const bool tokens = factors.size() == 1 &&
                        factors[0].kind == Factor::Kind::kTokens &&
                        (factors[0].start + factors[0].extent == frame.total ||
                         factors[0].extent == frame.room);
    if (!rows && !tokens) frame.Blur(result, axis);
  }
  if (result.Tokens(0) != nullptr && result.Tokens(1) != nullptr) {
    for (size_t axis = 1; axis < result.layout.size(); ++axis)
      frame.Blur(result, axis);
  }
  return frame.At(result, {}).Inexact(value.node).influences;
}

// The logits may depend on the length, since only the last token's are read.
// The cache serves longer sequences too.
Influences OnResults(const BoundDecoder& decoder, const Trace& trace) {
  const Graph& graph = decoder.graph;
  Influences all = OnResult(trace, graph.FindResult(kLogits));
  all.Remove(Influence::kLater);
  for (const std::string& name : graph.result_names) {
    if (decoder.opens && name.starts_with(kPresentPrefix))
      all.Add(OnResult(trace, graph.FindResult(name)));
  }
  for (const CachePair& cache : FindCachePairs(graph)) {
    all.Add(OnResult(trace, cache.present));
    const Node& present = graph.body.node(cache.present);
    if (decoder.state.at(cache.past_name).kind == StateKind::kRecurrent) {
      // A step's graph keeps a lone token of padding out of each row of it.
      const Shape& shape = graph.body.type(cache.past).shape;
      const bool single = decoder.tokens() == 1;
      if (!single || shape.empty() || shape[0] != decoder.rows())
        all.Add(Influence::kPadding, cache.past.node);
      if (!single && !trace.shifted.contains(cache.past_name) &&
          !trace.threaded.contains(cache.past_name))
        all.Add(Influence::kSplit, cache.present.node);
    } else if (!present.Is<Concat>() && !present.Is<Scatter>()) {
      all.Add(Influence::kUnwritten, cache.present.node);
    }
  }
  return all;
}

Doubt FirstDoubt(const Graph& graph, const Influences& influences,
                 std::initializer_list<Influence> kinds) {
  constexpr std::array kWhat = {
      "the other rows of the batch", "the padding before a sequence",
      "where the tokens of a call start", "later tokens, or their number",
      "a cache that is not simply appended to"};
  std::optional<Influence> first;
  for (const Influence kind : kinds) {
    const std::optional<int> node = influences.Origin(kind);
    if (node && (!first || node < influences.Origin(*first))) first = kind;
  }
  if (!first) return std::nullopt;
  return fmt::format("{} may depend on {}",
                     graph.body.nodes[*influences.Origin(*first)].ToString(),
                     kWhat[static_cast<size_t>(*first)]);
}

absl::StatusOr<Graph> PinLengths(const Graph& graph, const Trace& trace) {
  const Dim length = trace.frame.total + Dim::Symbol(kLaterSymbol);
  Builder b;
  return Rewrite(graph, b, [&](int id, Node node) {
    for (const dependence::LengthRead& read : trace.reads) {
      if (read.node != id) continue;
      Value& operand = node.operands[read.operand];
      const Type type = b.type(operand);
      operand = b.CastTo(
          b.Add(Size{read.value.Substitute({{dependence::kLength, length}})}),
          type.dtype);
      if (type.rank() > 0) operand = b.Add(Broadcast{type.shape}, {operand});
    }
    return std::optional(b.AddNode(std::move(node)));
  });
}

// Other models can be called in only one way.
bool TakesParts(const BoundDecoder& decoder) {
  return decoder.opens || (!decoder.state.empty() && decoder.tokens() != 1);
}

// A size from data may depend on anything, and so may all that has that size.
Invariance Unproved(const BoundDecoder& decoder) {
  const auto control =
      std::ranges::find_if(decoder.graph.body.nodes, &Node::IsControl);
  const std::string doubt = control->ToString() + " is decided on the host";
  Invariance result{.padding = doubt, .straight = doubt};
  if (decoder.rows() != 1) result.rows = doubt;
  if (TakesParts(decoder)) result.parts = doubt;
  return result;
}

}  // namespace

bool LengthUse::IsSteady(const Range& lengths) const {
  const Range effects = effect_.Bounds({{dependence::kLength, lengths}});
  return lengths.min == lengths.max || effects.min == effects.max;
}

bool LengthUse::IsSwitch() const {
  const Range effects = effect_.Bounds({});
  return effects.max / 2 - effects.min / 2 <= 1;
}

absl::StatusOr<Invariance> ProveInvariance(BoundDecoder& decoder) {
  using enum Influence;
  if (!IsStraight(decoder.graph.body)) return Unproved(decoder);
  BoundDecoder plain = decoder;
  GRAFT_ASSIGN_OR_RETURN(plain.graph, WithoutArms(decoder.graph));
  const Graph& graph = plain.graph;
  const Trace equal = dependence::TraceEqualRows(plain);
  const Influences influences = OnResults(plain, equal);
  Invariance result;
  if (plain.rows() != 1)
    result.rows = FirstDoubt(graph, influences, {kOtherRows});
  if (TakesParts(plain))
    result.parts = FirstDoubt(graph, influences, {kSplit, kLater, kUnwritten});
  // Padding moves the ends of calls within a sequence.
  result.padding = result.rows ? result.rows : result.parts;
  if (!result.padding && plain.rows() != 1) {
    const Influences padded =
        OnResults(plain, dependence::TracePaddedRows(plain, equal.reads));
    result.padding = FirstDoubt(graph, padded, {kOtherRows, kPadding});
    if (!result.padding)
      result.padding = FirstDoubt(graph, padded, {kSplit, kUnwritten});
  }
  if (equal.table) result.positions = equal.table->positions;
  for (const dependence::LengthRead& read : equal.reads)
    result.length_uses.emplace_back(graph.body.nodes[read.node].ToString(),
                                    read.effect);
  if (!equal.reads.empty()) {
    GRAFT_ASSIGN_OR_RETURN(decoder.graph, PinLengths(graph, equal));
    decoder.graph.symbols[kLaterSymbol] = {0, decoder.capacity - 1};
  }
  return result;
}

}  // namespace graft

#include "graft/passes/decoder/tracer.h"

#include <algorithm>

#include "graft/ir/decoder_names.h"
#include "graft/ir/decompose.h"
#include "graft/passes/decoder/affine.h"
#include "graft/passes/decoder/edits.h"
#include "graft/passes/decoder/rules.h"

namespace graft::dependence {
namespace {

Description Transposed(Description x, const Transpose& op) {
  const Layout before = x.layout;
  for (size_t axis = 0; axis < before.size(); ++axis)
    x.layout[axis] = before[op.order[axis]];
  return x;
}

// The value that all elements have, if it changes with the length alone.
std::optional<Dim> FunctionOfLength(const Frame& frame, const Description& x) {
  const Element first = frame.At(x, {});
  if (!first.integer || first.number ||
      first.integer->Symbols() != std::set<std::string>{kLength})
    return std::nullopt;
  const bool same = std::ranges::all_of(frame.Cases(x), [&](const Case& where) {
    return frame.At(x, where).SameAs(first);
  });
  return same ? first.integer : std::nullopt;
}

// A number that tells what a comparison gives for operands `gap` apart.
Dim Outcome(Fn fn, const Dim& gap) {
  const bool above = fn == Fn::kGt || fn == Fn::kLe;
  const bool below = fn == Fn::kLt || fn == Fn::kGe;
  return Min(Max(gap, above ? 0 : -1), below ? 0 : 1);
}

class Tracer {
 public:
  Tracer(const BoundDecoder& decoder, Trace start)
      : graph_(decoder.graph),
        encoded_(decoder.encoded),
        forms_(decoder.state),
        caches_(FindCachePairs(graph_)),
        trace_(std::move(start)),
        frame_(trace_.frame) {
    frame_.ranges = graph_.symbols;
    frame_.rows = decoder.rows();
    frame_.added = decoder.tokens();
    frame_.past = caches_.empty() ? 0 : Dim::Symbol(kPastSymbol);
    frame_.total = frame_.past + frame_.added;
    if (decoder.Has(StateKind::kFixed)) frame_.room = decoder.capacity;
    for (const std::string& name :
         SymbolsOfInputs(graph_, [&](const std::string& input) {
           return encoded_.contains(input);
         })) {
      if (name != kBatchSymbol)
        frame_.request_sizes[name] = Dim::Symbol(kRequestSize + name);
    }
    FindSeams();
  }

  Trace Run() {
    const Region& body = graph_.body;
    for (const Node& node : body.nodes) {
      frame_.node = static_cast<int>(trace_.values.size());
      std::vector<Description> operands;
      operands.reserve(node.operands.size());
      for (const Value operand : node.operands)
        operands.push_back(trace_[operand]);
      if (node.Is<Parameter>()) {
        trace_.values.push_back({OfInput(node.name, node.types[0].shape)});
        continue;
      }
      if (!frame_.padded) {
        FindPositionTable(node, operands);
        FindLengthReads(node, operands);
      }
      for (const LengthRead& read : trace_.reads) {
        if (read.node != frame_.node) continue;
        operands[read.operand] =
            frame_.Describe(operands[read.operand].layout,
                            [](const Case&) { return Element(); });
      }
      trace_.values.push_back(OfNode(body, node, std::move(operands)));
    }
    return std::move(trace_);
  }

 private:
  bool Recurs(const CachePair& cache) const {
    return forms_.at(cache.past_name).kind == StateKind::kRecurrent;
  }

  void FindRecurrence(const CachePair& cache) {
    const Region& body = graph_.body;
    const auto uncast = [&](Value x) {
      return body.node(x).Is<Cast>() ? body.node(x).operands[0] : x;
    };
    const Value last = uncast(cache.present);
    const Node& node = body.node(last);
    const auto* op = node.As<LinearAttention>();
    if (op == nullptr || !op->is_recurrence() || last.index != 1 ||
        uncast(node.operands.back()) != cache.past || frame_.added == 1 ||
        users_[cache.past.node].size() != 1 ||
        users_[node.operands.back().node].size() != 1)
      return;
    const auto reads_last = [&](int id) {
      return id != kReturned && id != cache.present.node &&
             (std::ranges::count(body.nodes[id].operands, last) > 0 ||
              std::ranges::count(body.nodes[id].operands, cache.present) > 0);
    };
    if (std::ranges::any_of(users_[last.node], reads_last) ||
        std::ranges::any_of(users_[cache.present.node], reads_last))
      return;
    trace_.threaded.insert(cache.past_name);
    recurrences_.insert(last.node);
  }

  void FindSeams() {
    const Region& body = graph_.body;
    const auto appends = [&](Value value, Value past) {
      const Node& node = body.node(value);
      return node.Is<Concat>() && node.operands.size() == 2 &&
             node.operands[0] == past;
    };
    for (const CachePair& cache : caches_) {
      const Node& present = body.node(cache.present);
      if (Recurs(cache)) {
        FindRecurrence(cache);
        const auto* last = present.As<Slice>();
        if (last != nullptr && last->step == 1 && frame_.added != 1 &&
            last->start.Simplify(frame_.ranges) == frame_.added &&
            appends(present.operands[0], cache.past) &&
            body.node(present.operands[0]).As<Concat>()->axis == last->axis &&
            last->length != 1) {
          seams_[&body.node(present.operands[0])] = Seam::kCache;
          trace_.shifted[cache.past_name] = last->axis;
        }
      } else if (appends(cache.present, cache.past) ||
                 (present.Is<Scatter>() && present.operands[0] == cache.past)) {
        seams_[&present] = Seam::kCache;
      } else if (present.Is<Scatter>() &&
                 appends(present.operands[0], cache.past)) {
        seams_[&present] = Seam::kCache;
        seams_.try_emplace(&body.node(present.operands[0]), Seam::kBeforeWrite);
      }
    }
  }

  // As the step's graph gives them.
  Description OfInput(const std::string& name, const Shape& shape) const {
    if (const auto cache =
            std::ranges::find(caches_, name, &CachePair::past_name);
        cache != caches_.end())
      return Recurs(*cache)
                 ? OfRecurrent(name, shape)
                 : OfCache(shape,
                           graph_.body.node(cache->present).As<Scatter>());
    if (encoded_.contains(name)) return OfEncoded(shape);
    const bool by_row = shape.size() == 2 && shape[0] == frame_.rows;
    const bool is_mask = name == kAttentionMask && shape.size() == 2;
    const Dim columns = is_mask ? shape[1] : frame_.added;
    const Layout layout = {
        by_row ? PlainAxis(frame_.rows, Factor::Kind::kRows) : Axis(),
        columns == 1
            ? Axis()
            : Axis{frame_.TokenFactor(is_mask ? 0 : frame_.past, columns)}};
    if (!is_mask && name != kInputIds && name != kPositionIds &&
        name != kCachePosition)
      return OfUnknown(frame_, shape);
    const Description input = frame_.Describe(layout, [&](const Case& where) {
      const bool live = where.places[0] == Place::kLive;
      if (name == kInputIds) return Element();
      if (is_mask) return Element::Number(live ? 1 : 0);
      const Dim position =
          columns == 1 ? Dim::Symbol(kLength) - 1 : Position(0);
      if (by_row && name == kPositionIds)
        return Element::Integer(live ? position : 0);
      return Element::Integer(position + frame_.Column(0) - Position(0));
    });
    return frame_.Reshaped(input, shape);
  }

  // A row's part of it is the row's own, and the same in every call.
  Description OfEncoded(const Shape& shape) const {
    Layout layout;
    bool has_rows = frame_.rows == 1;
    for (const Dim& extent : shape) {
      const std::optional<Dim> rest =
          has_rows ? std::nullopt : DivideExactly(extent, frame_.rows);
      Axis& axis = layout.emplace_back(PlainAxis(rest.value_or(extent)));
      if (rest) axis.insert(axis.begin(), {Factor::Kind::kRows, frame_.rows});
      has_rows |= rest.has_value();
    }
    return frame_.Describe(layout, [&](const Case&) { return Element(); });
  }

  // It has taken in the tokens before the call.
  Description OfRecurrent(const std::string& name, const Shape& shape) const {
    Layout layout;
    for (const Dim& extent : shape) layout.push_back(PlainAxis(extent));
    if (!shape.empty() && shape[0] == frame_.rows)
      layout[0] = PlainAxis(frame_.rows, Factor::Kind::kRows);
    Element element;
    if (const auto found = trace_.shifted.find(name);
        found != trace_.shifted.end()) {
      const Dim& count = shape[found->second];
      layout[found->second] = {frame_.TokenFactor(frame_.past - count, count)};
    } else if (frame_.added != 1 && !trace_.threaded.contains(name)) {
      element.influences.Add(Influence::kSplit, frame_.node);
    }
    return frame_.Describe(layout, [&](const Case&) { return element; });
  }

  Description OfCache(const Shape& shape, const Scatter* write) const {
    Layout layout;
    for (const Dim& extent : shape) layout.push_back(PlainAxis(extent));
    const auto past = std::ranges::find(shape, frame_.past);
    const size_t axis = past != shape.end() ? past - shape.begin()
                        : write != nullptr  ? write->axis
                                            : shape.size() - 2;
    if (shape[axis] != 1) layout[axis] = {frame_.TokenFactor(0, shape[axis])};
    if (shape[0] == frame_.rows)
      layout[0] = PlainAxis(frame_.rows, Factor::Kind::kRows);
    return frame_.Describe(layout, [&](const Case& where) {
      Element element;
      if (past == shape.end()) {
        element.influences.Add(where.places[0] == Place::kSpare
                                   ? Influence::kSplit
                                   : Influence::kUnwritten,
                               frame_.node);
      }
      return element;
    });
  }

  void FindPositionTable(const Node& node,
                         const std::vector<Description>& operands) {
    const auto record = [&](const Dim& entries, const Dim& greatest) {
      const Dim shift = greatest - (Dim::Symbol(kLength) - 1);
      if (!entries.is_constant() || !shift.is_constant()) return;
      const int64_t positions = entries.offset() - shift.offset();
      if (!trace_.table || positions < trace_.table->positions)
        trace_.table = {frame_.node, positions};
    };
    const auto* gather = node.As<Gather>();
    const auto* slice = node.As<Slice>();
    if (gather == nullptr && slice == nullptr) return;
    const Shape& shape = graph_.body.type(node.operands[0]).shape;
    if (slice != nullptr && slice->step == 1)
      record(shape[slice->axis],
             frame_.Exact(slice->start + slice->length - 1));
    for (size_t i = 1; i < operands.size(); ++i) {
      std::map<std::string, Dim> last;
      for (const int slot : {0, 1}) {
        const Factor* tokens = operands[i].Tokens(slot);
        if (tokens != nullptr && tokens->start + tokens->extent == frame_.total)
          last[PositionSymbol(slot)] = Dim::Symbol(kLength) - 1;
      }
      if (const std::optional<Dim> index = frame_.At(operands[i], {}).integer)
        record(shape[gather->axis + i - 1], index->Substitute(last));
    }
  }

  // There is nothing to find where every call holds a whole sequence, or a
  // single token.
  void FindLengthReads(const Node& node,
                       const std::vector<Description>& operands) {
    if (caches_.empty() || frame_.added == 1 || node.HasDecomposition()) return;
    for (size_t i = 0; i < operands.size(); ++i) {
      const std::optional<Dim> value = FunctionOfLength(frame_, operands[i]);
      if (!value) continue;
      const Description result = OfNode(graph_.body, node, operands)[0];
      if (frame_.At(result, {}).influences.Origin(Influence::kLater) !=
          frame_.node)
        return;
      Dim effect = *value;
      const auto* op = node.As<Elementwise>();
      if (op != nullptr && IsComparison(op->fn)) {
        const Element other = frame_.At(operands[1 - i], {});
        if (other.number && other.integer &&
            frame_.Cases(operands[1 - i]).size() == 1)
          effect =
              Outcome(op->fn, (*value - *other.integer) * (i == 0 ? 1 : -1));
      }
      trace_.reads.push_back({frame_.node, i, *value, effect});
    }
  }

  std::vector<Description> OfNode(const Region& region, const Node& node,
                                  std::vector<Description> operands) const {
    if (node.HasDecomposition()) {
      Builder b;
      Node whole = node;
      for (Value& operand : whole.operands)
        operand = b.Input("", region.type(operand));
      const absl::StatusOr<Region> parts = b.FinishRegion(Decompose(b, whole));
      if (parts.ok()) return OfRegion(*parts, operands);
    } else if (node.Is<Recurrence>() && recurrences_.contains(frame_.node)) {
      return OfRecurrence(frame_, std::move(operands));
    } else if (std::optional<Description> result =
                   OfPrimitive(region, node, std::move(operands))) {
      return {*std::move(result)};
    }
    std::vector<Description> unknown;
    unknown.reserve(node.types.size());
    for (const Type& type : node.types)
      unknown.push_back(OfUnknown(frame_, type.shape));
    return unknown;
  }

  std::vector<Description> OfRegion(
      const Region& region, std::span<const Description> arguments) const {
    std::vector<std::vector<Description>> values;
    const auto described = [&](std::span<const Value> wanted) {
      std::vector<Description> result;
      for (const Value value : wanted)
        result.push_back(values[value.node][value.index]);
      return result;
    };
    size_t next = 0;
    for (const Node& node : region.nodes) {
      values.push_back(node.Is<Parameter>()
                           ? std::vector{arguments[next++]}
                           : OfNode(region, node, described(node.operands)));
    }
    return described(region.results);
  }

  // A convolution may pad the tokens on both sides, and then drop the windows
  // that reach there.
  std::optional<Description> AsWindows(const Region& region,
                                       const Node& gather) const {
    if (trace_.shifted.empty() || &region != &graph_.body ||
        gather.operands.size() != 2)
      return std::nullopt;
    std::optional<View> places =
        AffineValues(region, frame_.ranges).Shaped(gather.operands[1]);
    if (!places) return std::nullopt;
    const int64_t axis = gather.As<Gather>()->axis;
    const Node& data = region.node(gather.operands[0]);
    const bool pads = data.Is<Concat>() && data.As<Concat>()->axis == axis &&
                      !seams_.contains(&data);
    for (const Value part :
         pads ? data.operands : std::vector{gather.operands[0]}) {
      const Dim& extent = region.type(part).shape[axis];
      if (!extent.is_constant())
        return OfWindows(frame_, trace_[part], *places, axis);
      places->offset = places->offset - extent;
    }
    return std::nullopt;
  }

  std::optional<Description> OfPrimitive(const Region& region, const Node& node,
                                         std::vector<Description> x) const {
    const Frame& f = frame_;
    if (node.types.size() != 1) return std::nullopt;
    const DType dtype = node.types[0].dtype;
    const auto found = seams_.find(&node);
    const Seam seam = found == seams_.end() ? Seam::kOther : found->second;
    if (const auto* op = node.As<Constant>()) return OfConstant(f, op->value);
    if (const auto* op = node.As<Size>()) {
      return f.Describe({}, [&](const Case&) {
        return Element::Integer(f.Exact(op->value));
      });
    }
    if (const auto* op = node.As<Iota>()) return OfIota(f, op->length);
    if (const auto* op = node.As<Elementwise>())
      return OfElementwise(f, op->fn, std::move(x), dtype);
    if (node.Is<Cast>()) return OfCast(f, x[0], dtype);
    if (const auto* op = node.As<Reshape>()) return f.Reshaped(x[0], op->shape);
    if (const auto* op = node.As<Transpose>()) return Transposed(x[0], *op);
    if (const auto* op = node.As<Broadcast>())
      return OfBroadcast(f, x[0], op->shape);
    if (const auto* op = node.As<Slice>()) {
      const auto* table = region.node(node.operands[0]).As<Constant>();
      if (table != nullptr && !op->length.is_constant())
        x[0] = OfMaskTable(f, table->value).value_or(x[0]);
      return OfSlice(f, x[0], *op);
    }
    if (const auto* op = node.As<Concat>())
      return OfConcat(f, std::move(x), op->axis, seam);
    if (const auto* op = node.As<Gather>()) {
      // Looking a number up among 0, 1, ... only checks it.
      if (!op->wrap && region.node(node.operands[0]).Is<Iota>()) return x[1];
      if (std::optional<Description> windows = AsWindows(region, node))
        return windows;
      return OfGather(f, x[0], {x.begin() + 1, x.end()}, op->axis);
    }
    if (const auto* op = node.As<Scatter>())
      return OfScatter(f, std::move(x), *op, seam);
    if (const auto* op = node.As<TopK>())
      return OfWholeAxis(f, x[0], op->axis, op->count);
    // Every rank proves the same of its own terms.
    if (const Shape& shape = node.types[0].shape;
        node.IsCollective() && !shape.empty()) {
      const auto* op = node.As<AllGather>();
      const int64_t axis = op != nullptr ? op->axis : std::ssize(shape) - 1;
      return OfWholeAxis(f, x[0], axis, shape[axis]);
    }
    if (const auto* op = node.As<Reduce>())
      return OfReduce(f, x[0], *op, dtype);
    if (const auto* op = node.As<CumSum>()) return OfCumSum(f, x[0], op->axis);
    if (const auto* op = node.As<Softmax>())
      return OfSoftmax(f, x[0], op->axis, dtype);
    if (node.Is<MatMul>()) return OfMatMul(f, x[0], x[1], dtype);
    return std::nullopt;
  }

  const Graph& graph_;
  const std::set<std::string>& encoded_;
  const StateForms& forms_;
  const std::vector<CachePair> caches_;
  const std::vector<std::vector<int>> users_ = FindUsers(graph_.body);
  std::map<const Node*, Seam> seams_;
  std::set<int> recurrences_;  // The nodes whose states are threaded.
  Trace trace_;
  Frame& frame_;
};

}  // namespace

Trace TraceEqualRows(const BoundDecoder& decoder) {
  return Tracer(decoder, {}).Run();
}

Trace TracePaddedRows(const BoundDecoder& decoder,
                      std::vector<LengthRead> reads) {
  return Tracer(decoder, {.frame = {.padded = true}, .reads = std::move(reads)})
      .Run();
}

}  // namespace graft::dependence

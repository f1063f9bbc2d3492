#include "graft/passes/decoder/state_kinds.h"

#include <algorithm>
#include <set>

#include "graft/ir/folding_builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/decoder/edits.h"

namespace graft {
namespace {

// What a value is computed from.
struct Sources {
  bool tokens = false;     // input_ids, a state or another tensor of floats.
  bool positions = false;  // Other integers, or the length so far.

  bool only_positions() const { return positions && !tokens; }
  bool none() const { return !positions && !tokens; }
};

class StateClassifier {
 public:
  explicit StateClassifier(const Graph& model)
      : body_(model.body), ranges_(model.symbols) {
    const Value ids = FindDecoderInput(model, kInputIds);
    if (ids.valid() && body_.type(ids).rank() == 2) {
      rows_ = body_.type(ids).shape[0];
      added_ = body_.type(ids).shape[1];
    }
    call_symbols_ = (rows_ + added_).Symbols();
    for (const std::string& name : call_symbols_)
      ranges_[name].min = std::max<int64_t>(ranges_[name].min, 1);
    for (const Node& node : body_.nodes) sources_.push_back(SourcesOf(node));
  }

  StateForm Of(const CachePair& state) const {
    const Type& past = body_.type(state.past);
    if (const std::optional<int> axis = GrownAxis(past, state.present))
      return {StateKind::kGrowing, *axis};
    if (const std::optional<StateForm> trimmed = AsTrimmed(state))
      return *trimmed;
    const bool recurs = KeepsItsShape(state) && !IsIndexed(state.past) &&
                        !IsWrittenUnderMask(state);
    return {recurs ? StateKind::kRecurrent : StateKind::kFixed};
  }

 private:
  // Whether the shape of input_ids settles it.
  bool IsOfTheCall(const Dim& size) const {
    return std::ranges::includes(call_symbols_, size.Symbols());
  }

  Sources SourcesOf(const Node& node) const {
    if (node.Is<Parameter>()) {
      const bool tokens = node.name.ends_with(kInputIds) ||
                          node.name.starts_with(kPastPrefix) ||
                          IsFloat(node.types[0].dtype);
      return {tokens, !tokens};
    }
    const auto* size = node.As<Size>();
    Sources all{.positions = size != nullptr && !IsOfTheCall(size->value)};
    for (const Value operand : node.operands) {
      all.tokens |= sources_[operand.node].tokens;
      all.positions |= sources_[operand.node].positions;
    }
    return all;
  }

  std::optional<int> GrownAxis(const Type& past, Value present) const {
    for (int axis = 0; axis < past.rank(); ++axis) {
      Type grown = past;
      grown.shape[axis] = past.shape[axis] + added_;
      if (grown == body_.type(present) && past.shape[axis].AsSymbol())
        return axis;
    }
    return std::nullopt;
  }

  // The last rows of the old ones and the new.
  std::optional<StateForm> AsTrimmed(const CachePair& state) const {
    const Node& present = body_.node(state.present);
    const auto* slice = present.As<Slice>();
    if (slice == nullptr || slice->step != 1) return std::nullopt;
    const Type& past = body_.type(state.past);
    if (GrownAxis(past, present.operands[0]) != slice->axis)
      return std::nullopt;
    const Dim total = past.shape[slice->axis] + added_;
    const auto at = [&](const Dim& size, int64_t rows) {
      SymbolValues sizes;
      for (const std::string& name : call_symbols_) sizes[name] = 1;
      sizes[*past.shape[slice->axis].AsSymbol()] = rows;
      return size.Evaluate(sizes).value_or(-1);
    };
    const int64_t kept = at(slice->length, kMaxSymbolValue);
    if (kept < 1 || kept != at(slice->length, kMaxSymbolValue / 2))
      return std::nullopt;
    for (const int64_t rows : {int64_t{0}, kept - 1, kept, kMaxSymbolValue}) {
      if (at(slice->start + slice->length - total, rows) != 0 ||
          at(slice->length - Min(total, kept), rows) < 0)
        return std::nullopt;
    }
    return StateForm{StateKind::kWindowed, static_cast<int>(slice->axis), kept};
  }

  // Its rows may have a name of their own.
  bool KeepsItsShape(const CachePair& state) const {
    const Shape& past = body_.type(state.past).shape;
    return std::ranges::equal(
        past, body_.type(state.present).shape,
        [&](const Dim& before, const Dim& after) {
          if (before.AsSymbol() && (after == rows_ || &before == past.data()))
            return after == rows_ || after == before;
          return IsOfTheCall(before) && after.Simplify(ranges_) == before;
        });
  }

  // Whether positions pick its elements.
  bool IsIndexed(Value state) const {
    for (std::set<int> views = {state.node}; const int id : views) {
      for (const int reader : users_[id]) {
        if (reader == kReturned) continue;
        const Node& node = body_.nodes[reader];
        const auto* slice = node.As<Slice>();
        if (slice != nullptr &&
            !(IsOfTheCall(slice->start) && IsOfTheCall(slice->length)))
          return true;
        if (node.IsLayout() || node.Is<Cast>()) views.insert(reader);
        if (!node.Is<Elementwise>() && !node.IsControl() &&
            std::ranges::any_of(node.operands, [&](Value operand) {
              return IsInteger(body_.type(operand).dtype) &&
                     sources_[operand.node].only_positions();
            }))
          return true;
      }
    }
    return false;
  }

  // Whether a test of positions against its rows takes part in its update,
  // after the last product with weights.
  bool IsWrittenUnderMask(const CachePair& state) const {
    const Shape& shape = body_.type(state.past).shape;
    if (shape.size() < 2 || shape.end()[-2] == 1 || shape.end()[-2] == rows_)
      return false;
    for (std::set<int, std::greater<>> update = {state.present.node};
         const int id : update) {
      const Node& node = body_.nodes[id];
      const auto* op = node.As<Elementwise>();
      if (op != nullptr && IsComparison(op->fn) &&
          sources_[id].only_positions() &&
          std::ranges::count(node.types[0].shape, shape.end()[-2]) > 0)
        return true;
      if (node.Is<MatMul>() && sources_[node.operands[1].node].none()) continue;
      for (const Value operand : node.operands) update.insert(operand.node);
    }
    return false;
  }

  const Region& body_;
  const std::vector<std::vector<int>> users_ = FindUsers(body_);
  SymbolRanges ranges_;
  Dim rows_ = 1;
  Dim added_ = 1;
  std::set<std::string> call_symbols_;
  std::vector<Sources> sources_;  // By node.
};

}  // namespace

StateForms FindStateForms(const Graph& model) {
  const StateClassifier classifier(model);
  StateForms forms;
  for (const CachePair& state : FindCachePairs(model))
    forms[state.past_name] = classifier.Of(state);
  return forms;
}

absl::StatusOr<Graph> WithNarrowState(const Graph& model) {
  const Region& body = model.body;
  const std::vector<std::vector<int>> users = FindUsers(body);
  Graph narrow = model;
  std::map<std::string, DType> types;
  for (const CachePair& pair : FindCachePairs(model)) {
    const Node& out = body.node(pair.present);
    if (!out.Is<Cast>() || out.types[0].dtype != DType::kF32) continue;
    const DType half = body.type(out.operands[0]).dtype;
    const auto narrows = [&](int user) {
      const auto* cast = body.nodes[user].As<Cast>();
      return cast != nullptr && cast->to == half;
    };
    if (!IsHalf(half) || !std::ranges::all_of(users[pair.past.node], narrows) ||
        std::ranges::count(body.results, pair.past) > 0)
      continue;
    types[pair.past_name] = half;
    narrow.body
        .results[std::ranges::find(model.result_names, pair.present_name) -
                 model.result_names.begin()] = out.operands[0];
  }
  if (types.empty()) return narrow;
  GRAFT_ASSIGN_OR_RETURN(
      narrow,
      ReplaceInputs(narrow,
                    [&](Builder& b, const Node& input) -> std::optional<Value> {
                      if (!types.contains(input.name)) return std::nullopt;
                      return b.Input(input.name,
                                     {types[input.name], input.types[0].shape});
                    }));
  return Simplify(narrow);
}

absl::StatusOr<Graph> WithAllRows(Graph model, const StateForms& forms) {
  std::set<std::pair<std::string, int64_t>> limits;
  for (const auto& [name, form] : forms) {
    if (form.kind != StateKind::kWindowed) continue;
    const auto place = std::ranges::find(model.result_names, PresentName(name));
    Value& present = model.body.results[place - model.result_names.begin()];
    present = model.body.node(present).operands[0];
    const Type& past = model.body.type(model.FindParameter(name));
    limits.emplace(*past.shape[form.axis].AsSymbol(), form.kept);
  }
  if (limits.empty()) return model;
  model.body = RemoveDeadNodes(std::move(model.body));
  for (const auto& limit : limits) {
    const std::string& rows = limit.first;
    model.symbols.erase(rows);
    // A clamp to the rows that it keeps never had an effect, and must get none.
    GRAFT_RETURN_IF_ERROR(ReplaceSizes(model.body, [&](const Dim& size) {
      const Dim within = size.Simplify({{rows, {0, limit.second}}});
      return within == size.Simplify({{rows, {0, limit.second + 1}}}) ? size
                                                                      : within;
    }));
  }
  return model;
}

}  // namespace graft

// ONNX's RNN, GRU and LSTM. The inputs are multiplied for all times at once,
// and one loop takes both directions.
#include "graft/frontends/onnx/delegate.h"
#include "graft/frontends/onnx/formula.h"
#include "graft/frontends/onnx/protos.h"
#include "graft/frontends/onnx/regions.h"
#include "graft/ir/support/text.h"

namespace graft::onnx {
namespace {

// The hidden state, and then any other. Each is [batch, size].
using CellState = std::vector<Formula>;

// One direction at one time.
struct Cell {
  NodeContext& c;
  Formula input;    // Its product, with the biases: [batch, gates * size].
  Formula weights;  // Of the hidden state: [gates * size, size].
  Formula extra;    // An LSTM's peepholes, or a bias that a GRU resets.
  std::span<const Activation> activations;

  Formula Gate(const Formula& all, int64_t gate) const {
    const Dim size = weights.extent(1);
    return all.Part(c.rank(all) - 1, size * gate, size);
  }
  // The product of a state with the weights of some gates.
  Formula Recur(const Formula& state, int64_t first, int64_t count) const {
    const Dim size = weights.extent(1);
    return state.Times(weights.Part(0, size * first, size * count).Moved(0, 1));
  }
  Formula Activate(size_t which, Formula x) const {
    if (c.Has("clip")) x = x.Clamped(-c.Float("clip", 0), c.Float("clip", 0));
    return x.Like(activations[which].Apply(c, x));
  }
};

CellState AdvanceRnn(const Cell& cell, const CellState& state) {
  return {cell.Activate(0, cell.input + cell.Recur(state[0], 0, 1))};
}

CellState AdvanceGru(const Cell& cell, const CellState& state) {
  const bool resets_product = cell.c.Flag("linear_before_reset");
  const Formula& hidden = state[0];
  const Formula products = cell.Recur(hidden, 0, resets_product ? 3 : 2);
  const auto gate = [&](int64_t i) {
    return cell.Activate(0, cell.Gate(cell.input, i) + cell.Gate(products, i));
  };
  const Formula update = gate(0);
  const Formula reset = gate(1);
  const Formula recalled = resets_product
                               ? reset * (cell.Gate(products, 2) + cell.extra)
                               : cell.Recur(reset * hidden, 2, 1) + cell.extra;
  const Formula candidate =
      cell.Activate(1, cell.Gate(cell.input, 2) + recalled);
  return {(1 - update) * candidate + update * hidden};
}

CellState AdvanceLstm(const Cell& cell, const CellState& state) {
  enum : uint8_t { kInput, kOutput, kForget, kCandidate };
  const Formula sums = cell.input + cell.Recur(state[0], 0, 4);
  const auto gate = [&](int64_t i, const Formula& memory) {
    const Formula sum = cell.Gate(sums, i);
    return cell.Activate(
        0, cell.extra.valid() ? sum + cell.Gate(cell.extra, i) * memory : sum);
  };
  const Formula input = gate(kInput, state[1]);
  const Formula forget =
      cell.c.Flag("input_forget") ? 1 - input : gate(kForget, state[1]);
  const Formula memory =
      forget * state[1] + input * cell.Activate(1, cell.Gate(sums, kCandidate));
  // ONNX Runtime clips the gates, and not the memory.
  return {gate(kOutput, memory) * cell.activations[2].Apply(cell.c, memory),
          memory};
}

struct CellKind {
  int64_t gates = 1;
  int64_t states = 1;
  std::vector<std::string> activations;
  CellState (*advance)(const Cell&, const CellState&) = nullptr;
};

class Recurrence {
 public:
  Recurrence(NodeContext& c, const CellKind& kind) : c_(c), kind_(kind) {}

  Result Lower() {
    GRAFT_ASSIGN_OR_RETURN(
        direction_,
        c_.Choice("direction", {"forward", "reverse", "bidirectional"}));
    ways_ = direction_ == "bidirectional" ? 2 : 1;
    GRAFT_RETURN_IF_ERROR(ReadActivations());
    if (c_.rank(c_.input(kX)) != 3)
      return InvalidArgument("X must have rank 3");
    if (c_.has(kLengths)) {
      // Looking them up refuses any that the sequence does not hold.
      lengths_ =
          Formula::Count(c_, times_ + 1)
              .At(0, c_.Expect(c_.input(kLengths), {batch_}, "sequence_lens"))
              .Reshaped({batch_, 1});
    }
    std::vector<Value> initial;
    for (int64_t way = 0; way < ways_; ++way) {
      operands_.push_back(OperandsOf(way));
      for (int64_t i = 0; i < kind_.states; ++i)
        initial.push_back(Initial(i, way));
    }
    GRAFT_RETURN_IF_ERROR(c_.builder().status());
    GRAFT_ASSIGN_OR_RETURN(
        const std::vector<Value> results,
        AddLoop(c_, Formula::OfSize(c_, times_), {}, initial,
                std::bind_front(&Recurrence::Iterate, this)));
    return Outputs(results);
  }

 private:
  enum Operand : uint8_t {
    kX,
    kW,
    kR,
    kBias,
    kLengths,
    kInitial,
    kPeepholes = 7
  };

  // Those of a Cell, with the input at all times.
  struct Operands {
    Value input;
    Value weights;
    Value extra;
  };

  // Each activation that has an alpha or a beta takes the next of that list.
  absl::Status ReadActivations() {
    const size_t count = kind_.activations.size() * ways_;
    std::vector<std::string> names;
    if (c_.Has("activations")) {
      const auto& given = c_.attributes().at("activations")->strings();
      names.assign(given.begin(), given.end());
    }
    for (size_t i = 0; i < count && !c_.Has("activations"); ++i)
      names.push_back(kind_.activations[i % kind_.activations.size()]);
    if (names.size() < count)
      return InvalidArgument("has {} activations, not {}", names.size(), count);
    for (const std::string& name : names) {
      GRAFT_ASSIGN_OR_RETURN(activations_.emplace_back(),
                             Activation::Named(name));
    }
    for (const std::string parameter : {"alpha", "beta"}) {
      const std::vector<double> values =
          c_.FloatList("activation_" + parameter);
      auto next = values.begin();
      for (Activation& activation : activations_) {
        if (next != values.end() &&
            std::ranges::count(activation.parameters(), parameter) > 0)
          activation.Set(parameter, *next++);
      }
    }
    return absl::OkStatus();
  }

  // One direction of an input, which has `rest` after the directions.
  Formula OfWay(Operand input, int64_t way, Shape rest, const char* role) {
    rest.insert(rest.begin(), ways_);
    return {c_, c_.Widened(
                    c_.Entry(c_.Expect(c_.input(input), rest, role), 0, way))};
  }

  Operands OperandsOf(int64_t way) {
    const Dim rows = size_ * kind_.gates;
    const Formula x = Formula::WideInput(c_, kX).Moved(time_axis_, 0);
    Formula input =
        x.Times(OfWay(kW, way, {rows, x.extent(2)}, "W").Moved(0, 1));
    const bool resets = kind_.advance == AdvanceGru;
    Value extra = resets ? x.Like(0) : x.Like(Value{});
    if (c_.has(kBias)) {
      const Formula both = OfWay(kBias, way, {rows * 2}, "B");
      const Dim added = resets ? rows - size_ : rows;
      input = input + (both.Part(0, 0, rows) +
                       both.Part(0, rows, added).Resized(0, rows));
      if (resets) extra = both.Part(0, rows + added, size_);
    }
    if (c_.has(kPeepholes)) extra = OfWay(kPeepholes, way, {size_ * 3}, "P");
    return {input, OfWay(kR, way, {rows, size_}, "R"), extra};
  }

  Value Initial(int64_t state, int64_t way) {
    if (!c_.has(kInitial + state))
      return c_.Filled({Formula::WideInput(c_, kX).dtype(), {batch_, size_}},
                       0);
    const Value given =
        Formula::WideInput(c_, kInitial + state).Moved(time_axis_, 0);
    return c_.Entry(
        c_.Expect(given, {ways_, batch_, size_}, "an initial state"), 0, way);
  }

  bool Backwards(int64_t way) const {
    return way == 1 || direction_ == "reverse";
  }

  // Beyond its length, a sequence keeps its state and gives zeros.
  absl::StatusOr<Yield> Iterate(RegionWriter& body, const Dim& index,
                                const std::vector<Value>& carried) {
    NodeContext& c = body.context();
    const auto captured = [&](Value outer) {
      return Formula(c, body.Capture(outer));
    };
    const size_t each = kind_.activations.size();
    Yield yield;
    for (int64_t way = 0; way < ways_; ++way) {
      const Formula input = captured(operands_[way].input);
      const Dim time = Backwards(way) ? input.extent(0) - 1 - index : index;
      CellState state;
      for (int64_t i = 0; i < kind_.states; ++i)
        state.emplace_back(c, carried[way * kind_.states + i]);
      CellState next = kind_.advance(
          {c, input.Entry(0, time), captured(operands_[way].weights),
           captured(operands_[way].extra),
           std::span(activations_).subspan(way * each, each)},
          state);
      Formula output = next[0];
      if (lengths_.valid()) {
        const Formula live = time < captured(lengths_);
        output = output.If(live, 0);
        for (size_t i = 0; i < next.size(); ++i)
          next[i] = next[i].If(live, state[i]);
      }
      yield.carried.insert(yield.carried.end(), next.begin(), next.end());
      if (c_.wants(0)) yield.pieces.push_back(c.WithAxis(output, 0));
    }
    return yield;
  }

  Value Outputs(const std::vector<Value>& results) {
    const DType dtype = c_.dtype(c_.input(kX));
    for (int64_t i = 0; i < kind_.states; ++i) {
      std::vector<Value> ways;
      for (int64_t way = 0; way < ways_; ++way) {
        const Formula last(c_, results[way * kind_.states + i]);
        ways.push_back(c_.WithAxis(
            lengths_.valid() ? last.If(last.Like(lengths_) > 0, 0) : last,
            time_axis_));
      }
      c_.further_outputs().push_back(
          c_.builder().CastTo(c_.Join(ways, time_axis_), dtype));
    }
    if (!c_.wants(0)) return {};
    std::vector<Value> ways(results.end() - ways_, results.end());
    for (int64_t way = 0; way < ways_; ++way)
      ways[way] = c_.WithAxis(
          Backwards(way) ? c_.Reversed(ways[way], 0) : ways[way], 1);
    return Formula(c_, c_.Join(ways, 1))
        .Moved(2, time_axis_ == 0 ? 2 : 0)
        .As(dtype);
  }

  NodeContext& c_;
  const CellKind& kind_;
  // Also the axis of the directions in a state.
  const int64_t time_axis_ = c_.Flag("layout") ? 1 : 0;
  const Dim times_ = c_.extent(c_.input(kX), time_axis_);
  const Dim batch_ = c_.extent(c_.input(kX), 1 - time_axis_);
  const Dim size_ = c_.extent(c_.input(kR), 2);
  std::string direction_;
  int64_t ways_ = 1;
  std::vector<Activation> activations_;
  std::vector<Operands> operands_;
  Value lengths_;  // [batch, 1], if there are any.
};

Lowering Recurrent(const CellKind& kind) {
  return {3, [kind](NodeContext& c) { return Recurrence(c, kind).Lower(); }};
}

}  // namespace

Lowerings RecurrentLowerings() {
  return {
      {"GRU", Recurrent({3, 1, {"Sigmoid", "Tanh"}, AdvanceGru})},
      {"LSTM", Recurrent({4, 2, {"Sigmoid", "Tanh", "Tanh"}, AdvanceLstm})},
      {"RNN", Recurrent({1, 1, {"Tanh"}, AdvanceRnn})},
  };
}

}  // namespace graft::onnx

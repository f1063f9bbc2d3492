#include "graft/backends/cpu/relayout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>

namespace graft::cpu {
namespace {

template <class... Ops>
bool IsOneOf(const Instruction& instruction) {
  return (std::holds_alternative<Ops>(instruction.op) || ...);
}

bool IsPointwise(const Instruction& instruction) {
  return IsOneOf<Reshape, Cast, Elementwise>(instruction) &&
         instruction.inputs[0].shape == instruction.output.shape;
}

// The elements of `from` are to be found in `to`, which has the same shape.
struct Move {
  View from;
  View to;
};

// The axes of the move that one axis of a reader runs over, outermost first.
std::optional<std::vector<int>> AxesUnder(const Move& move, Dim extent,
                                          Dim stride) {
  std::vector<int> axes;
  if (stride == 0) return axes;
  const View& from = move.from;
  while (extent != 1) {
    int axis = 0;
    while (axis < from.rank() &&
           (from.shape[axis] == 1 || from.strides[axis] != stride))
      ++axis;
    if (axis == from.rank() || std::ssize(axes) == from.rank())
      return std::nullopt;
    const std::optional<Dim> rest = DivideExactly(extent, from.shape[axis]);
    if (!rest) return std::nullopt;
    axes.insert(axes.begin(), axis);
    extent = *rest;
    stride = stride * from.shape[axis];
  }
  return axes;
}

// Makes several axes of one.
void Split(View& view, int axis, const Shape& extents) {
  Shape strides = DenseStrides(extents);
  for (Dim& stride : strides) stride = stride * view.strides[axis];
  view.shape.insert(view.shape.erase(view.shape.begin() + axis),
                    extents.begin(), extents.end());
  view.strides.insert(view.strides.erase(view.strides.begin() + axis),
                      strides.begin(), strides.end());
}

// How many leading axes all views of the instruction share, and can split
// together.
int SharedAxes(const Instruction& instruction) {
  if (IsPointwise(instruction)) return instruction.output.rank();
  return IsOneOf<MatMul>(instruction) ? instruction.output.rank() - 2 : 0;
}

// Makes an input of the instruction read the moved elements. If it cannot, the
// instruction is left in no useful state.
bool Follow(const Move& move, Instruction& instruction, size_t input) {
  View& view = instruction.inputs[input];
  if (view.offset != move.from.offset) return false;
  const int shared = SharedAxes(instruction);
  std::vector<bool> taken(move.from.rank());
  for (int axis = view.rank() - 1; axis >= 0; --axis) {
    const auto under = AxesUnder(move, view.shape[axis], view.strides[axis]);
    if (!under || (under->size() > 1 && axis >= shared)) return false;
    Shape extents;
    for (const int i : *under) {
      if (taken[i]) return false;
      taken[i] = true;
      extents.push_back(move.from.shape[i]);
    }
    if (extents.size() > 1) {
      for (View& other : instruction.inputs) Split(other, axis, extents);
      Split(instruction.output, axis, extents);
    }
    for (size_t i = 0; i < under->size(); ++i)
      view.strides[axis + i] = move.to.strides[(*under)[i]];
  }
  view.buffer = move.to.buffer;
  view.offset = move.to.offset;
  return view.rank() <= kMaxRank;
}

class Planner {
 public:
  explicit Planner(const Program& program)
      : program_(program),
        instructions_(program.instructions),
        readers_(program.buffers.size()),
        writers_(program.buffers.size()) {
    for (size_t i = 0; i < instructions_.size(); ++i) {
      writers_[instructions_[i].output.buffer].push_back(i);
      for (const View& input : instructions_[i].inputs) {
        readers_[input.buffer].push_back(i);
        // These also write to some of their inputs.
        if (IsOneOf<VarlenAttention, LinearAttention, Recurrence>(
                instructions_[i]))
          writers_[input.buffer].push_back(i);
      }
    }
  }

  std::vector<Instruction> Run() {
    std::vector<Instruction> kept;
    for (size_t i = 0; i < instructions_.size(); ++i) {
      if (IsCandidate(instructions_[i])) {
        if (Forward(i)) continue;
        Compact(instructions_[i]);
      }
      kept.push_back(std::move(instructions_[i]));
    }
    return kept;
  }

 private:
  bool IsScratch(int buffer) const {
    return program_.buffers[buffer].kind == BufferPlan::Kind::kScratch;
  }

  // Also gives a copy's output the shape of its input.
  bool IsCandidate(Instruction& instruction) const {
    const int buffer = instruction.output.buffer;
    if (!IsScratch(buffer) || writers_[buffer].size() != 1) return false;
    if (IsOneOf<Reshape>(instruction))
      instruction.output =
          instruction.output.Reshaped(instruction.inputs[0].shape)
              .value_or(instruction.output);
    return IsPointwise(instruction);
  }

  // Changes all readers of the result, or none.
  bool Redirect(const Move& move) {
    std::map<size_t, Instruction> changed;
    for (const size_t i : readers_[move.from.buffer]) {
      const auto [entry, added] = changed.try_emplace(i, instructions_[i]);
      Instruction& reader = entry->second;
      if (!added) continue;
      // A gather reaches past its views, by strides that it finds in another.
      if (!IsOneOf<Reshape, Cast, Elementwise, MatMul>(reader)) return false;
      for (size_t input = 0; input < reader.inputs.size(); ++input) {
        if (reader.inputs[input].buffer == move.from.buffer &&
            !Follow(move, reader, input))
          return false;
      }
    }
    for (auto& [i, reader] : changed) instructions_[i] = std::move(reader);
    return true;
  }

  // Has the readers of a copy read the original, if that stays as it is.
  bool Forward(size_t index) {
    const Instruction& instruction = instructions_[index];
    const View& original = instruction.inputs[0];
    if (!IsOneOf<Reshape>(instruction) || IsScratch(original.buffer))
      return false;
    const std::vector<size_t>& readers = readers_[instruction.output.buffer];
    const size_t last = readers.empty() ? index : readers.back();
    return std::ranges::none_of(
               writers_[original.buffer],
               [&](size_t i) { return index < i && i <= last; }) &&
           Redirect({instruction.output, original});
  }

  // The axes, innermost first, as the input with most axes of its own has them.
  std::vector<int> OrderOf(const Instruction& instruction) const {
    const auto own_axes = [](const View& view) {
      int count = 0;
      for (int axis = 0; axis < view.rank(); ++axis)
        count += view.shape[axis] != 1 && view.strides[axis] != 0 ? 1 : 0;
      return count;
    };
    const View& leader =
        *std::ranges::max_element(instruction.inputs, {}, own_axes);
    std::vector<int> order(leader.rank());
    std::iota(order.rbegin(), order.rend(), 0);
    if (own_axes(leader) < own_axes(instruction.output)) return order;
    std::ranges::stable_sort(order, {}, [&](int axis) {
      const int64_t stride = leader.strides[axis].Bounds(program_.symbols).max;
      return stride < 0 ? INT64_MAX : stride;
    });
    return order;
  }

  void Compact(Instruction& instruction) {
    Instruction compact = instruction;
    for (int axis = 0; axis < instruction.output.rank(); ++axis) {
      // Where an axis may be empty, one entry of it may not exist.
      if (instruction.output.shape[axis].Bounds(program_.symbols).min < 1 ||
          std::ranges::any_of(
              instruction.inputs,
              [&](const View& input) { return input.strides[axis] != 0; }))
        continue;
      for (View& input : compact.inputs) input.shape[axis] = 1;
      compact.output.shape[axis] = 1;
    }
    const std::vector<int> order = OrderOf(compact);
    Dim stride = 1;
    bool reordered = false;
    int inner = kMaxRank;
    for (const int axis : order) {
      const Dim& extent = compact.output.shape[axis];
      compact.output.strides[axis] = extent == 1 ? 0 : stride;
      stride = stride * extent;
      if (extent != 1) reordered |= axis > std::exchange(inner, axis);
    }
    if (!reordered && compact.output.shape == instruction.output.shape) return;
    if (!Redirect({instruction.output, compact.output})) return;
    const Extents outer_first(order.rbegin(), order.rend());
    for (View& input : compact.inputs) input = input.Transposed(outer_first);
    compact.output = compact.output.Transposed(outer_first);
    instruction = std::move(compact);
  }

  const Program& program_;
  std::vector<Instruction> instructions_;
  // The instructions that use each buffer, in order.
  std::vector<std::vector<size_t>> readers_;
  std::vector<std::vector<size_t>> writers_;
};

}  // namespace

std::vector<Instruction> Relayout(const Program& program) {
  return Planner(program).Run();
}

}  // namespace graft::cpu

#include "graft/backends/cuda/codegen/score_codegen.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "graft/backends/cuda/codegen/codegen.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft::cuda {
namespace {

// Booleans are 0 and 1, as in other generated kernels.
std::string_view TermType(DType dtype) {
  return DeviceType(dtype == DType::kBool ? DType::kI32 : dtype);
}

std::string Converted(DType to, const std::string& value) {
  return to == DType::kBool
             ? value + " != 0"
             : fmt::format("Narrow<{}>({})", DeviceType(to), value);
}

// An axis of extent 1 is left out, so that the compiler sees which scores share
// an element.
std::string SideSource(const attention::Call& call, int64_t number,
                       const std::vector<std::string>& picked) {
  constexpr std::array kStrides = {"batch", "head", "token", "channel"};
  constexpr std::array kOwn = {"at.batch", "at.head", "at.query",
                               "min(at.key, at.last_key)"};
  const std::string side = fmt::format("p.sides[{}]", number);
  std::string offset = "0";
  for (size_t axis = 0; axis < kStrides.size(); ++axis) {
    if (call.params.sides[number].last[axis] == 0) continue;
    const std::string index =
        picked.empty()
            ? kOwn[axis]
            : fmt::format("ClampTo({}, {}.last[{}])", picked[axis], side, axis);
    offset += fmt::format(" + {} * {}.at.{}", index, side, kStrides[axis]);
  }
  return fmt::format("ReadSide<{}>({}, {})",
                     DeviceType(call.side_dtypes[number]), side, offset);
}

std::string TermSource(const attention::Call& call, const ScoreTerm& term) {
  std::vector<std::string> of;
  of.reserve(term.of.size());
  for (const int64_t earlier : term.of)
    of.push_back(fmt::format("t{}", earlier));
  switch (term.kind) {
    case TermKind::kScore:
      return "score";
    case TermKind::kConstant:
      return term.type == DType::kF32
                 ? fmt::format(
                       "__uint_as_float({:#x})",
                       std::bit_cast<uint32_t>(static_cast<float>(term.value)))
                 : fmt::format(
                       "Narrow<{}>(Int64({:#x}ULL))", TermType(term.type),
                       static_cast<uint64_t>(static_cast<int64_t>(term.value)));
    case TermKind::kSide:
      return Converted(term.type, SideSource(call, term.side, of));
    case TermKind::kCast:
      return Converted(term.type, of[0]);
    case TermKind::kApply:
      return ApplySource(term.fn, of);
    case TermKind::kBatch:
    case TermKind::kHead:
    case TermKind::kQuery:
    case TermKind::kKey:
    case TermKind::kPosition:
      break;
  }
  return fmt::format("at.{}", Name(term.kind));
}

// The bounds of an integer or a boolean over a tile; empty if nothing is known.
std::string BoundsSource(const attention::Call& call, const ScoreTerm& term) {
  std::vector<std::string> of;
  for (const int64_t earlier : term.of) {
    if (IsFloat(call.program[earlier].type)) return "";
    of.push_back(fmt::format("t{}", earlier));
  }
  if (term.kind == TermKind::kApply && IsBitwise(term.fn)) return "";
  if (term.kind == TermKind::kApply)
    return fmt::format("bounds::{}_of({})", Name(term.fn), Join(of, ", "));
  if (term.kind == TermKind::kCast)
    return term.type == DType::kBool
               ? fmt::format("bounds::ne_of({}, {{0, 0}})", of[0])
               : of[0];
  if (term.kind == TermKind::kSide) {
    const auto& last = call.params.sides[term.side].last;
    if (!of.empty() || last[1] != 0 || last[2] != 0 || last[3] != 0) return "";
  } else if (term.kind != TermKind::kConstant &&
             term.kind != TermKind::kBatch) {
    return TermSource(call, term);
  }
  return fmt::format("bounds::Exactly({})", TermSource(call, term));
}

// Whether a float is -inf all over a tile; empty if that cannot be shown.
// `known` is the same for the earlier terms.
std::string HiddenSource(const ScoreProgram& program, const ScoreTerm& term,
                         const std::vector<bool>& known) {
  if (term.kind == TermKind::kConstant)
    return std::isinf(term.value) && term.value < 0 ? "true" : "";
  if (term.kind != TermKind::kApply ||
      std::none_of(term.of.begin(), term.of.end(),
                   [&](int64_t i) { return known[i]; }))
    return "";
  const auto hidden = [&](size_t i) {
    return known[term.of[i]] ? fmt::format("t{}", term.of[i]) : "false";
  };
  if (term.fn == Fn::kSelect)
    return fmt::format("(t{0}.high == 0 || {1}) && (t{0}.low == 1 || {2})",
                       term.of[0], hidden(1), hidden(2));
  // NaN in a hidden score need not spread, but NaN that is added to it must.
  for (size_t i = 0; term.fn == Fn::kAdd && i < 2; ++i) {
    if (program[term.of[i]].kind == TermKind::kScore) return hidden(1 - i);
  }
  return "";
}

}  // namespace

std::string HiddenTileSource(const attention::Call& call) {
  std::string text =
      "  static bool HidesAll(const Params& p, const TilePlace& at) {\n";
  std::vector<bool> known;
  for (const ScoreTerm& term : call.program) {
    const bool real = IsFloat(term.type);
    std::string value = real ? HiddenSource(call.program, term, known)
                             : BoundsSource(call, term);
    if (term.type == DType::kBool) {
      if (value.empty()) value = "{0, 1}";
    } else if (!real) {
      value = fmt::format("bounds::Within({}, 0x1p{})",
                          value.empty() ? "{-0x1p64, 0x1p64}" : value,
                          term.type == DType::kI32 ? 31 : 52);
    }
    if (!value.empty())
      text += fmt::format("    [[maybe_unused]] const {} t{} = {};\n",
                          real ? "bool" : "Bounds", known.size(), value);
    known.push_back(real && !value.empty());
  }
  if (known.empty() || !known.back()) return "";
  return text + fmt::format("    return t{};\n  }}\n", known.size() - 1);
}

std::string ScoreProgramSource(const attention::Call& call) {
  if (call.program.empty()) return "";
  std::string text =
      "  static float RunProgram(const Params& p, float score, const "
      "ScorePlace& at) {\n";
  for (size_t i = 0; i < call.program.size(); ++i) {
    text += fmt::format("    [[maybe_unused]] const {} t{} = {};\n",
                        TermType(call.program[i].type), i,
                        TermSource(call, call.program[i]));
  }
  return text + fmt::format("    return t{};\n  }}\n", call.program.size() - 1);
}

}  // namespace graft::cuda

#include "graft/backends/cuda/codegen/score_codegen.h"

#include <bit>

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

}  // namespace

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

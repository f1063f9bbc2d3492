#include "graft/runtime/kernel_choice.h"

#include <algorithm>

#include "graft/backends/catalog.h"
#include "graft/ir/support/log.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate.h"

namespace graft {
namespace {

// At the largest sizes, which are those that the backend plans for.
AttentionProblem ProblemOfInstruction(const Instruction& instruction,
                                      const Attention& op,
                                      const Program& program) {
  std::vector<Type> types;
  types.reserve(instruction.inputs.size());
  for (const View& view : instruction.inputs)
    types.push_back({view.dtype, view.shape});
  AttentionProblem problem = DescribeProblem(op, types);
  problem.ranges = program.symbols;
  for (const auto& [name, range] : program.symbols)
    problem.typical[name] = range.max;
  return problem;
}

absl::Status TakeNextKernel(const Instruction& instruction, Attention& op,
                            const Program& program, const Device& device,
                            std::span<const KernelEnvelope> kernels) {
  absl::Status status;
  for (const Admission& next :
       RankKernels(ProblemOfInstruction(instruction, op, program), kernels,
                   device.info())) {
    op.kernel = next.kernel;
    status = device.Accepts(instruction, program);
    if (!IsRefusal(status)) return status;
  }
  return Unavailable("no kernel takes it. {}", Message(status));
}

std::string ReplacementText(const Replacement& replacement) {
  return fmt::format("{} runs in place of {}: {}", replacement.kernel,
                     replacement.refused, replacement.cause);
}

std::string_view Unquoted(std::string_view name) {
  return name.starts_with('"') ? name.substr(1, name.size() - 2) : name;
}

// The remark on the site of an attention op, or null. The op bears the site's
// name, with a suffix if a saved graph had to tell it from others in its arm.
Remark* RemarkOn(std::string_view label, std::vector<Remark>& remarks) {
  const std::string_view name =
      Unquoted(label.substr(1, label.rfind(" = ") - 1));
  for (const std::string_view site : {name, name.substr(0, name.rfind('.'))}) {
    for (Remark& remark : remarks) {
      if (Unquoted(QuoteIfNeeded(remark.node)) == site) return &remark;
    }
  }
  return nullptr;
}

}  // namespace

absl::StatusOr<std::vector<Replacement>> SettleKernels(Program& program,
                                                       const Device& device) {
  const std::vector<KernelEnvelope> kernels = BuiltinKernels();
  std::vector<Replacement> replacements;
  for (Instruction& instruction : program.instructions) {
    auto* op = std::get_if<Attention>(&instruction.op);
    if (op == nullptr ||
        std::ranges::none_of(kernels, [&](const KernelEnvelope& kernel) {
          return kernel.name == op->kernel && !kernel.library.empty();
        }))
      continue;
    const absl::Status answer = device.Accepts(instruction, program);
    if (answer.ok()) continue;
    const std::string refused = op->kernel;
    GRAFT_RETURN_IF_ERROR(
        In(instruction.label,
           IsRefusal(answer)
               ? TakeNextKernel(instruction, *op, program, device, kernels)
               : answer));
    replacements.push_back(
        {instruction.label, refused, op->kernel, Message(answer)});
  }
  if (!replacements.empty()) {
    StderrLog().warn("{}, one of {} such sites: {}", replacements[0].label,
                     replacements.size(), ReplacementText(replacements[0]));
  }
  return replacements;
}

void AmendRemarks(std::span<const Replacement> replacements,
                  std::string_view phase, std::vector<Remark>& remarks) {
  for (const Replacement& replacement : replacements) {
    Remark* remark = RemarkOn(replacement.label, remarks);
    if (remark == nullptr) continue;
    for (PhaseOutcome& outcome : remark->phases) {
      if (outcome.phase != phase || outcome.kernel != replacement.refused)
        continue;
      outcome.kernel = replacement.kernel;
      outcome.decision.text = ReplacementText(replacement);
      outcome.fused_us.reset();
    }
  }
}

}  // namespace graft

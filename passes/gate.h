// Decides whether a kernel may run a site. Pure: it needs no device.
#pragma once

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "graft/ir/attention.h"
#include "graft/ir/linear_attention.h"
#include "graft/ir/target.h"
#include "graft/ir/varlen_attention.h"
#include "graft/passes/decision.h"

namespace graft {

// The kernels that are bound and the devices that are present. The runtime's
// ProductionCapability() reads the real ones; tests and embedders fill in
// theirs.
struct FlashArmCapability {
  std::vector<KernelEnvelope> kernels;
  Topology topology;
};

// An error that names the first malformed field of an envelope or a device.
// Every entry of the passes asks; to the functions below, a kernel or a device
// that fails it admits nothing.
absl::Status CheckCapability(const FlashArmCapability& capability);

// What kernels need to know of a site.
struct AttentionProblem {
  AttentionKind kind = AttentionKind::kSoftmax;
  DType dtype = DType::kF32;
  Dim batch = 1;
  Dim heads = 1;
  Dim kv_heads = 1;
  Dim queries = 1;
  Dim keys = 1;
  Dim head_dim = 1;
  Dim value_dim = 1;
  std::set<Feature> features;
  // Every size is admitted for its whole range, or not at all.
  SymbolRanges ranges;
  // Where costs are compared.
  SymbolValues typical;
  // Those of the op. The gate works out the ones that follow from the sizes.
  std::set<Quirk> quirks;
  // The site's further attention ops, with the same ranges and typical sizes.
  // One kernel runs them all.
  std::vector<AttentionProblem> others;

  std::string ToString() const;
};

// `operands` must be ones that the op accepts.
AttentionProblem DescribeProblem(const Attention& op, OperandTypes operands);
AttentionProblem DescribeProblem(const VarlenAttention& op,
                                 OperandTypes operands);

AttentionProblem DescribeProblem(const LinearAttention& op,
                                 OperandTypes operands);

Decision Admit(const AttentionProblem& problem, const KernelEnvelope& kernel,
               const DeviceInfo& device);

struct Admission {
  Decision decision;
  std::string kernel;
  DeviceInfo device;
  std::optional<double> microseconds;
};

// The kernels that admit the problem on the device, the cheapest first. Ties
// keep their order, and unknown costs come last.
std::vector<Admission> RankKernels(const AttentionProblem& problem,
                                   std::span<const KernelEnvelope> kernels,
                                   const DeviceInfo& device);

// The first of those, on the device of `backend` where that is cheapest. If
// there is none, the refusal of the kernel that came closest.
Admission ChooseKernel(const AttentionProblem& problem,
                       const FlashArmCapability& capability, Backend backend);

}  // namespace graft

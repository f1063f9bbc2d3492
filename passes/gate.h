// Decides whether a kernel may run a site. Pure: it needs no device.
#pragma once

#include <optional>
#include <set>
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

// The cheapest kernel of `backend` that some device of the topology admits, the
// first on a tie. If there is none, the refusal of the one that came closest.
Admission ChooseKernel(const AttentionProblem& problem,
                       const FlashArmCapability& capability, Backend backend);

}  // namespace graft

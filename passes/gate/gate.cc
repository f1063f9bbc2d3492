#include "graft/passes/gate.h"

#include <algorithm>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate/cost.h"

namespace graft {
namespace {

constexpr int64_t kInvariantLength = 4096;

Feature FeatureOf(AttentionInput input) {
  switch (input) {
    case AttentionInput::kBias:
      return Feature::kBias;
    case AttentionInput::kMask:
      return Feature::kMask;
    case AttentionInput::kKeyLength:
      return Feature::kCapacityKv;
    case AttentionInput::kSinks:
      return Feature::kSinks;
    case AttentionInput::kSide:
      return Feature::kScoreProgram;
    case AttentionInput::kAlibi:
      break;
  }
  return Feature::kAlibi;
}

template <class Enums>
std::string Names(const Enums& values) {
  return Join(values, ", ",
              [](auto value) { return std::string(Name(value)); });
}

Decision AdmitSizes(const AttentionProblem& problem,
                    const KernelEnvelope& kernel) {
  const auto outside = [&](Reason reason, std::string_view what,
                           const Dim& size, const Range& limit) {
    const Range range = size.Bounds(problem.ranges);
    return Decision{reason,
                    fmt::format("{} takes {} {}, not {}", kernel.name, what,
                                limit.ToString(), range.ToString()),
                    size.is_constant()
                        ? "bind a kernel with a wider envelope"
                        : "bound " + size.ToString() + " more tightly"};
  };
  // A negative extent is refused when inputs bind.
  if (!kernel.queries.Contains(
          Max(problem.queries, 0).Bounds(problem.ranges))) {
    return outside(Reason::kQueryLength, "query length", problem.queries,
                   kernel.queries);
  }
  if (!kernel.keys.Contains(Max(problem.keys, 0).Bounds(problem.ranges))) {
    return outside(Reason::kKeyLength, "key length", problem.keys, kernel.keys);
  }
  for (const Dim& size : {problem.batch, problem.queries, problem.keys}) {
    const Range range = size.Bounds(problem.ranges);
    if (kernel.fixed_sizes && range.min != range.max) {
      return {Reason::kKeyLength,
              fmt::format("{} takes fixed sizes, but {} varies", kernel.name,
                          size.ToString()),
              "bound it to one value"};
    }
  }
  for (const Dim& width : {problem.head_dim, problem.value_dim}) {
    const Range range = width.Bounds(problem.ranges);
    if (range.min != range.max) {
      return {Reason::kHeadDim,
              fmt::format("the head dim {} is not fixed", width.ToString()),
              "export with a constant head dim"};
    }
    if (!kernel.head_dim.Contains(range))
      return outside(Reason::kHeadDim, "head dim", range.min, kernel.head_dim);
    if (range.min % kernel.head_dim_step != 0) {
      return {Reason::kHeadDim,
              fmt::format("{} takes head dims that are multiples of {}, not {}",
                          kernel.name, kernel.head_dim_step, range.min),
              "bind a kernel with a wider envelope"};
    }
  }
  return {};
}

bool IsBetter(const Admission& a, const Admission& b) {
  if (a.decision.admitted() != b.decision.admitted())
    return a.decision.admitted();
  if (!a.decision.admitted()) return a.decision.reason > b.decision.reason;
  return a.microseconds &&
         (!b.microseconds || *a.microseconds < *b.microseconds);
}

}  // namespace

std::string AttentionProblem::ToString() const {
  std::string text =
      fmt::format("{}, heads {}/{}, d {}, {} x ({})", Name(dtype),
                  heads.ToString(), kv_heads.ToString(), head_dim.ToString(),
                  queries.ToString(), keys.ToString());
  return features.empty() ? text : text + ", " + Names(features);
}

AttentionProblem DescribeProblem(const Attention& op, OperandTypes operands) {
  const Shape& q = operands[0].shape;
  const Shape& v = operands[2].shape;
  AttentionProblem problem{.dtype = operands[0].dtype,
                           .batch = q[0],
                           .heads = q[1],
                           .kv_heads = v[1],
                           .queries = q[2],
                           .keys = v[2],
                           .head_dim = q[3],
                           .value_dim = v[3]};
  for (const AttentionInput input : op.inputs)
    problem.features.insert(FeatureOf(input));
  if (op.causal) problem.features.insert(Feature::kCausal);
  if (op.window > 0) problem.features.insert(Feature::kWindow);
  if (op.window > 0 && op.kept_prefix > 0)
    problem.features.insert(Feature::kKeptPrefix);
  if ((op.causal || op.window > 0) && op.offset != 0)
    problem.features.insert(Feature::kOffset);
  if (!op.program.empty()) problem.features.insert(Feature::kScoreProgram);
  if (op.softcap > 0) problem.features.insert(Feature::kSoftcap);
  if (q[3] != v[3]) problem.features.insert(Feature::kValueDim);
  return problem;
}

AttentionProblem DescribeProblem(const VarlenAttention& op,
                                 OperandTypes operands) {
  const VarlenSizes sizes = op.Measure(operands).value_or(VarlenSizes{});
  const VarlenOptions& options = op.options;
  AttentionProblem problem{
      .dtype = operands[0].dtype,
      .batch = sizes.requests,
      .heads = sizes.heads,
      .kv_heads = sizes.kv_heads,
      .queries = options.max_seqlen_q ? Min(sizes.tokens, *options.max_seqlen_q)
                                      : sizes.tokens,
      .keys = sizes.capacity,
      .head_dim = sizes.head_dim,
      .value_dim = sizes.value_dim};
  // The choice of a kernel must not depend on the batch either.
  if (options.batch_invariant) {
    problem.batch = 1;
    problem.queries = problem.keys = kInvariantLength;
  }
  const Type* mask = op.Find(VarlenInput::kAttnMask, operands);
  for (const auto& [feature, needed] :
       {std::pair(Feature::kPacked, true),
        {Feature::kCapacityKv, sizes.has_past},
        {Feature::kCausal, options.is_causal},
        {Feature::kWindow, options.sliding_window > 0},
        {Feature::kKeptPrefix,
         op.Find(VarlenInput::kKeptPrefix, operands) != nullptr},
        {Feature::kSoftcap, options.softcap > 0},
        {Feature::kSinks,
         options.smooth_softmax ||
             op.Find(VarlenInput::kHeadSink, operands) != nullptr},
        {Feature::kMask, mask != nullptr && mask->dtype == DType::kBool},
        {Feature::kBias, mask != nullptr && mask->dtype != DType::kBool},
        {Feature::kValueDim, sizes.head_dim != sizes.value_dim},
        {Feature::kPagedKv, sizes.page_size > 0},
        {Feature::kQuantisedKv, sizes.cache_dtype != problem.dtype},
        {Feature::kRotary,
         op.Find(VarlenInput::kRopeCos, operands) != nullptr}}) {
    if (needed) problem.features.insert(feature);
  }
  return problem;
}

AttentionProblem DescribeProblem(const LinearAttention& op,
                                 OperandTypes operands) {
  AttentionProblem problem =
      DescribeProblem(Attention{.causal = op.causal}, operands.first(3));
  problem.kind = AttentionKind::kLinear;
  if (operands.size() > 3) problem.features.insert(Feature::kState);
  return problem;
}

Decision Admit(const AttentionProblem& problem, const KernelEnvelope& kernel,
               const DeviceInfo& device) {
  if (kernel.kind != problem.kind) {
    return {Reason::kNoKernel,
            fmt::format("{} does not compute {} attention", kernel.name,
                        Name(problem.kind)),
            "bind a kernel that does"};
  }
  if (kernel.backend != device.backend || !kernel.sm.Contains(device.sm)) {
    return {
        Reason::kArchitecture,
        fmt::format("{} does not run on {}", kernel.name, device.ToString()),
        fmt::format("use a {} device of sm_{} or newer", Name(kernel.backend),
                    kernel.sm.min)};
  }
  if (!kernel.library.empty() && !device.libraries.contains(kernel.library)) {
    return {Reason::kArchitecture,
            fmt::format("{} needs {}, which {} lacks", kernel.name,
                        kernel.library, device.ToString()),
            "`graft devices` says why"};
  }
  if (!kernel.dtypes.contains(problem.dtype)) {
    return {Reason::kDType,
            fmt::format("{} takes {}, not {}", kernel.name,
                        Names(kernel.dtypes), Name(problem.dtype)),
            "convert the model to one of those types"};
  }
  if (Decision sizes = AdmitSizes(problem, kernel); !sizes.admitted())
    return sizes;
  std::vector<Feature> missing;
  std::set_difference(problem.features.begin(), problem.features.end(),
                      kernel.features.begin(), kernel.features.end(),
                      std::back_inserter(missing));
  if (!missing.empty()) {
    return {Reason::kFeature,
            fmt::format("{} does not take {}", kernel.name, Names(missing)),
            "bind a kernel that does"};
  }
  return {};
}

Admission ChooseKernel(const AttentionProblem& problem,
                       const FlashArmCapability& capability, Backend backend) {
  Admission best{{Reason::kNoDevice,
                  fmt::format("no {} device is present", Name(backend)),
                  "`graft devices` says why; --target cuda:sm_90 assumes one"}};
  const auto consider = [&](Admission candidate) {
    if (IsBetter(candidate, best)) best = std::move(candidate);
  };
  for (const DeviceInfo& device : capability.topology) {
    if (device.backend != backend) continue;
    consider({{Reason::kNoKernel,
               fmt::format("no {} kernel for {} attention is bound",
                           Name(backend), Name(problem.kind)),
               "add a kernel's envelope to the capability"}});
    for (const KernelEnvelope& kernel : capability.kernels) {
      if (kernel.backend != backend) continue;
      const Decision decision = Admit(problem, kernel, device);
      consider(decision.admitted()
                   ? Admission{decision, kernel.name, device,
                               FusedCost(problem, kernel, device)}
                   : Admission{decision});
    }
  }
  return best;
}

}  // namespace graft

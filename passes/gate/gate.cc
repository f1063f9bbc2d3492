#include "graft/passes/gate.h"

#include <algorithm>
#include <cmath>

#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"
#include "graft/passes/gate/capability.h"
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
    case AttentionInput::kKeyList:
      return Feature::kKeyList;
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

Decision Malformed(const absl::Status& error) {
  return {Reason::kNoKernel, Message(error), "correct that field"};
}

// The values that a length has in any plan. No plan is made for ranges in which
// the scores would outgrow every buffer and a length would pass 32 bits, and
// the gate is asked again for the narrower ones that are planned.
Range Plannable(const AttentionProblem& problem, const Dim& length) {
  // A negative extent is refused when inputs bind.
  Range range = Max(length, 0).Bounds(problem.ranges);
  auto bytes = static_cast<double>(SizeOf(problem.dtype));
  for (const Dim& extent :
       {problem.batch, problem.heads, problem.queries, problem.keys})
    bytes *= static_cast<double>(extent.Bounds(problem.ranges).max);
  if (bytes > kMaxBufferBytes)
    range.max = std::max(range.min, std::min<int64_t>(range.max, INT32_MAX));
  return range;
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
  if (!kernel.queries.Contains(Plannable(problem, problem.queries))) {
    return outside(Reason::kQueryLength, "query length", problem.queries,
                   kernel.queries);
  }
  if (!kernel.keys.Contains(Plannable(problem, problem.keys))) {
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
  if (problem.value_dim.Bounds(problem.ranges).max > kernel.max_value_dim) {
    return outside(Reason::kHeadDim, "value dim", problem.value_dim,
                   {kernel.head_dim.min, kernel.max_value_dim});
  }
  return {};
}

bool HasQuirk(const AttentionProblem& problem, Quirk quirk) {
  constexpr int64_t kMostGridRows = 65535;
  constexpr int64_t kLatentStep = 16;
  const auto bounds = [&](const Dim& dim) {
    return dim.Bounds(problem.ranges);
  };
  const auto varies = [&](const Dim& dim) {
    return bounds(dim).min != bounds(dim).max;
  };
  switch (quirk) {
    case Quirk::kRowsWithoutKeys:
      return bounds(problem.keys).min <= 0 ||
             (problem.features.contains(Feature::kCausal) &&
              bounds(problem.keys - problem.queries).min < 0);
    case Quirk::kVaryingBatch:
      return varies(problem.batch) || varies(problem.heads) ||
             varies(problem.kv_heads);
    case Quirk::kHugeBatch:
      return bounds(Max(problem.batch, problem.heads)).max > kMostGridRows;
    case Quirk::kRaggedLatent:
      return problem.features.contains(Feature::kLatent) &&
             bounds(problem.value_dim).max % kLatentStep != 0;
    default:
      return problem.quirks.contains(quirk);
  }
}

Decision AdmitFeatures(const AttentionProblem& problem,
                       const KernelEnvelope& kernel) {
  std::vector<Feature> missing;
  std::ranges::set_difference(problem.features, kernel.features,
                              std::back_inserter(missing));
  std::vector<Quirk> refused;
  std::ranges::copy_if(kernel.refuses, std::back_inserter(refused),
                       [&](Quirk quirk) { return HasQuirk(problem, quirk); });
  if (missing.empty() && refused.empty()) return {};
  return {Reason::kFeature,
          fmt::format("{} does not take {}", kernel.name,
                      missing.empty() ? Names(refused) : Names(missing)),
          "bind a kernel that does"};
}

Decision AdmitSharedMemory(const AttentionProblem& problem,
                           const KernelEnvelope& kernel,
                           const DeviceInfo& device) {
  for (const auto& [dtype, from_head_dim, bytes] : kernel.shared_memory) {
    const int64_t width = problem.head_dim.Bounds(problem.ranges).max;
    if (dtype != problem.dtype || width < from_head_dim ||
        device.shared_per_block == 0 || bytes <= device.shared_per_block)
      continue;
    return {Reason::kHeadDim,
            fmt::format("at head dim {}, {} needs more than the {} bytes of "
                        "shared memory that {} gives a block",
                        width, kernel.name, device.shared_per_block,
                        device.ToString()),
            "bind a kernel with a wider envelope"};
  }
  return {};
}

Decision AdmitDevice(const KernelEnvelope& kernel, const DeviceInfo& device) {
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
            fmt::format("install {} where Graft finds it", kernel.library)};
  }
  return {};
}

double CostForRank(const Admission& candidate) {
  return candidate.microseconds.value_or(INFINITY);
}

// The refusal of the kernel that came closest, where none admits the problem.
Decision ClosestRefusal(const AttentionProblem& problem,
                        const FlashArmCapability& capability, Backend backend) {
  Decision closest{Reason::kNoDevice,
                   fmt::format("no {} device is present", Name(backend)),
                   "make one usable, or give a target that assumes one"};
  const auto consider = [&](Decision refusal) {
    if (refusal.reason > closest.reason) closest = std::move(refusal);
  };
  for (const DeviceInfo& device : capability.topology) {
    if (device.backend != backend) continue;
    consider({Reason::kNoKernel,
              fmt::format("no {} kernel for {} attention is bound",
                          Name(backend), Name(problem.kind)),
              "add a kernel's envelope to the capability"});
    for (const KernelEnvelope& kernel : capability.kernels) {
      if (kernel.backend == backend) consider(Admit(problem, kernel, device));
    }
  }
  return closest;
}

}  // namespace

std::string AttentionProblem::ToString() const {
  std::string text =
      fmt::format("{}, heads {}/{}, d {}, {} x ({})", Name(dtype),
                  heads.ToString(), kv_heads.ToString(), head_dim.ToString(),
                  queries.ToString(), keys.ToString());
  if (!features.empty()) text += ", " + Names(features);
  for (const AttentionProblem& other : others) text += "; " + other.ToString();
  return text;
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
  if (op.log_sum_exp) problem.features.insert(Feature::kLogSumExp);
  if (op.latent) problem.features.insert(Feature::kLatent);
  // Each query is a request of its own, to the keys of its list.
  if (const Type* list = op.Find(AttentionInput::kKeyList, operands)) {
    problem.batch = q[0] * std::exchange(problem.queries, 1);
    problem.keys = list->shape[3];
  }
  if (q[3] != v[3]) problem.features.insert(Feature::kValueDim);
  for (const auto& [quirk, present] :
       {std::pair(Quirk::kTiledHeads, op.head_order != HeadOrder::kGrouped &&
                                          q[1] != v[1] && v[1] != 1),
        {Quirk::kScaleNotPositive, !(op.scale > 0)},
        {Quirk::kWindowWithoutCausal, op.window > 0 && !op.causal},
        {Quirk::kNanGuard, op.guards_nan()}}) {
    if (present) problem.quirks.insert(quirk);
  }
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
  if (operands.size() > op.state_operand())
    problem.features.insert(Feature::kState);
  if (!op.is_recurrence()) return problem;
  problem.kind = AttentionKind::kRecurrent;
  problem.heads = operands[2].shape[1];
  problem.kv_heads = operands[1].shape[1];
  problem.features.erase(Feature::kCausal);
  if (op.has_beta()) problem.features.insert(Feature::kDelta);
  if (op.has_decay()) {
    const Type& decay = operands[LinearAttention::kDecayOperand];
    problem.features.insert(decay.rank() == 4 && decay.shape[3] != 1
                                ? Feature::kChannelDecay
                                : Feature::kDecay);
  }
  return problem;
}

Decision Admit(const AttentionProblem& problem, const KernelEnvelope& kernel,
               const DeviceInfo& device) {
  absl::Status sound = CheckEnvelope(kernel);
  sound.Update(CheckDevice(device));
  if (!sound.ok()) return Malformed(sound);
  if (kernel.kind != problem.kind) {
    return {Reason::kNoKernel,
            fmt::format("{} does not compute {} attention", kernel.name,
                        Name(problem.kind)),
            "bind a kernel that does"};
  }
  if (Decision runs = AdmitDevice(kernel, device); !runs.admitted())
    return runs;
  if (!kernel.dtypes.contains(problem.dtype)) {
    return {Reason::kDType,
            fmt::format("{} takes {}, not {}", kernel.name,
                        Names(kernel.dtypes), Name(problem.dtype)),
            "convert the model to one of those types"};
  }
  if (Decision sizes = AdmitSizes(problem, kernel); !sizes.admitted())
    return sizes;
  if (Decision fits = AdmitSharedMemory(problem, kernel, device);
      !fits.admitted())
    return fits;
  Decision decision = AdmitFeatures(problem, kernel);
  for (const AttentionProblem& other : problem.others) {
    if (decision.admitted()) decision = Admit(other, kernel, device);
  }
  return decision;
}

std::vector<Admission> RankKernels(const AttentionProblem& problem,
                                   std::span<const KernelEnvelope> kernels,
                                   const DeviceInfo& device) {
  std::vector<Admission> ranked;
  for (const KernelEnvelope& kernel : kernels) {
    // These two spare most refusals their text.
    if (kernel.backend == device.backend && kernel.kind == problem.kind &&
        Admit(problem, kernel, device).admitted())
      ranked.push_back(
          {{}, kernel.name, device, FusedCost(problem, kernel, device)});
  }
  std::ranges::stable_sort(ranked, {}, CostForRank);
  return ranked;
}

Admission ChooseKernel(const AttentionProblem& problem,
                       const FlashArmCapability& capability, Backend backend) {
  std::vector<Admission> firsts;
  for (const DeviceInfo& device : capability.topology) {
    if (device.backend != backend) continue;
    std::vector<Admission> ranked =
        RankKernels(problem, capability.kernels, device);
    if (!ranked.empty()) firsts.push_back(std::move(ranked[0]));
  }
  if (!firsts.empty()) return std::ranges::min(firsts, {}, CostForRank);
  const absl::Status sound = CheckCapability(capability);
  return {sound.ok() ? ClosestRefusal(problem, capability, backend)
                     : Malformed(sound)};
}

}  // namespace graft

#include "graft/passes/watch_overflow.h"

#include <algorithm>
#include <limits>
#include <map>

#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"
#include "graft/passes/site.h"

namespace graft {
namespace {

// A model's own casts may overflow on purpose, as those of a mask's fill do.
// Those of a fused arm stand for checked ones.
enum class WatchedCasts : uint8_t { kChecked, kAll };

// Copies a region, with a last result that is 0 or the number of an op.
class RegionWatcher {
 public:
  RegionWatcher(WatchedCasts casts, std::vector<std::string>& ops)
      : casts_(casts), ops_(ops) {}

  absl::StatusOr<Region> Run(const Region& region) {
    const std::vector<Value> inputs = Declare(b_, region, region.parameters());
    verdict_ = b_.Scalar(DType::kF32, 0);
    std::vector<Value> results = b_.Inline(
        region, inputs, [&](int, const Node& node) { return Copy(node); });
    results.push_back(verdict_);
    return b_.FinishRegion(std::move(results));
  }

 private:
  std::vector<Value> Copy(const Node& node) {
    b_.set_default_name(node.name);
    if (node.Is<Branch>()) return CopyBranch(node);
    std::vector<Value> results = b_.AddNode(node);
    if (!b_.status().ok() || node.types.empty() ||
        node.types[0].dtype != DType::kF16)
      return results;
    if (node.Is<MatMul>() || (node.Is<Cast>() && MayOverflow(node)))
      Watch(node, results[0]);
    return results;
  }

  std::vector<Value> CopyBranch(Node node) {
    for (size_t arm = 0; arm < node.regions.size(); ++arm) {
      absl::StatusOr<Region> watched =
          RegionWatcher(arm == 0 ? casts_ : WatchedCasts::kAll, ops_)
              .Run(node.regions[arm]);
      b_.Fail(watched.status());
      if (watched.ok()) node.regions[arm] = *std::move(watched);
    }
    const size_t count = node.types.size();
    std::vector<Value> results = b_.AddNode(std::move(node));
    verdict_ = b_.Apply(Fn::kMax, {verdict_, results.back()});
    results.resize(count);
    return results;
  }

  bool AreWeights(Value value) const {
    const Node& node = b_.region().BehindLayout(value);
    return node.Is<Gather>() ? AreWeights(node.operands[0]) : node.IsWeights();
  }

  bool MayOverflow(const Node& cast) const {
    return (cast.As<Cast>()->checked || casts_ == WatchedCasts::kAll) &&
           IsFloat(b_.type(cast.operands[0]).dtype) &&
           !b_.region().BehindLayout(cast.operands[0]).Is<Softmax>();
  }

  // Finite where a whole row is. A mean reads the row once, and stores none of
  // it.
  Value RowMeans(Value x) {
    const auto [entry, added] = means_.try_emplace(x);
    if (!added) return entry->second;
    if (b_.type(x).rank() == 0) return entry->second = x;
    return entry->second =
               b_.Add(Reduce{Reduction::kMean, b_.type(x).rank() - 1}, {x});
  }

  Value IsFinite(Value x) {
    return b_.Apply(Fn::kLt, b_.Apply(Fn::kAbs, {x}),
                    std::numeric_limits<double>::infinity());
  }

  void Watch(const Node& node, Value result) {
    Value rows = b_.Apply(Fn::kNot, {IsFinite(RowMeans(result))});
    for (size_t i = 0; i < node.operands.size(); ++i) {
      // Only finite weights are narrowed.
      if (node.Is<MatMul>() && AreWeights(node.operands[i])) continue;
      Value means = RowMeans(node.operands[i]);
      if (i == 1)
        means = b_.Add(Reduce{Reduction::kMean, b_.type(means).rank() - 2},
                       {means});
      rows = b_.Apply(Fn::kAnd, {rows, IsFinite(means)});
    }
    // The mean of an empty row is NaN.
    const Value filled =
        b_.Apply(Fn::kGt, b_.Add(Size{ElementCount(node.types[0].shape)}), 0);
    rows = b_.CastTo(b_.Apply(Fn::kAnd, {rows, filled}), DType::kF32);
    ops_.push_back(node.ToString());
    rows = b_.Apply(Fn::kMul, rows, static_cast<double>(ops_.size()));
    const Value flat = b_.ReshapeTo(rows, {ElementCount(b_.type(rows).shape)});
    const Value any =
        b_.ReshapeTo(b_.Add(Reduce{Reduction::kMax, 0}, {flat}), {});
    verdict_ = b_.Apply(Fn::kMax, {verdict_, any});
  }

  WatchedCasts casts_;
  std::vector<std::string>& ops_;
  Builder b_;
  Value verdict_;
  std::map<Value, Value> means_;
};

}  // namespace

bool IsNarrowedToF16(const Region& region) {
  return std::ranges::any_of(region.nodes, [](const Node& node) {
    return (node.Is<Cast>() && node.As<Cast>()->checked) ||
           std::ranges::any_of(node.regions, IsNarrowedToF16);
  });
}

absl::StatusOr<OverflowWatch> OverflowWatch::AddTo(Graph& graph) {
  OverflowWatch watch;
  GRAFT_ASSIGN_OR_RETURN(
      graph.body,
      RegionWatcher(WatchedCasts::kChecked, watch.ops_).Run(graph.body));
  watch.result_ = "overflow";
  while (graph.FindResult(watch.result_).valid()) watch.result_ += "_";
  graph.result_names.push_back(watch.result_);
  return watch;
}

absl::Status OverflowWatch::Check(TensorMap& results) const {
  if (result_.empty()) return absl::OkStatus();
  const int64_t number = results.extract(result_).mapped().GetInt(0);
  if (number == 0) return absl::OkStatus();
  return OutOfRange(
      "{} overflows f16, whose largest value is 65504; convert the original "
      "model to bf16 instead, or keep its own types",
      ops_[number - 1]);
}

void Uncheck(Region& region) {
  for (Node& node : region.nodes) {
    if (auto* cast = std::get_if<Cast>(&node.op)) cast->checked = false;
    for (Region& inner : node.regions) Uncheck(inner);
  }
}

}  // namespace graft

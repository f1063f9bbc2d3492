#include "graft/runtime/verify/sample_inputs.h"

#include <absl/strings/match.h>

#include <algorithm>
#include <random>

#include "graft/ir/decoder_names.h"
#include "graft/ir/support/status.h"
#include "graft/ir/support/text.h"

namespace graft {
namespace {

constexpr int64_t kPadding = 3;
constexpr int64_t kMaxSampleBytes = int64_t{8} << 30;

// The last extent of a value, or 0 if there is none.
int64_t LastExtent(const Graph& graph, Value value, const SymbolValues& sizes) {
  if (!value.valid() || graph.body.type(value).rank() == 0) return 0;
  return graph.body.type(value).shape.back().Evaluate(sizes).value_or(0);
}

class Sampler {
 public:
  Sampler(const Graph& graph, const SymbolValues& sizes, int64_t largest)
      : largest_(largest),
        tokens_(LastExtent(graph, graph.FindParameter(kInputIds), sizes)),
        vocabulary_(LastExtent(graph, graph.FindResult(kLogits), sizes)) {
    const std::vector<CachePair> caches = FindCachePairs(graph);
    if (caches.empty()) return;
    // A growing cache holds the past; one of fixed size is taken as half full.
    const Shape& past = graph.body.type(caches[0].past).shape;
    const Shape& present = graph.body.type(caches[0].present).shape;
    const auto grows = std::ranges::mismatch(past, present).in1;
    if (grows != past.end()) {
      past_ = grows->Evaluate(sizes).value_or(0);
    } else if (past.size() > 1) {
      const int64_t capacity = past.end()[-2].Evaluate(sizes).value_or(0);
      past_ = std::clamp<int64_t>((capacity - tokens_) / 2, 0, largest);
    }
  }

  void Fill(const std::string& name, Tensor& tensor) {
    const int64_t width = tensor.shape().empty() ? 1 : tensor.shape().back();
    const bool padded = name == kAttentionMask && tensor.shape().size() == 2;
    for (int64_t i = 0; i < tensor.size(); ++i) {
      tensor.SetDouble(i, padded && i >= width && IsPadding(i % width, width)
                              ? 0
                              : Element(name, tensor.dtype(), i % width));
    }
  }

 private:
  // Placed so that every query still sees a key: a row that sees none is NaN in
  // some models, and NaN would leave nothing to compare.
  bool IsPadding(int64_t key, int64_t keys) const {
    if (past_ > 0) return key < std::min(past_, kPadding);
    return keys > 2 * kPadding && key >= keys - kPadding;
  }

  double Between(int64_t least, int64_t greatest) {
    return static_cast<double>(
        std::uniform_int_distribution(least, greatest)(engine_));
  }

  double Element(const std::string& name, DType dtype, int64_t column) {
    if (name == kAttentionMask) return 1;
    if (dtype == DType::kBool)
      return column == 0 ? 1 : std::min(Between(0, 3), 1.0);
    // One neither hides a key as a factor nor as a term.
    if (absl::StrContains(name, "mask")) return 1;
    if (IsFloat(dtype)) return normal_(engine_);
    if (name == kPositionIds || name == "cache_position")
      return static_cast<double>(past_ + column);
    if (name == "token_type_ids") return 0;
    if (name == kInputIds && vocabulary_ > 0)
      return Between(0, vocabulary_ - 1);
    return Between(largest_ / 2, largest_);
  }

  int64_t largest_;
  int64_t tokens_;
  int64_t vocabulary_;
  int64_t past_ = 0;
  std::mt19937_64 engine_{1};  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<double> normal_;
};

}  // namespace

SymbolValues SampleSizes(const Graph& graph, const Phase& phase,
                         const SampleShape& shape) {
  const SymbolRanges ranges = RangesIn(graph, phase);
  SymbolValues sizes;
  const auto assign = [&](const Dim& extent, int64_t value) {
    for (const std::string& name : extent.Symbols()) {
      const Range range = Dim::Symbol(name).Bounds(ranges);
      sizes.try_emplace(name, std::clamp(value, range.min, range.max));
    }
  };
  if (const Value ids = graph.FindParameter(kInputIds);
      ids.valid() && graph.body.type(ids).rank() > 0 &&
      !FindCachePairs(graph).empty())
    assign(graph.body.type(ids).shape.back(), shape.tokens);
  for (const Value input : graph.body.parameters()) {
    const Shape& extents = graph.body.type(input).shape;
    for (size_t axis = 1; axis < extents.size(); ++axis)
      assign(extents[axis], shape.length);
  }
  for (const Value input : graph.body.parameters()) {
    const Shape& extents = graph.body.type(input).shape;
    if (extents.size() > 1) assign(extents[0], shape.batch);
  }
  for (const Value input : graph.body.parameters())
    assign(ElementCount(graph.body.type(input).shape), shape.length);
  return sizes;
}

absl::StatusOr<TensorMap> SampleInputs(const Graph& graph,
                                       const SymbolValues& sizes,
                                       int64_t largest) {
  std::map<std::string, std::pair<DType, Extents>> wanted;
  int64_t room = kMaxSampleBytes;
  for (const Value input : graph.body.parameters()) {
    const std::string& name = graph.body.node(input).name;
    const Type& type = graph.body.type(input);
    Extents shape;
    for (const Dim& extent : type.shape)
      shape.push_back(extent.Evaluate(sizes).value_or(-1));
    if (std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; }))
      return InvalidArgument("the input {} would have shape [{}]", Quote(name),
                             Join(shape, ","));
    room -= (ElementCount(type.shape) * SizeOf(type.dtype))
                .Evaluate(sizes)
                .value_or(INT64_MAX);
    if (room < 0) {
      return ResourceExhausted(
          "cannot make up inputs of more than {} GiB: {} has shape [{}]",
          kMaxSampleBytes >> 30, Quote(name), Join(shape, ","));
    }
    wanted[name] = {type.dtype, shape};
  }
  Sampler sampler(graph, sizes, largest);
  TensorMap inputs;
  for (const auto& [name, type] : wanted)
    sampler.Fill(name, inputs[name] = Tensor(type.first, type.second));
  return inputs;
}

}  // namespace graft

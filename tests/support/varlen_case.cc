#include "graft/tests/support/varlen_case.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "graft/backends/device.h"
#include "graft/ir/builder.h"

namespace graft::test {
namespace {

using enum VarlenInput;
using Lengths = std::vector<std::pair<int64_t, int64_t>>;

Extents Shuffled(Random& random, int64_t count, int64_t first = 0) {
  Extents numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  std::shuffle(numbers.begin(), numbers.end(), random.engine());
  return numbers;
}

class CaseMaker {
 public:
  CaseMaker(Random& random, int64_t prompt) : r_(random), prompt_(prompt) {}

  VarlenCase Make() {
    ChooseLengths();
    const bool flat = r_.OneIn(4);
    const auto packed = [&](int64_t heads, int64_t width) {
      return r_.Values(dtype_, flat ? Extents{tokens_, heads * width}
                                    : Extents{tokens_, heads, width});
    };
    c_.query = packed(heads_, width_);
    if (appends_)
      c_.inputs = {{kKey, packed(kv_heads_, width_)},
                   {kValue, packed(kv_heads_, value_width_)}};
    if (flat)
      std::tie(c_.options.num_heads, c_.options.kv_num_heads) =
          std::pair(heads_, kv_heads_);
    if (has_past_) AddCache();
    if (r_.OneIn(2)) AddRotary();
    AddScoreOptions();
    return c_;
  }

 private:
  DType IndexType() { return r_.Pick({DType::kI32, DType::kI64}); }
  DType RealType() { return r_.OneIn(2) ? DType::kF32 : dtype_; }
  int64_t Requests() const { return std::ssize(lengths_); }

  Tensor Indices(Extents shape, int64_t most) {
    Tensor tensor(IndexType(), std::move(shape));
    for (int64_t i = 0; i < tensor.size(); ++i)
      tensor.SetInt(i, r_.Int(0, most));
    return tensor;
  }

  void ChooseLengths() {
    const int64_t most_queries =
        prompt_ > 0 ? prompt_ : r_.Pick({1, 1, 4, 16, 40});
    const int64_t most_past = !has_past_         ? 0
                              : prompt_ > 0      ? prompt_
                              : most_queries > 4 ? 60
                                                 : r_.Pick({20, 600});
    int64_t longest_query = 0;
    for (int64_t b = r_.Int(1, 4); b > 0; --b) {
      const int64_t queries = b > 1 && r_.OneIn(5) ? 0
                              : r_.OneIn(3)        ? 1
                                                   : r_.Int(1, most_queries);
      lengths_.emplace_back(queries, queries + r_.Int(0, most_past));
      tokens_ += queries;
      longest_query = std::max(longest_query, queries);
      longest_ = std::max(longest_, lengths_.back().second);
    }
    c_.SetLengths(lengths_, IndexType());
    if (r_.OneIn(2)) c_.options.max_seqlen_q = longest_query + r_.Int(0, 1);
    if (r_.OneIn(2)) c_.options.max_seqlen_k = longest_ + r_.Int(0, 9);
  }

  // `rows[b]` holds request b's slot, or its blocks.
  Tensor MakeCache(DType dtype, Extents shape, const std::vector<Extents>& rows,
                   bool paged) {
    Tensor cache =
        Tensor::FromDoubles(dtype, shape, {dtype == DType::kI8 ? 127 : kNan});
    std::normal_distribution<double> normal(0, SizeOf(dtype) == 1 ? 25 : 1);
    for (int64_t b = 0; b < Requests(); ++b) {
      for (int64_t i = 0;
           i < (lengths_[b].second - (appends_ ? lengths_[b].first : 0)) *
                   kv_heads_;
           ++i) {
        const int64_t key = i / kv_heads_;
        const int64_t head = i % kv_heads_;
        const int64_t vector =
            paged ? (rows[b][key / shape[1]] * shape[1] + key % shape[1]) *
                            shape[2] +
                        head
                  : (rows[b][0] * shape[1] + head) * shape[2] + key;
        for (int64_t d = 0; d < shape[3]; ++d)
          cache.SetDouble(vector * shape[3] + d, normal(r_.engine()));
      }
    }
    return cache;
  }

  // Both return the first three extents of the cache.
  Extents AssignBlocks(std::vector<Extents>& rows) {
    const int64_t size = r_.Pick({1, 3, 16, 16, 24, 64});
    const int64_t entries = longest_ / size + 2;
    Extents pool = Shuffled(r_, Requests() * entries, 1);
    Tensor table = Tensor::FromInts(IndexType(), {Requests(), entries}, {-1});
    for (int64_t b = 0; b < Requests(); ++b) {
      for (int64_t entry = 0; entry * size < lengths_[b].second; ++entry)
        table.SetInt(b * entries + entry,
                     rows[b].emplace_back(pool[b * entries + entry]));
    }
    c_.inputs[kKvcacheStart] = table;
    if (r_.OneIn(2)) c_.inputs[kKvPositionOffset] = Indices({Requests()}, 30);
    return {std::ssize(pool) + 1, size, kv_heads_};
  }

  Extents AssignSlots(std::vector<Extents>& rows) {
    Extents slots = Shuffled(r_, Requests() + 1);
    if (r_.OneIn(2)) {
      c_.inputs[kSlotIds] = Tensor::FromInts(IndexType(), {Requests()},
                                             {slots.begin(), slots.end() - 1});
    } else {
      std::sort(slots.begin(), slots.end());
    }
    // A continuous cache never reads it.
    if (r_.OneIn(4))
      c_.inputs[kKvcacheStart] =
          Tensor::FromInts(DType::kI32, {Requests()}, {-7});
    for (int64_t b = 0; b < Requests(); ++b) rows[b] = {slots[b]};
    return {Requests() + 1, kv_heads_, longest_ + r_.Int(0, 20)};
  }

  void AddCache() {
    const DType dtype =
        prompt_ > 0 && !r_.OneIn(3)
            ? dtype_
            : r_.Pick({dtype_, dtype_, DType::kI8, DType::kF8E4M3});
    const bool paged = r_.OneIn(2);
    std::vector<Extents> rows(Requests());
    const Extents outer = paged ? AssignBlocks(rows) : AssignSlots(rows);
    for (const auto& [past, scale, width] :
         {std::tuple(kPastKey, kKScale, width_),
          {kPastValue, kVScale, value_width_}}) {
      c_.inputs[past] =
          MakeCache(dtype, {outer[0], outer[1], outer[2], width}, rows, paged);
      if (dtype == dtype_) continue;
      Tensor scales(RealType(),
                    r_.Pick<Extents>({{}, {kv_heads_}, {kv_heads_, width}}));
      // The smallest make some new values clamp.
      for (int64_t i = 0; i < scales.size(); ++i)
        scales.SetDouble(i, static_cast<double>(r_.Int(5, 50)) / 1000);
      c_.inputs[scale] = scales;
    }
  }

  void AddRotary() {
    if (width_ < 2) return;
    const Tensor angles = r_.Values(
        DType::kF32,
        {longest_ + 30, r_.OneIn(3) ? r_.Int(1, width_ / 2) : width_ / 2}, 2);
    Tensor cos(RealType(), angles.shape());
    Tensor sin(cos.dtype(), angles.shape());
    for (int64_t i = 0; i < angles.size(); ++i) {
      cos.SetDouble(i, std::cos(angles.GetDouble(i)));
      sin.SetDouble(i, std::sin(angles.GetDouble(i)));
    }
    c_.inputs.insert({{kRopeCos, cos}, {kRopeSin, sin}});
    c_.options.rotary_mode =
        r_.Pick({RotaryMode::kHalfSplit, RotaryMode::kInterleaved});
    if (r_.OneIn(3))
      c_.inputs[kPositionIds] = Indices({tokens_}, longest_ + 29);
    if (r_.OneIn(2)) return;
    c_.options.qk_norm_eps = 1e-2;
    c_.inputs[kQNormGain] = r_.Values(RealType(), {width_});
    if (appends_) c_.inputs[kKNormGain] = r_.Values(RealType(), {width_});
  }

  void AddScoreOptions() {
    VarlenOptions& options = c_.options;
    options.is_causal = !r_.OneIn(4);
    if (r_.OneIn(3))
      options.q_scale =
          r_.Pick({0.5, -1.0, 0.0}) / std::sqrt(static_cast<double>(width_));
    options.softcap = r_.Pick({0.0, 0.0, -1.0, 2.0});
    options.sliding_window = r_.OneIn(3)
                                 ? r_.Int(1, std::max<int64_t>(longest_ / 2, 1))
                                 : r_.Pick({0, -1});
    options.smooth_softmax = r_.OneIn(4);
    options.batch_invariant = r_.OneIn(4);
    if (options.sliding_window > 0 && r_.OneIn(2))
      c_.inputs[kKeptPrefix] =
          Indices(r_.OneIn(2) ? Extents{} : Extents{Requests()}, 40);
    if (r_.OneIn(4)) c_.inputs[kHeadSink] = r_.Values(RealType(), {heads_});
    if (r_.OneIn(3))
      c_.inputs[kAttnMask] = r_.Values(
          r_.OneIn(2) ? DType::kBool : RealType(),
          {r_.OneIn(2) ? 1 : heads_, tokens_, longest_ + r_.Int(0, 3)});
  }

  Random& r_;
  int64_t prompt_;
  VarlenCase c_;
  DType dtype_ = r_.Pick({DType::kF16, DType::kBF16, DType::kF32});
  int64_t kv_heads_ = r_.Int(1, 2);
  int64_t heads_ =
      kv_heads_ * (prompt_ > 0 ? r_.Int(1, 3) : r_.Pick({1, 2, 4, 7, 20}));
  int64_t width_ =
      r_.OneIn(4) ? r_.Int(1, 256) : r_.Pick({32, 64, 64, 80, 96, 112, 128});
  int64_t value_width_ = r_.OneIn(5) ? r_.Int(1, 256) : width_;
  bool has_past_ = !r_.OneIn(8);
  bool appends_ = !has_past_ || !r_.OneIn(4);
  Lengths lengths_;
  int64_t tokens_ = 0;
  int64_t longest_ = 0;
};

// A stored element may be one step off where f32 and f64 round a near-tie
// differently, which is rare; everything else is exact.
testing::AssertionResult SameCache(const Tensor& got,
                                   const reference::Array& want) {
  if (got.shape() != want.shape)
    return testing::AssertionFailure() << "the cache has another shape";
  const DType dtype = got.dtype();
  const double step = dtype == DType::kF8E4M3 ? 0x1p-3
                      : dtype == DType::kBF16 ? 0x1p-7
                      : dtype == DType::kF16  ? 0x1p-10
                                              : 2e-6;
  int64_t different = 0;
  for (int64_t i = 0; i < got.size(); ++i) {
    const double x = got.GetDouble(i);
    const double y = want.values[i];
    if (x == y || (std::isnan(x) && std::isnan(y))) continue;
    if (!(std::abs(x - y) <=
          (dtype == DType::kI8 ? 1 : step * std::max(std::abs(y), 1.0)))) {
      return testing::AssertionFailure()
             << "cache element " << i << " is " << x << ", not " << y;
    }
    ++different;
  }
  if (dtype == DType::kF32 || different <= 2 + got.size() / 500)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << different << " cache elements are rounded differently";
}

int64_t SpanOf(const TensorRef& tensor) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis)
    last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return tensor.size() == 0 ? 0 : (last + 1) * SizeOf(tensor.dtype);
}

// Calls `visit(byte in a dense tensor, byte in this one)` for each element.
template <class Visit>
void ForEachElement(const TensorRef& tensor, Visit visit) {
  Extents index(tensor.rank());
  const int64_t size = SizeOf(tensor.dtype);
  for (int64_t i = 0, count = tensor.size(); i < count;
       ++i, NextIndex(index, tensor.shape)) {
    visit(i * size, std::inner_product(index.begin(), index.end(),
                                       tensor.strides.begin(), int64_t{0}) *
                        size);
  }
}

}  // namespace

void VarlenCase::SetLengths(const Lengths& lengths, DType dtype) {
  cu_seqlens_q = Tensor(dtype, {std::ssize(lengths) + 1});
  cu_seqlens_k = Tensor(dtype, cu_seqlens_q.shape());
  for (int64_t b = 0; b < std::ssize(lengths); ++b) {
    cu_seqlens_q.SetInt(b + 1, cu_seqlens_q.GetInt(b) + lengths[b].first);
    cu_seqlens_k.SetInt(b + 1, cu_seqlens_k.GetInt(b) + lengths[b].second);
  }
}

Graph VarlenCase::ToGraph() const {
  Builder b;
  VarlenAttention op{.options = options};
  std::vector<Value> operands = {b.Input("query", query.type()),
                                 b.Input("cu_seqlens_q", cu_seqlens_q.type()),
                                 b.Input("cu_seqlens_k", cu_seqlens_k.type())};
  for (const auto& [input, tensor] : inputs) {
    op.inputs.push_back(input);
    operands.push_back(b.Input(std::string(Name(input)), tensor.type()));
  }
  std::vector<std::pair<std::string, Value>> outputs;
  for (const Value result : b.AddNode({op, operands, "site"}))
    outputs.emplace_back(std::to_string(outputs.size()), result);
  return Must(b.Finish(outputs));
}

TensorMap VarlenCase::Inputs() const {
  TensorMap all = {{"query", query},
                   {"cu_seqlens_q", cu_seqlens_q},
                   {"cu_seqlens_k", cu_seqlens_k}};
  for (const auto& [input, tensor] : inputs)
    all[std::string(Name(input))] = tensor;
  return all;
}

std::vector<reference::Array> VarlenCase::Expected() const {
  return test::Expected(ToGraph(), Inputs());
}

testing::AssertionResult VarlenCase::Accepts(
    const std::vector<Tensor>& results) const {
  std::vector<reference::Array> expected = Expected();
  if (results.size() != expected.size())
    return testing::AssertionFailure() << results.size() << " results";
  if (results.size() > 1) {
    for (const size_t i : {1, 2}) {
      if (testing::AssertionResult same = SameCache(results[i], expected[i]);
          !same)
        return same;
    }
    // The output is judged on the cache that it was computed from.
    VarlenCase stored = *this;
    for (const VarlenInput input : {kKey, kValue, kKNormGain})
      stored.inputs.erase(input);
    stored.inputs[kPastKey] = results[1];
    stored.inputs[kPastValue] = results[2];
    expected = stored.Expected();
  }
  return Near(results[0], expected[0], reference::Tolerance(query.dtype()));
}

VarlenCase RandomVarlenCase(Random& random, int64_t prompt) {
  return CaseMaker(random, prompt).Make();
}

VarlenCase FlatVarlenCase(const Lengths& lengths, DType dtype) {
  VarlenCase c;
  c.SetLengths(lengths);
  c.query = Tensor(dtype, {c.cu_seqlens_q.GetInt(std::ssize(lengths)), 1, 4});
  Tensor values(dtype, {std::ssize(lengths), 1, 8, 4});
  for (int64_t i = 0; i < values.size(); ++i) values.SetInt(i, i / 4 % 8 + 1);
  c.inputs = {{kPastKey, Tensor(dtype, values.shape())}, {kPastValue, values}};
  return c;
}

TensorRef DeviceTensors::Poisoned(DType dtype, const Extents& shape,
                                  const Extents& order, int64_t gap) {
  TensorRef tensor = TensorRef::Dense(nullptr, dtype, shape);
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    tensor.strides[*axis] = stride;
    stride = stride * shape[*axis] + (axis == order.rbegin() ? gap : 0);
  }
  const std::string poison(SpanOf(tensor), '\xff');
  tensor.data =
      buffers_.emplace_back(Must(device_.Allocate(SpanOf(tensor)))).get();
  Must(device_.Write(tensor.data, poison.data(), SpanOf(tensor)));
  return tensor;
}

TensorRef DeviceTensors::Put(const Tensor& tensor, const Extents& order,
                             int64_t gap) {
  TensorRef placed = Poisoned(tensor.dtype(), tensor.shape(), order, gap);
  std::string bytes(SpanOf(placed), '\xff');
  ForEachElement(placed, [&](int64_t dense, int64_t own) {
    std::memcpy(&bytes[own], &tensor.bytes()[dense], SizeOf(tensor.dtype()));
  });
  Must(device_.Write(placed.data, bytes.data(), std::ssize(bytes)));
  return placed;
}

void DeviceTensors::Overwrite(const TensorRef& dense, const Tensor& tensor) {
  Must(device_.Write(dense.data, tensor.data(), tensor.byte_size()));
}

Tensor DeviceTensors::Get(const TensorRef& tensor) {
  std::string bytes(SpanOf(tensor), '\0');
  Must(device_.Read(bytes.data(), tensor.data, std::ssize(bytes)));
  Tensor result(tensor.dtype, tensor.shape);
  ForEachElement(tensor, [&](int64_t dense, int64_t own) {
    std::memcpy(static_cast<char*>(result.mutable_data()) + dense, &bytes[own],
                SizeOf(tensor.dtype));
  });
  return result;
}

CallContext DeviceTensors::ContextFor(const VarlenArguments& arguments) {
  const int64_t bytes = Must(VarlenWorkspaceBytes(device_, arguments));
  return {.workspace = Poisoned(DType::kI8, {bytes}).data,
          .workspace_bytes = bytes};
}

VarlenArguments DeviceTensors::ArgumentsFor(const VarlenCase& c,
                                            Random* random) {
  const bool strided = random != nullptr && random->OneIn(2);
  // Usually the channels stay together, as they do in practice.
  const auto order = [&](size_t rank) {
    if (!strided || rank == 0) return Extents();
    const bool channels_last = !random->OneIn(8);
    Extents axes =
        Shuffled(*random, static_cast<int64_t>(rank) - (channels_last ? 1 : 0));
    if (channels_last) axes.push_back(std::ssize(axes));
    return axes;
  };
  const int64_t gap = strided ? random->Pick({0, 16, 4, 1}) : 0;
  const auto put = [&](const Tensor& tensor) {
    return Put(tensor, order(tensor.shape().size()), gap);
  };
  const auto get = [&](VarlenInput input) {
    return c.Has(input) ? put(c.inputs.at(input)) : TensorRef{};
  };
  VarlenArguments a{put(c.query),        get(kKey),
                    get(kValue),         put(c.cu_seqlens_q),
                    put(c.cu_seqlens_k), get(kPastKey),
                    get(kPastValue),     get(kKvcacheStart),
                    get(kSlotIds),       get(kRopeCos),
                    get(kRopeSin),       get(kPositionIds),
                    get(kQNormGain),     get(kKNormGain),
                    get(kAttnMask),      get(kHeadSink),
                    get(kKeptPrefix),    get(kKScale),
                    get(kVScale),        get(kKvPositionOffset)};
  a.options = c.options;
  const Graph graph = c.ToGraph();
  const Extents shape =
      ConstantExtents(graph.body.type(graph.body.results[0]).shape)
          .value_or(Extents());
  a.output = Poisoned(c.query.dtype(), shape, order(shape.size()), gap);
  if (graph.body.results.size() == 1) return a;
  const bool copied = random != nullptr && random->OneIn(3);
  a.out_present_key =
      copied ? Poisoned(a.past_key.dtype, a.past_key.shape) : a.past_key;
  a.out_present_value =
      copied ? Poisoned(a.past_value.dtype, a.past_value.shape) : a.past_value;
  return a;
}

std::vector<Tensor> DeviceTensors::Run(const VarlenArguments& arguments) {
  Must(GroupQueryAttentionVarlen(device_, arguments, ContextFor(arguments)));
  if (!arguments.out_present_key.present()) return {Get(arguments.output)};
  return {Get(arguments.output), Get(arguments.out_present_key),
          Get(arguments.out_present_value)};
}

}  // namespace graft::test

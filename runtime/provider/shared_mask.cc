#include "graft/runtime/provider/shared_mask.h"

#include <algorithm>
#include <set>

#include "graft/frontends/onnx/editing/node_writer.h"
#include "graft/ir/builder.h"
#include "graft/ir/support/status.h"

namespace graft::onnx {
namespace {

// Fewer queries share their tiles, so there is nothing to skip.
constexpr int64_t kLeastQueries = 32;

Tensor ScalarOf(DType dtype, std::string_view bytes) {
  Tensor scalar(dtype, {});
  bytes.copy(static_cast<char*>(scalar.mutable_data()), bytes.size());
  return scalar;
}

}  // namespace

// Elements are compared by their bytes.
class SharedMask::Reader {
 public:
  Reader(const SharedMask& band, const TensorRef& mask)
      : band_(band),
        mask_(mask),
        queries_(mask.shape[mask.rank() - 2]),
        keys_(mask.shape.back()),
        sheets_(mask.size() / (queries_ * keys_)),
        width_(SizeOf(mask.dtype)) {}

  std::optional<CompactMask> Run() {
    for (int64_t sheet = 0; sheet < sheets_; ++sheet) Sample(sheet);
    if (outside_) values_.insert(*outside_);
    if (values_.empty() || values_.size() > 2) return std::nullopt;
    CompactMask compact{{},
                        ScalarOf(mask_.dtype, *values_.begin()),
                        ScalarOf(mask_.dtype, *values_.rbegin())};
    if (outside_ ? compact.shown.bytes() == *outside_
                 : compact.shown.GetDouble(0) < compact.hidden.GetDouble(0))
      std::swap(compact.shown, compact.hidden);
    if (!Agrees(compact.hidden.bytes())) return std::nullopt;
    Extents shape = mask_.shape;
    shape[shape.size() - 2] = 1;
    compact.kept = Tensor(DType::kBool, shape);
    auto* kept = static_cast<bool*>(compact.kept.mutable_data());
    for (int64_t i = 0; i < sheets_ * keys_; ++i)
      kept[i] = Part(columns_, i, i + 1) == compact.shown.bytes();
    return compact;
  }

 private:
  std::pair<int64_t, int64_t> Band(int64_t query) const {
    const int64_t next = keys_ - queries_ + query + band_.offset_ + 1;
    const auto within = [&](int64_t key) {
      return std::clamp<int64_t>(key, 0, keys_);
    };
    return {band_.window_ > 0 ? within(next - band_.window_) : 0,
            band_.causal_ ? within(next) : keys_};
  }

  std::string_view Part(std::string_view elements, int64_t first,
                        int64_t end) const {
    return elements.substr(first * width_, (end - first) * width_);
  }

  std::string_view Row(int64_t sheet, int64_t query) const {
    return {
        static_cast<const char*>(mask_.At((sheet * queries_ + query) * keys_)),
        static_cast<size_t>(keys_ * width_)};
  }

  // Takes each key's element from the first query that has it in its band.
  void Sample(int64_t sheet) {
    columns_.resize((sheet + 1) * keys_ * width_);
    int64_t key = 0;
    for (int64_t query = 0; query < queries_ && values_.size() <= 2; ++query) {
      const auto [first, end] = Band(query);
      const std::string_view row = Row(sheet, query);
      if (first > 0) outside_ = Part(row, 0, 1);
      if (end < keys_) outside_ = Part(row, end, end + 1);
      for (key = std::max(key, first); key < end; ++key) {
        const std::string_view element =
            *values_.insert(Part(row, key, key + 1)).first;
        element.copy(&columns_[(sheet * keys_ + key) * width_], width_);
      }
    }
  }

  bool Agrees(std::string_view hidden) const {
    std::string blank;
    for (int64_t key = 0; key < keys_; ++key) blank += hidden;
    for (int64_t sheet = 0; sheet < sheets_; ++sheet) {
      const std::string_view columns =
          Part(columns_, sheet * keys_, (sheet + 1) * keys_);
      for (int64_t query = 0; query < queries_; ++query) {
        const auto [first, end] = Band(query);
        const auto is = [&](std::string_view wanted, int64_t from, int64_t to) {
          return Part(Row(sheet, query), from, to) == Part(wanted, from, to);
        };
        if (!is(blank, 0, first) || !is(columns, first, end) ||
            !is(blank, end, keys_))
          return false;
      }
    }
    return true;
  }

  const SharedMask& band_;
  const TensorRef& mask_;
  int64_t queries_;
  int64_t keys_;
  int64_t sheets_;  // Of queries by keys.
  int64_t width_;
  std::string columns_;  // An element for each sheet and key.
  std::set<std::string_view> values_;
  std::optional<std::string_view> outside_;  // An element beyond the band.
};

std::string CompactMask::key() const {
  return std::string(shown.bytes()).append(hidden.bytes());
}

SharedMask::SharedMask(std::string name, Type type, const Attention& op)
    : name_(std::move(name)),
      type_(std::move(type)),
      causal_(op.causal),
      window_(op.window),
      offset_(op.offset.offset()) {}

Type SharedMask::KeptType() const {
  Type type{DType::kBool, type_.shape};
  type.shape[type.rank() - 2] = 1;
  return type;
}

std::optional<CompactMask> SharedMask::Compress(const TensorRef& mask) const {
  if (mask.size() == 0 || mask.shape[mask.rank() - 2] < kLeastQueries)
    return std::nullopt;
  return Reader(*this, mask).Run();
}

absl::StatusOr<std::string> SharedMask::Write(const CompactMask& mask,
                                              const std::string& kept,
                                              NodeList& out) const {
  const Dim& queries = type_.shape[type_.rank() - 2];
  const Dim& keys = type_.shape.back();
  Builder b;
  Value visible = b.Input(kept, KeptType());
  const Value key = b.Add(Iota{keys});
  const Value query = b.ReshapeTo(b.Add(Iota{queries}), {queries, 1});
  const auto narrow = [&](Fn compare, int64_t shift) {
    const Value edge =
        b.Apply(Fn::kAdd, {query, b.Add(Size{keys - queries + shift})});
    visible = b.Apply(Fn::kAnd, {visible, b.Apply(compare, {key, edge})});
  };
  if (causal_) narrow(Fn::kLe, offset_);
  if (window_ > 0) narrow(Fn::kGt, offset_ - window_);
  const Value chosen = b.Apply(
      Fn::kSelect,
      {visible, b.Add(Constant{mask.shown}), b.Add(Constant{mask.hidden})});
  const Value whole = b.Add(Broadcast{type_.shape}, {chosen});
  GRAFT_RETURN_IF_ERROR(b.status());
  NodeWriter writer(b.region(), out);
  writer.sources.AddExtents(name_, type_.shape);
  std::string written = writer.Write(whole);
  GRAFT_RETURN_IF_ERROR(writer.status());
  return written;
}

}  // namespace graft::onnx

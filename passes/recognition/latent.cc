// With keys (c Wk, r) and values c Wv for each head, the scores are
// (q Wk^T) c + q' r, and the output is (the weighted sum of c) Wv.
#include "graft/passes/recognition/latent.h"

#include <algorithm>

#include "graft/ir/view.h"

namespace graft {
namespace {

// Elements of `source`, as [batch, heads, keys, channels].
struct Laid {
  Value source;
  View view;

  bool IsSharedByHeads() const {
    return view.shape[1] == 1 || view.strides[1] == 0;
  }
};

// Columns first + head * step + channel of a product of the latent rows.
struct Expansion {
  Value rows;
  Value weights;
  int64_t first = 0;
  int64_t step = 0;
  int64_t channels = 0;
};

class LatentFinder {
 public:
  LatentFinder(const Region& body, int id)
      : body_(body),
        id_(id),
        node_(body.nodes[id]),
        op_(*node_.As<Attention>()),
        keys_(body.type(node_.operands[1]).shape),
        b_(body) {}

  std::optional<Site> Run(const std::vector<std::vector<int>>& users) {
    const Shape& query = body_.type(node_.operands[0]).shape;
    if (op_.latent || !query[1].is_constant() || !query[3].is_constant() ||
        !keys_[1].is_constant() || !node_.types[0].shape[3].is_constant())
      return std::nullopt;
    std::vector<Value> parts = {node_.operands[1]};
    if (const Node& key = body_.node(BehindCopies(parts[0]));
        key.Is<Concat>() && key.operands.size() == 2 &&
        key.types[0].rank() == 4 && key.As<Concat>()->axis == 3) {
      passed_.push_back(BehindCopies(parts[0]).node);
      parts = key.operands;
    }
    if (!Absorb(parts) && !ShareValues(parts)) return std::nullopt;
    absl::StatusOr<Site> site =
        MakeSite(body_, users, body_.ResultsOf(id_), passed_, b_, results_);
    return site.ok() ? std::optional(*std::move(site)) : std::nullopt;
  }

 private:
  // Before one head was stretched over all.
  Value BehindCopies(Value x) {
    while (body_.node(x).Is<Broadcast>()) {
      Shape one = body_.type(x).shape;
      one[1] = 1;
      if (body_.type(body_.node(x).operands[0]).shape != one) break;
      passed_.push_back(x.node);
      x = body_.node(x).operands[0];
    }
    return x;
  }

  std::optional<Laid> Follow(Value x) {
    const Node& node = body_.node(x);
    const Type& type = body_.type(x);
    if (!node.IsLayout())
      return Laid{x, {0, type.dtype, 0, type.shape, DenseStrides(type.shape)}};
    std::optional<Laid> laid = Follow(node.operands[0]);
    if (!laid) return std::nullopt;
    passed_.push_back(x.node);
    const std::optional<View> view = laid->view.After(node);
    if (!view) return std::nullopt;
    return Laid{laid->source, *view};
  }

  // Whether its tokens are the source's rows, in order.
  bool TakesRowsInOrder(const Laid& x) const {
    const Shape& source = body_.type(x.source).shape;
    return !source.empty() && source.back().is_constant() &&
           x.view.offset.is_constant() && x.view.strides[1].is_constant() &&
           ElementCount(source) == keys_[0] * keys_[2] * source.back() &&
           x.view.strides[3] == 1 && x.view.strides[2] == source.back() &&
           (keys_[0] == 1 || x.view.strides[0] == keys_[2] * source.back());
  }

  std::optional<Expansion> AsExpansion(Value x) {
    const std::optional<Laid> laid = Follow(x);
    if (!laid || !body_.node(laid->source).Is<MatMul>() ||
        !TakesRowsInOrder(*laid) || laid->view.shape[1] != keys_[1])
      return std::nullopt;
    const Node& product = body_.node(laid->source);
    const std::optional<Extents> matrix =
        ConstantExtents(body_.type(product.operands[1]).shape);
    if (!matrix || matrix->size() != 2) return std::nullopt;
    const int64_t channels = laid->view.shape[3].offset();
    Expansion expansion{product.operands[0], product.operands[1],
                        laid->view.offset.offset(),
                        laid->view.strides[1].offset(), channels};
    const int64_t spare = matrix->back() - keys_[1].offset() * expansion.step;
    if (spare < 0 || std::max<int64_t>(expansion.first - spare, 0) + channels >
                         expansion.step)
      return std::nullopt;
    passed_.push_back(laid->source.node);
    for (; body_.node(expansion.rows).Is<Reshape>();
         expansion.rows = body_.node(expansion.rows).operands[0])
      passed_.push_back(expansion.rows.node);
    return expansion;
  }

  // [heads, latent width, channels]
  Value WeightsByHead(const Expansion& e) {
    const Shape matrix = body_.type(e.weights).shape;
    const int64_t span = keys_[1].offset() * e.step;
    const int64_t start = std::min(e.first, matrix[1].offset() - span);
    const Value by_head =
        b_.ReshapeTo(b_.Add(Slice{1, start, span}, {b_.Capture(e.weights)}),
                     {matrix[0], keys_[1], e.step});
    return b_.Permute(b_.Add(Slice{2, e.first - start, e.channels}, {by_head}),
                      {1, 0, 2});
  }

  // Each head of [batch, heads, queries, k] times its own matrix [k, n].
  Value ByHead(Value x, Value matrices) {
    if (!b_.status().ok()) return {};
    const Shape s = b_.type(x).shape;
    const Dim columns = b_.type(matrices).shape[2];
    const Value rows =
        b_.ReshapeTo(b_.Permute(x, {1, 0, 2, 3}), {s[1], s[0] * s[2], s[3]});
    return b_.Permute(b_.ReshapeTo(b_.Add(MatMul{}, {rows, matrices}),
                                   {s[1], s[0], s[2], columns}),
                      {1, 0, 2, 3});
  }

  // The one head of a part of the keys that all heads share.
  std::optional<Value> SharedPart(Value part) {
    part = BehindCopies(part);
    if (body_.type(part).shape[1] == 1) return b_.Capture(part);
    const std::optional<Laid> laid = Follow(part);
    if (!laid || !laid->IsSharedByHeads()) return std::nullopt;
    return b_.Add(Slice{1, 0, 1}, {b_.Capture(part)});
  }

  void Attend(std::vector<Value> operands) {
    for (size_t i = 3; i < node_.operands.size(); ++i)
      operands.push_back(b_.Capture(node_.operands[i]));
    results_ = b_.AddNode({op_, operands, node_.name});
  }

  bool Absorb(const std::vector<Value>& parts) {
    const std::optional<Expansion> value = AsExpansion(node_.operands[2]);
    if (!value || keys_[1] != node_.types[0].shape[1]) return false;
    size_t own = 0;
    std::optional<Expansion> key = AsExpansion(parts[0]);
    if (!key && parts.size() == 2) key = AsExpansion(parts[own = 1]);
    if (!key || key->rows != value->rows) return false;
    const Dim width = body_.type(key->weights).shape[0];
    const Dim rest = keys_[3] - key->channels;
    const Value latent =
        b_.ReshapeTo(b_.Capture(key->rows), {keys_[0], 1, keys_[2], width});
    const std::optional<Value> shared =
        parts.size() == 2 ? SharedPart(parts[1 - own]) : latent;
    if (!shared) return false;
    const Value given = b_.Capture(node_.operands[0]);
    Value query =
        ByHead(b_.Add(Slice{3, own == 0 ? 0 : rest, key->channels}, {given}),
               b_.Permute(WeightsByHead(*key), {0, 2, 1}));
    op_.latent = parts.size() == 2;
    if (op_.latent) {
      query = b_.Add(
          Concat{3},
          {query,
           b_.Add(Slice{3, own == 0 ? key->channels : 0, rest}, {given})});
    }
    Attend({query, *shared, latent});
    results_[0] = ByHead(results_[0], WeightsByHead(*value));
    return true;
  }

  // The model has moved the products itself, and its keys start with its
  // values.
  bool ShareValues(const std::vector<Value>& parts) {
    const Value value = BehindCopies(node_.operands[2]);
    const Node& cut = body_.node(value);
    const Dim& width = node_.types[0].shape[3];
    const Slice* slice = cut.As<Slice>();
    const bool starts_key = slice != nullptr && slice->axis == 3 &&
                            slice->start == 0 && slice->step == 1 &&
                            cut.operands[0] == BehindCopies(node_.operands[1]);
    if (width == keys_[3]) return false;
    Value rest;
    if (parts.size() == 2 && BehindCopies(parts[0]) == value) {
      rest = b_.Capture(BehindCopies(parts[1]));
    } else if (starts_key) {
      rest = b_.Add(Slice{3, width, keys_[3] - width},
                    {b_.Capture(cut.operands[0])});
    } else {
      return false;
    }
    op_.latent = true;
    Attend({b_.Capture(node_.operands[0]), rest, b_.Capture(value)});
    return true;
  }

  const Region& body_;
  int id_;
  const Node& node_;
  Attention op_;
  const Shape& keys_;
  ArmBuilder b_;
  std::vector<int> passed_;  // Nodes that arm 1 may do without.
  std::vector<Value> results_;
};

}  // namespace

std::optional<Site> FindLatentSite(const Region& body,
                                   const std::vector<std::vector<int>>& users,
                                   int id) {
  return LatentFinder(body, id).Run(users);
}

}  // namespace graft

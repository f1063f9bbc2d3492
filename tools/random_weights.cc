#include "graft/tools/random_weights.h"

#include <random>

#include "graft/ir/support/status.h"

namespace graft::tools {
namespace {

// Tensors are windows on one pool, each a little further on, so that a large
// model takes little host memory. Vectors, such as a norm's gains, are larger
// than the entries of matrices.
class RandomWeights {
 public:
  absl::StatusOr<Tensor> operator()(DType dtype, const Extents& shape) {
    const Type type{dtype, Shape(shape.begin(), shape.end())};
    const Dim count = ElementCount(type.shape);
    if (!IsFloat(dtype) || !count.valid() ||
        !Range{0, kMaxElements}.Contains(count.offset()))
      return InvalidArgument("--random-weights cannot make up {}",
                             type.ToString());
    first_ = (first_ + kStride) % kSlack;
    Tensor& pool = pools_[{dtype, shape.size() < 2}];
    if (pool.size() < count.offset() + kSlack)
      pool = Pool(dtype, count.offset() + kSlack, shape.size() < 2 ? 1 : 0.02);
    return Tensor::FromBytes(
        dtype, shape,
        pool.bytes().substr(first_ * SizeOf(dtype),
                            count.offset() * SizeOf(dtype)),
        std::make_shared<Tensor>(pool));
  }

 private:
  static constexpr int64_t kMaxElements = int64_t{1} << 32;
  static constexpr int64_t kStride = 32;
  static constexpr int64_t kSlack = 1 << 20;
  // A prime, so that no two rows of a matrix are alike.
  static constexpr int64_t kPeriod = 1'000'003;

  Tensor Pool(DType dtype, int64_t count, double spread) {
    Tensor pool(dtype, {count});
    std::normal_distribution<double> normal(0, spread);
    for (int64_t i = 0; i < kPeriod; ++i) pool.SetDouble(i, normal(random_));
    auto* bytes = static_cast<char*>(pool.mutable_data());
    const int64_t period = kPeriod * SizeOf(dtype);
    for (int64_t at = period; at < pool.byte_size(); at += period)
      std::copy_n(bytes, std::min(period, pool.byte_size() - at), bytes + at);
    return pool;
  }

  std::map<std::pair<DType, bool>, Tensor> pools_;
  std::mt19937_64 random_{std::random_device()()};
  int64_t first_ = 0;
};

}  // namespace

StandIn StandInFor(const Arguments& arguments) {
  return arguments.random_weights ? StandIn(RandomWeights()) : nullptr;
}

void RepeatPackedWeights(Graph& graph) {
  std::map<std::string, Tensor> firsts;
  std::map<const void*, Tensor> copies;
  for (const Node& node : graph.body.nodes) {
    for (size_t i = 0; node.Is<Dequantize>() && i < node.operands.size(); ++i) {
      auto* part =
          std::get_if<Constant>(&graph.body.nodes[node.operands[i].node].op);
      if (part == nullptr || !part->value.is_unmade()) continue;
      Tensor& own = part->value;
      const Tensor& first =
          firsts
              .try_emplace(fmt::format("{} {}", node.types[0].ToString(), i),
                           own)
              .first->second;
      if (first.identity() == own.identity() || first.type() != own.type())
        continue;
      own = copies
                .try_emplace(own.identity(),
                             first.CopyLater(own.dtype(), own.shape()))
                .first->second;
    }
  }
}

}  // namespace graft::tools

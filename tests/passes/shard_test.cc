// The ranks' graphs, joined into one for the fp64 reference, give what the
// whole graph does.
#include "graft/passes/shard.h"

#include <algorithm>
#include <atomic>
#include <numeric>

#include "graft/ir/origin.h"
#include "graft/ir/text.h"
#include "graft/tests/support/split_decoder.h"

namespace graft::test {
namespace {

using split::Design;
using split::Mixer;
using ::testing::Each;
using ::testing::ElementsAre;

// It has the results of each rank in turn.
class Joiner {
 public:
  explicit Joiner(const std::vector<Graph>& ranks)
      : ranks_(ranks), values_(ranks.size()) {}

  Graph Run() {
    for (std::vector<Value> terms = Advance(); !terms.empty();
         terms = Advance()) {
      Value all = terms[0];
      if (const auto* op = Next(0).As<AllGather>()) {
        all = b_.Add(Concat{op->axis}, terms);
      } else {
        for (const Value term : std::span(terms).subspan(1))
          all = b_.Apply(Fn::kAdd, {all, term});
      }
      EXPECT_EQ(terms.size(), ranks_.size());
      for (auto& values : values_) values.push_back({all});
    }
    std::vector<std::pair<std::string, Value>> outputs;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      for (const Value result : ranks_[rank].body.results)
        outputs.emplace_back(std::to_string(outputs.size()), Own(rank, result));
    }
    return Must(b_.Finish(outputs));
  }

 private:
  const Node& Next(size_t rank) const {
    return ranks_[rank].body.nodes[values_[rank].size()];
  }
  Value Own(size_t rank, Value value) const {
    return values_[rank].at(value.node).at(value.index);
  }

  // Takes each rank to its next collective, and gives the operands.
  std::vector<Value> Advance() {
    std::vector<Value> terms;
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      while (values_[rank].size() < ranks_[rank].body.nodes.size()) {
        Node node = Next(rank);
        for (Value& operand : node.operands) operand = Own(rank, operand);
        if (node.IsCollective()) {
          terms.push_back(node.operands[0]);
          break;
        }
        if (node.Is<Parameter>() && rank == 0)
          inputs_[node.name] = b_.Input(node.name, node.types[0]);
        values_[rank].push_back(node.Is<Parameter>()
                                    ? std::vector{inputs_.at(node.name)}
                                    : b_.AddNode(node));
      }
    }
    return terms;
  }

  const std::vector<Graph>& ranks_;
  std::vector<std::vector<std::vector<Value>>> values_;
  std::map<std::string, Value> inputs_;
  Builder b_;
};

Sharding CheckedSharding(const Graph& graph, int ranks, Random& random) {
  const SymbolValues sizes = {{"b", 2}, {"n", 2}, {"p", 3}};
  TensorMap inputs = random.InputsFor(graph, sizes);
  for (auto& [name, tensor] : inputs) {
    for (int64_t i = 0; name.ends_with("_ids") && i < tensor.size(); ++i)
      tensor.SetInt(i, std::abs(tensor.GetInt(i)));
  }
  Sharding sharding = Must(Shard(graph, {ranks}));
  const auto wanted = Expected(graph, inputs, sizes);
  const auto got = Expected(Joiner(sharding.graphs).Run(), inputs, sizes);
  EXPECT_EQ(got.size(), ranks * wanted.size());
  for (size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(
        Near(Tensor::FromDoubles(DType::kF64, got[i].shape, got[i].values),
             wanted[i % wanted.size()], 1e-12))
        << ranks << " ranks, result " << i;
  }
  return sharding;
}

std::vector<std::string> Describe(const std::vector<Split>& splits) {
  std::vector<std::string> rows(splits.size());
  std::ranges::transform(splits, rows.begin(), [](const Split& split) {
    return fmt::format("{} {}/{}", Name(split.kind), split.share, split.extent);
  });
  return rows;
}

int64_t BytesOfConstants(const Graph& graph) {
  int64_t bytes = 0;
  ForEachConstant(graph.body,
                  [&](const Tensor& tensor) { bytes += tensor.byte_size(); });
  return bytes;
}

TEST(ShardTest, EachKindOfLayerGivesTheWholeAnswer) {
  Random random(1);
  for (const auto& [design, ranks] :
       {std::pair(Design{{Mixer::kFused}}, 8),
        {Design{{Mixer::kAttention}, 6, 3, 40}, 2},
        {Design{{Mixer::kRecurrent}, 4, 2, 16}, 4},
        {Design{{Mixer::kLatent}, 4, 1, 16, 3}, 3}}) {
    const Graph graph = design.Build();
    const Sharding sharding = CheckedSharding(graph, ranks, random);
    EXPECT_LT(BytesOfConstants(sharding.graphs[0]),
              0.62 * BytesOfConstants(graph));
  }
}

TEST(ShardTest, ABlockTakesOneSumAndALoneProductAGather) {
  const Graph graph = Design{.layers = {Mixer::kFused}, .experts = 4}.Build();
  const Sharding sharding = Must(Shard(graph, {2}));
  EXPECT_THAT(Describe(sharding.splits),
              testing::UnorderedElementsAre(
                  "table 32/64", "table 32/64", "heads 64/128",
                  "experts 64/128", "projections 64/128", "outputs 66/131"));
  // The experts' weighted sum and the shared expert come before theirs.
  std::vector<std::string> sums;
  for (const Node& node : sharding.graphs[1].body.nodes) {
    if (node.Is<AllReduce>()) sums.push_back(node.types[0].ToString());
  }
  EXPECT_THAT(sums, ElementsAre("f32[b,n,64]", "f32[b,n,64]"));
}

TEST(ShardTest, KvHeadsAreCopiedAmongMoreRanks) {
  const Graph graph = Design{.heads = 8}.Build();
  for (const auto& [ranks, split_keys, queries, copies] :
       {std::tuple(2, false, 4, 1),
        {4, false, 2, 1},
        {8, false, 1, 1},
        {8, true, 4, 4}}) {
    const Sharding sharding = Must(Shard(
        graph,
        {.ranks = ranks, .keeps_state = true, .for_split_keys = split_keys}));
    EXPECT_EQ(sharding.copies, copies);
    for (const Graph& own : sharding.graphs) {
      for (const Node& node : own.body.nodes) {
        if (!node.Is<Attention>()) continue;
        EXPECT_EQ(node.types[0].shape[1], queries);
        EXPECT_EQ(own.body.type(node.operands[1]).shape[1], 1);
      }
      EXPECT_EQ(
          own.body.type(own.FindParameter("past_key_values.1.key")).ToString(),
          "f32[b,1,p,32]");
    }
  }
}

// Random ops between a first and a last product.
class RandomBlock {
 public:
  explicit RandomBlock(Random& random) : random_(random) {}

  Graph Build() {
    x_ = b_.Add(MatMul{}, {b_.Input("x", {DType::kF64, {rows_, 3}}),
                           Weights({3, random_.Pick({12, 24, 48})})});
    for (int64_t ops = random_.Int(1, 7); ops > 0; --ops) AddOp();
    const int64_t depth =
        DivideExactly(ElementCount(shape()), rows_).value_or(0).offset();
    const Value flat = b_.ReshapeTo(x_, {rows_, depth});
    return Must(
        b_.Finish({{"y", b_.Add(MatMul{}, {flat, Weights({depth, 2})})}}));
  }

 private:
  Shape shape() const { return b_.type(x_).shape; }
  Value Weights(const Extents& extents) {
    return b_.Add(Constant{random_.Values(DType::kF64, extents)});
  }

  void Regroup(int64_t axis) {
    Shape to = shape();
    const int64_t low = random_.Pick({2, 3, 4});
    if (const auto high = DivideExactly(to[axis], low); high && to.size() < 5) {
      to[axis] = low;
      to.insert(to.begin() + axis + random_.Int(0, 1), *high);
    } else if (axis > 0) {
      to[axis - 1] = to[axis - 1] * to[axis];
      to.erase(to.begin() + axis);
    }
    x_ = b_.ReshapeTo(x_, to);
  }

  void AlongFixedAxis(int64_t axis, int64_t extent) {
    const int64_t choice = random_.Int(0, 6);
    Extents one(shape().size() - axis, 1);
    one[0] = extent;
    if (choice == 0 && extent % 2 == 0) {
      const int64_t step = random_.Int(1, 2);
      const auto half = [&](int64_t start) {
        return b_.Add(Slice{axis, start, extent / 2, step}, {x_});
      };
      x_ = b_.Apply(Fn::kMul, {half(0), half(step == 1 ? extent / 2 : 1)});
    } else if (choice == 1) {
      x_ = b_.Add(Concat{axis}, {b_.Apply(Fn::kSin, {x_}), x_});
    } else if (choice == 2) {
      x_ = b_.Add(Reduce{Reduction::kSum, axis}, {x_});
    } else if (choice == 4) {
      Extents list(extent * random_.Int(1, 2));
      std::ranges::generate(list,
                            [&, i = 0]() mutable { return i++ % extent; });
      std::ranges::shuffle(list, random_.engine());
      const Tensor indices =
          Tensor::FromInts(DType::kI64, {std::ssize(list)}, list);
      x_ = b_.Add(Gather{axis}, {x_, b_.Add(Constant{indices})});
    } else if (choice == 3) {
      x_ = b_.Add(Slice{axis, extent - 1, extent, -1}, {x_});
    } else {
      x_ = b_.Apply(Fn::kAdd, {x_, Weights(one)});
    }
  }

  void AddOp() {
    Shape now = shape();
    const int64_t axis = random_.Int(0, std::ssize(now) - 1);
    const int64_t choice = random_.Int(0, 8);
    if (choice < 3) return Regroup(axis);
    if (choice == 3) {
      x_ = b_.MoveAxis(x_, axis, random_.Int(0, std::ssize(now) - 1));
    } else if (choice == 4) {
      x_ = b_.Add(Softmax{axis}, {x_});
    } else if (choice == 5 && now.size() < 5) {
      now.insert(now.begin() + axis + 1, 1);
      x_ = b_.ReshapeTo(x_, now);
      now[axis + 1] = random_.Int(2, 3);
      x_ = b_.Add(Broadcast{now}, {x_});
    } else if (now[axis].is_constant()) {
      AlongFixedAxis(axis, now[axis].offset());
    }
  }

  Random& random_;
  const Dim rows_ = Dim::Symbol("b");
  Builder b_;
  Value x_;
};

TEST(ShardTest, AnyOpsBetweenTwoProducts) {
  Random random(2);
  int blocks = 0;
  for (int round = 0; round < 400 && !HasFailure(); ++round) {
    const Graph graph = RandomBlock(random).Build();
    SCOPED_TRACE(Print(graph));
    blocks += std::ranges::any_of(
        CheckedSharding(graph, random.Pick({2, 3, 4, 8}), random).splits,
        &Split::sums);
  }
  EXPECT_GT(blocks, 150);
}

TEST(ShardTest, AConstantListPermutesWeightsAndRowsOnEachRank) {
  Random random(5);
  Builder b;
  const Value order =
      b.Add(Constant{Tensor::FromInts(DType::kI64, {6}, {0, 3, 1, 4, 2, 5})});
  const auto weights = [&](const Extents& shape) {
    return b.Add(Constant{random.Values(DType::kF32, shape)});
  };
  const Value inner =
      b.Add(MatMul{},
            {b.Input("x", {DType::kF32, {2, 8}}),
             b.Permute(b.Add(Gather{0}, {weights({6, 8}), order}), {1, 0})});
  const Graph graph =
      Must(b.Finish({{"y", b.Add(MatMul{}, {b.Add(Gather{1}, {inner, order}),
                                            weights({6, 8})})}}));
  EXPECT_THAT(Describe(CheckedSharding(graph, 3, random).splits),
              ElementsAre("projections 2/6"));
}

TEST(ShardTest, PackedWeightsAreCutBetweenGroupsAndPanels) {
  Random random(3);
  for (const auto& [group, ranks, share] :
       {std::tuple(32, 2, 192), {128, 2, 256}, {16, 8, 64}, {384, 4, 96}}) {
    Builder b;
    const auto product = [&](Value x, int64_t rows, int64_t depth,
                             int64_t span) {
      const Value weights =
          b.Add(Dequantize{.rows = rows,
                           .depth = depth,
                           .group = span,
                           .inputs = {GroupInput::kScales}},
                {b.Add(Constant{random.Values(
                     DType::kU8, {rows / 16, depth / 32, 4, 16, 4})}),
                 b.Add(Constant{random.Values(
                     DType::kF32, {rows / 16, depth / span, 16})})});
      return b.Add(MatMul{}, {x, b.Permute(weights, {1, 0})});
    };
    const Value inner = b.Apply(
        Fn::kSin, {product(b.Input("x", {DType::kF32, {2, 32}}), 384, 32, 32)});
    const Graph graph = Must(b.Finish({{"y", product(inner, 16, 384, group)}}));
    const Sharding sharding = CheckedSharding(graph, ranks, random);
    EXPECT_THAT(Describe(sharding.splits),
                ElementsAre(fmt::format("projections {}/384", share)));
    for (const Graph& own : sharding.graphs)
      EXPECT_THAT(own.body.nodes,
                  Each(testing::Property(&Node::Is<Slice>, false)));
  }
}

TEST(ShardTest, ARankReadsOnlyItsShare) {
  Random random(4);
  Tensor values = random.Values(DType::kF32, {64, 64});
  std::atomic<int64_t> read = 0;
  int made = 0;
  const Tensor in_file = Must(Tensor::Deferred(
      DType::kF32, {64, 64}, values.byte_size(),
      [&](int64_t offset, std::span<char> to) {
        read += values.bytes().copy(to.data(), to.size(), offset);
      }));
  const Tensor lazy = Tensor::Lazy(DType::kF32, {64, 64}, [&] {
    ++made;
    return values;
  });
  Builder b;
  Value x = b.Input("x", {DType::kF32, {1, 64}});
  for (const Tensor& weights : {in_file, lazy})
    x = b.Apply(Fn::kSin, {b.Add(MatMul{}, {x, b.Add(Constant{weights})})});
  const Sharding sharding =
      Must(Shard(Must(b.Finish({{"y", x}})), {4, {1, 3}}));
  EXPECT_EQ(read + made, 0);
  std::vector<double> firsts;
  for (const Graph& own : sharding.graphs) {
    ForEachConstant(own.body, [&](const Tensor& part) {
      firsts.push_back(part.GetDouble(0));
    });
  }
  EXPECT_THAT(firsts,
              ElementsAre(values.GetDouble(16), values.GetDouble(1024),
                          values.GetDouble(48), values.GetDouble(3072)));
  EXPECT_EQ(read, values.byte_size() / 2);
  EXPECT_EQ(made, 1);
  EXPECT_TRUE(lazy.is_unmade());
}

TEST(ShardTest, BadRequestsAreRefused) {
  const Graph graph = Design{}.Build();
  EXPECT_ERROR(Shard(graph, {1}), "among 2 to 256 ranks, not 1");
  EXPECT_ERROR(Shard(graph, {2, {2}}), "there is no rank 2 of 2");
  EXPECT_ERROR(Shard(Must(Shard(graph, {2})).graphs[0], {2}),
               "already that of one rank");
}

}  // namespace
}  // namespace graft::test

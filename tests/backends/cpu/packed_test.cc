// The kernels for packed weights, against the fp64 reference.
#include "graft/tests/backends/cpu/instruction_sets.h"
#include "graft/tests/support/packed_case.h"

namespace graft::test {
namespace {

class CpuPackedTest : public InstructionSetTest {
 protected:
  static Session Planned(const PackedCase& c, int64_t most_rows) {
    Session session = Must(Session::Create(
        c.graph, Must(OpenDevice("cpu")), {.bounds = {{"n", {0, most_rows}}}}));
    EXPECT_THAT(session.fusions(), testing::SizeIs(1));
    EXPECT_THAT(session.fusions().at(0).phases[0].kernel,
                testing::EndsWith("_product"));
    return session;
  }
};

TEST_P(CpuPackedTest, RandomProductsMatchTheReference) {
  for (int number = 0; number < 6 * kCodeFormats; ++number) {
    const PackedCase c = PackedCase::Make(number);
    Session session = Planned(c, 16);
    Random random(number);
    for (const int64_t rows : {random.Int(2, 16), int64_t{1}, int64_t{0}}) {
      const TensorMap inputs = c.Inputs(rows, random);
      TensorMap poisoned = inputs;
      poisoned.at("x") =
          Tensor::FromDoubles(c.dtype, inputs.at("x").shape(), {kNan});
      EXPECT_THAT(Must(session.Run(poisoned)).at("y").ToDoubles(),
                  testing::Each(testing::IsNan()));
      EXPECT_TRUE(Near(Must(session.Run(inputs)).at("y"),
                       Expected(c.graph, inputs, {{"n", rows}})[0],
                       c.Tolerance()))
          << "case " << number << " with " << rows << " rows";
    }
  }
}

// They pass the limits of a task and of a pass.
TEST_P(CpuPackedTest, ManyRowsGiveWhatEachDoesAlone) {
  constexpr int64_t kRows = 1100;
  for (int number = 0; number < kCodeFormats; ++number) {
    const PackedCase c = PackedCase::Make(number);
    Session session = Planned(c, kRows);
    Random random(number);
    const TensorMap inputs = c.Inputs(kRows, random);
    const std::vector<double> all =
        Must(session.Run(inputs)).at("y").ToDoubles();
    for (const int64_t row : {0, 263, 264, 511, 512, 1023, 1024, 1099}) {
      TensorMap one = c.Inputs(1, random);
      for (auto& [name, x] : one) {
        for (int64_t i = 0; i < x.size(); ++i)
          x.SetDouble(i, inputs.at(name).GetDouble(row * x.size() + i));
      }
      const Tensor alone = Must(session.Run(one)).at("y");
      const auto first = all.begin() + row * alone.size();
      EXPECT_TRUE(Near(alone, {alone.shape(), {first, first + alone.size()}},
                       c.Tolerance()))
          << "case " << number << ", row " << row;
    }
  }
}

GRAFT_ON_EVERY_INSTRUCTION_SET(CpuPackedTest);

}  // namespace
}  // namespace graft::test

// The graph builder of the C interface, and the sites that it hands back.
#include <cmath>
#include <nlohmann/json.hpp>

#include "graft/c_builder.h"
#include "graft/tests/support/c_tensors.h"

namespace graft::test {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;
using ::testing::UnorderedElementsAre;

class CBuilderTest : public ::testing::Test {
 protected:
  CBuilderTest() {
    const graft_bound n = {"n", 1, 64};
    EXPECT_EQ(graft_builder_create(&n, 1, &builder_), GRAFT_OK);
  }
  ~CBuilderTest() override {
    graft_sites_free(sites_);
    graft_builder_free(builder_);
  }

  graft_value Input(const char* name, const char* type) {
    graft_value value = -1;
    EXPECT_EQ(graft_builder_input(builder_, name, type, &value), GRAFT_OK);
    return value;
  }

  graft_value Add(const char* op, std::vector<graft_value> operands,
                  const char* attributes = nullptr) {
    graft_value value = -1;
    EXPECT_EQ(graft_builder_node(builder_, op, op, attributes, operands.data(),
                                 operands.size(), &value),
              GRAFT_OK)
        << graft_last_error();
    return value;
  }

  std::string TypeOf(graft_value value) const {
    char* text = nullptr;
    EXPECT_EQ(graft_builder_type(builder_, value, &text), GRAFT_OK);
    return std::unique_ptr<char, void (*)(char*)>(text, graft_string_free)
        .get();
  }

  // Causal attention of %x, [n,2], with itself. Its values are %v.
  graft_value Attend(graft_value x, graft_value v) {
    const graft_value places = Add("iota", {}, "{length=n}");
    const graft_value shown =
        Add("le", {places, Add("reshape", {places}, "{shape=[n,1]}")});
    const graft_value dots =
        Add("matmul", {x, Add("transpose", {x}, "{order=[1,0]}")});
    const graft_value hidden = Add("constant", {}, "{value=f32[] [-inf]}");
    weights_ =
        Add("softmax", {Add("select", {shown, dots, hidden})}, "{axis=1}");
    return Add("matmul", {weights_, v});
  }

  nlohmann::json Sites(const std::vector<graft_value>& held = {}) {
    const graft_options options = {sizeof(options), "cuda:sm_90"};
    graft_sites_free(sites_);
    EXPECT_EQ(graft_builder_sites(builder_, &options, held.data(), held.size(),
                                  &sites_),
              GRAFT_OK);
    return nlohmann::json::parse(graft_sites_json(sites_));
  }

  // Frees the model, which has one input and one output.
  static std::vector<double> RunOn(graft_model* model, Tensor input) {
    const graft_options options = {sizeof(options), "cpu"};
    graft_session* session = nullptr;
    EXPECT_EQ(graft_session_create(model, &options, &session), GRAFT_OK);
    TensorRef view =
        TensorRef::Dense(input.mutable_data(), input.dtype(), input.shape());
    const DLTensor given = AsDlpack(view);
    const char* in = graft_model_input_name(model, 0);
    const char* out = graft_model_output_name(model, 0);
    DLManagedTensorVersioned* result = nullptr;
    EXPECT_EQ(graft_session_run(session, &in, &given, 1, &out, &result, 1),
              GRAFT_OK);
    graft_session_free(session);
    graft_model_free(model);
    if (result == nullptr) return {};
    const auto* first = static_cast<const float*>(result->dl_tensor.data);
    std::vector<double> elements(first, first + input.size());
    result->deleter(result);
    return elements;
  }

  graft_builder* builder_ = nullptr;
  graft_sites* sites_ = nullptr;
  graft_value weights_ = -1;
};

TEST_F(CBuilderTest, BuildsAModelThatKeepsItsConstantsUntilItIsFreed) {
  std::vector<float> gains(100, 3);
  TensorRef view = TensorRef::Dense(gains.data(), DType::kF32, {100});
  int deletions = 0;
  DLManagedTensorVersioned lent = {
      .version = {1, 0},
      .manager_ctx = &deletions,
      .deleter = [](auto* self) { ++*static_cast<int*>(self->manager_ctx); },
      .dl_tensor = AsDlpack(view)};
  graft_value constant = -1;
  ASSERT_EQ(graft_builder_constant(builder_, "gains", &lent, &constant),
            GRAFT_OK);
  const graft_value part = Add("slice", {constant}, "{axis=0, length=n}");
  const graft_value y = Add("mul", {Input("x", "f32[n]"), part});
  EXPECT_EQ(TypeOf(Add("concat", {y, y, constant})), "f32[2*n + 100]");
  ASSERT_EQ(graft_builder_output(builder_, "y", y), GRAFT_OK);
  graft_model* model = nullptr;
  ASSERT_EQ(graft_builder_model(builder_, &model), GRAFT_OK);
  graft_builder_free(std::exchange(builder_, nullptr));
  EXPECT_EQ(deletions, 0);
  EXPECT_THAT(RunOn(model, Tensor::FromDoubles(DType::kF32, {2}, {1, -2})),
              ElementsAre(3, -6));
  EXPECT_EQ(deletions, 1);
}

TEST_F(CBuilderTest, RefusesWhatIsWrongAndGoesOn) {
  const graft_value x = Input("x", "f32[n,2]");
  graft_value y = -1;
  const auto node = [&](const char* op, const char* attributes,
                        graft_value operand) {
    return graft_builder_node(builder_, "mine", op, attributes, &operand, 1,
                              &y);
  };
  constexpr graft_status kBad = GRAFT_INVALID_ARGUMENT;
  EXPECT_C_ERROR(node("sofmax", "", x), kBad, "unknown op \"sofmax\"");
  EXPECT_C_ERROR(node("softmax", "{axes=1}", x), kBad, "unknown attribute");
  EXPECT_C_ERROR(node("softmax", "axis=1", x), kBad, "attributes:1:1");
  EXPECT_C_ERROR(node("softmax", "{axis=2}", x), kBad,
                 "%mine = softmax: axis 2 is outside rank 2");
  EXPECT_C_ERROR(node("branch", "", x), kBad, "%mine = branch");
  for (const graft_value stranger : {x + 1, graft_value{-1}, INT64_MAX})
    EXPECT_C_ERROR(node("exp", "", stranger), kBad, "no value of this builder");
  EXPECT_C_ERROR(graft_builder_input(builder_, "x", "f32[]", &y), kBad,
                 "two inputs are named");
  EXPECT_C_ERROR(graft_builder_input(builder_, "z", "f33[]", &y), kBad,
                 "expected one of");
  EXPECT_C_ERROR(graft_builder_constant(builder_, "c", nullptr, &y), kBad,
                 "tensor is null");
  const graft_value pair = Add("opaque", {x}, "{types=[i32[n],bool[]]}");
  EXPECT_EQ(TypeOf(pair + 1), "bool[]");
  ASSERT_EQ(graft_builder_output(builder_, "y", pair), GRAFT_OK);
  EXPECT_C_ERROR(graft_builder_output(builder_, "y", x), kBad, "two outputs");
}

TEST_F(CBuilderTest, GivesASiteBackWithAnArmThatRuns) {
  const graft_value x = Input("x", "f32[n,2]");
  Add("exp", {x});  // A dead node shifts no value's number.
  const graft_value y = Attend(x, x);
  const graft_value after = Add("opaque", {y}, "{types=[f32[n]]}");
  ASSERT_EQ(graft_builder_output(builder_, "y", after), GRAFT_OK);
  const nlohmann::json sites = Sites();
  ASSERT_EQ(sites.size(), 1);
  const nlohmann::json& site = sites[0];
  EXPECT_EQ(site["admitted"], true);
  EXPECT_EQ(site["backward"]["admitted"], true);
  EXPECT_THAT(site["description"].get<std::string>(), HasSubstr("causal"));
  EXPECT_THAT(site["operands"], ElementsAre(x));
  EXPECT_THAT(site["results"], ElementsAre(y));
  EXPECT_THAT(site["interior"], ::testing::Contains(weights_));

  graft_model* arm = nullptr;
  ASSERT_EQ(graft_sites_model(sites_, 0, &arm), GRAFT_OK);
  const double own = std::exp(4) / (1 + std::exp(4));
  EXPECT_THAT(
      RunOn(arm, Tensor::FromDoubles(DType::kF32, {2, 2}, {1, 0, 0, 2})),
      Pointwise(DoubleNear(1e-6), {1.0, 0.0, 1 - own, 2 * own}));
  EXPECT_C_ERROR(graft_sites_model(sites_, 1, &arm), GRAFT_OUT_OF_RANGE,
                 "no site 1");
}

TEST_F(CBuilderTest, GrowsASiteToTheValuesThatTheCallerHas) {
  const graft_value x = Input("x", "f32[n,2]");
  const graft_value z = Input("z", "f32[n,2]");
  const graft_value mine = Add("opaque", {z}, "{types=[f32[n,2]]}");
  const graft_value y = Add("tanh", {Attend(x, Add("sin", {mine}))});
  ASSERT_EQ(graft_builder_output(builder_, "y", y), GRAFT_OK);
  nlohmann::json site = Sites({x, z, mine, y})[0];
  EXPECT_THAT(site["operands"], UnorderedElementsAre(x, mine));
  EXPECT_THAT(site["results"], ElementsAre(y));

  site = Sites({x, z, y})[0];
  EXPECT_EQ(site["admitted"], false);
  EXPECT_THAT(site["reason"].get<std::string>(), HasSubstr("taken apart"));
}

TEST_F(CBuilderTest, SaysWhyACandidateIsNoSite) {
  const graft_value x = Input("x", "f32[n,2]");
  const graft_value dots = Add("matmul", {x, Input("k", "f32[2,n]")});
  const graft_value y = Add("matmul", {Add("softmax", {dots}, "{axis=0}"), x});
  ASSERT_EQ(graft_builder_output(builder_, "y", y), GRAFT_OK);
  EXPECT_EQ(Sites()[0]["code"], "softmax_axis");
  graft_model* arm = nullptr;
  EXPECT_C_ERROR(graft_sites_model(sites_, 0, &arm), GRAFT_INVALID_ARGUMENT,
                 "has no arm 1");
}

}  // namespace
}  // namespace graft::test

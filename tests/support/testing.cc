#include "graft/tests/support/testing.h"

#include <absl/strings/str_replace.h>

#include <cstdlib>

#include "graft/ir/support/file.h"
#include "graft/ir/text.h"

namespace graft::test {

std::string Replaced(std::string text, std::string_view from,
                     std::string_view to) {
  EXPECT_GT(absl::StrReplaceAll({{std::string(from), std::string(to)}}, &text),
            0)
      << from;
  return text;
}

std::filesystem::path Example(const std::string& name) {
  const std::filesystem::path near = std::filesystem::path("examples") / name;
  return std::filesystem::exists(near)
             ? near
             : std::filesystem::path(GRAFT_EXAMPLES) / name;
}

Graph ParseGraph(std::string_view text) { return Must(Parse(text)); }

testing::AssertionResult PrintsInOrder(const Graph& graph,
                                       const std::vector<std::string>& pieces) {
  const std::string text = Print(graph);
  size_t position = 0;
  for (const std::string& piece : pieces) {
    position = text.find(piece, position);
    if (position == std::string::npos)
      return testing::AssertionFailure()
             << "no `" << piece << "` in its place in\n"
             << text;
    position += piece.size();
  }
  return testing::AssertionSuccess();
}

Tensor Random::Values(DType dtype, Extents shape, double spread) {
  Tensor tensor(dtype, std::move(shape));
  std::normal_distribution<double> normal(0, spread);
  for (int64_t i = 0; i < tensor.size(); ++i) {
    if (IsFloat(dtype)) {
      tensor.SetDouble(i, normal(engine_));
    } else {
      tensor.SetInt(i, dtype == DType::kBool ? Int(0, 3) : Int(-9, 9));
    }
  }
  return tensor;
}

TensorMap Random::InputsFor(const Graph& graph, const SymbolValues& sizes) {
  TensorMap inputs;
  for (const Value parameter : graph.body.parameters()) {
    const Type& type = graph.body.type(parameter);
    Extents shape;
    for (const Dim& extent : type.shape)
      shape.push_back(extent.Evaluate(sizes).value_or(0));
    inputs[graph.body.node(parameter).name] = Values(type.dtype, shape);
  }
  return inputs;
}

std::vector<reference::Array> Expected(const Graph& graph,
                                       const TensorMap& inputs,
                                       const SymbolValues& sizes) {
  std::vector<reference::Array> arrays;
  for (const Value parameter : graph.body.parameters()) {
    arrays.push_back(
        reference::Array::From(inputs.at(graph.body.node(parameter).name)));
  }
  return Must(reference::Evaluate(graph.body, arrays, sizes));
}

testing::AssertionResult Near(const Tensor& output,
                              const reference::Array& expected,
                              double tolerance) {
  const reference::Error error = reference::Compare(output, expected);
  if (error.max <= tolerance && error.relative <= tolerance)
    return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "errors " << error.max << " and " << error.relative << " against "
         << tolerance << "\n got " << testing::PrintToString(output)
         << "\nwant " << testing::PrintToString(expected.values);
}

TemporaryFolder::TemporaryFolder() {
  std::string name =
      std::filesystem::temp_directory_path() / "graft test é XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw std::runtime_error("cannot make " + name);
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TemporaryFolder::Write(const std::string& name,
                                             std::string_view bytes) const {
  Must(WriteFileAtomically(path_ / name, {&bytes, 1}));
  return path_ / name;
}

std::vector<std::filesystem::path> TemporaryFolder::Files() const {
  return {std::filesystem::directory_iterator(path_),
          std::filesystem::directory_iterator()};
}

}  // namespace graft::test

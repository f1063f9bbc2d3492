// Helpers for every test. They need only the IR and the fp64 reference.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <random>
#include <string>
#include <string_view>

#include "graft/backends/reference/reference.h"
#include "graft/ir/support/status.h"

#define ASSERT_OK(expression) \
  ASSERT_EQ(::graft::test::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) \
  EXPECT_EQ(::graft::test::StatusOf(expression), absl::OkStatus())
#define EXPECT_ERROR(expression, text)                               \
  EXPECT_THAT(::graft::Message(::graft::test::StatusOf(expression)), \
              ::testing::HasSubstr(text))

namespace graft {

inline void PrintTo(const Dim& dim, std::ostream* out) {
  *out << dim.ToString();
}
inline void PrintTo(const Type& type, std::ostream* out) {
  *out << type.ToString();
}
inline void PrintTo(const Tensor& tensor, std::ostream* out) {
  *out << tensor.type().ToString()
       << testing::PrintToString(tensor.ToDoubles());
}

namespace test {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The value; an error ends the test with its message.
template <class T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

inline void Must(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

// `text` with each `from` replaced, of which there must be one.
std::string Replaced(std::string text, std::string_view from,
                     std::string_view to);

// A file under examples/, in the working directory if there is one there.
std::filesystem::path Example(const std::string& name);

Graph ParseGraph(std::string_view text);

// Whether the printed graph has these pieces, in this order.
testing::AssertionResult PrintsInOrder(const Graph& graph,
                                       const std::vector<std::string>& pieces);

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  int64_t Int(int64_t min, int64_t max) {
    return min + static_cast<int64_t>(engine_() %
                                      static_cast<uint64_t>(max - min + 1));
  }
  bool OneIn(int64_t count) { return Int(1, count) == 1; }
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Int(0, std::ssize(choices) - 1)];
  }

  // Normal floats, integers from -9 to 9, or booleans that are mostly true.
  Tensor Values(DType dtype, Extents shape, double spread = 1);
  TensorMap InputsFor(const Graph& graph, const SymbolValues& sizes = {});

  std::mt19937_64& engine() { return engine_; }

 private:
  std::mt19937_64 engine_;
};

// The graph's outputs by the fp64 reference, in their order.
std::vector<reference::Array> Expected(const Graph& graph,
                                       const TensorMap& inputs,
                                       const SymbolValues& sizes = {});

// Both errors are within `tolerance`.
testing::AssertionResult Near(const Tensor& output,
                              const reference::Array& expected,
                              double tolerance);

class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path Write(const std::string& name,
                              std::string_view bytes) const;
  std::vector<std::filesystem::path> Files() const;

 private:
  std::filesystem::path path_;
};

}  // namespace test
}  // namespace graft

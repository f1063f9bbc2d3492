// Control ops: those that the host decides, between launches.
//
// They give symbols their values. Where such an op meets a size and the number
// that it turned out to be, a lone symbol without a value takes that number.
// Any other size must equal it.
#pragma once

#include <absl/status/statusor.h>

#include <string_view>
#include <vector>

#include "graft/ir/attribute.h"
#include "graft/ir/tensor.h"

namespace graft {

// A session gives this symbol another value in each run, and in each iteration
// of a loop, so that random numbers can be drawn from it.
inline constexpr const char* kDrawSymbol = "graft.draw";
// This one has the session's seed.
inline constexpr const char* kSeedSymbol = "graft.seed";

// `size` is the value of an integer scalar. So is the result, an i64.
struct Measure {
  static constexpr std::string_view kName = "measure";
  static constexpr int kArity = 1;
  Dim size;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"size", &Measure::size}};
  }
  absl::StatusOr<Type> Infer(OperandTypes operands) const;
};

// if(condition, ...) runs its first region if the condition holds, and else its
// second. Both take the other operands.
//
// Across the edge of a region, here and in a loop, element types and ranks
// agree, and extents meet at run time.
struct If {
  static constexpr std::string_view kName = "if";
  static constexpr int kArity = kVariadic;
  std::vector<Type> types;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"types", &If::types}};
  }
};

// loop(count, condition, carried..., ...) runs its region up to `count` times,
// while the condition holds. The region takes the operands after the condition,
// and gives the next condition, the next carried values, and pieces. The loop
// gives the last carried values, then each piece's iterations joined on axis 0.
// A symbol that takes its value in the region does so anew in each iteration.
struct Loop {
  static constexpr std::string_view kName = "loop";
  static constexpr int kArity = kVariadic;
  static constexpr int kFirstCarried = 2;  // Among the operands.
  Dim index;                               // Counts the iterations from 0.
  int64_t carried = 0;
  std::vector<Type> types;

  static constexpr auto Attributes() {
    return std::tuple{Attribute{"index", &Loop::index},
                      Attribute{"carried", &Loop::carried},
                      Attribute{"types", &Loop::types}};
  }
};

// Lets a size meet its number, by the rule above. A symbol stays in its range.
absl::Status BindSize(const Dim& size, int64_t value,
                      const SymbolRanges& ranges, SymbolValues& sizes);

// Likewise for the extents of several tensors, lone symbols first.
absl::Status BindShapes(std::span<const Type> types,
                        std::span<const Extents> shapes,
                        const SymbolRanges& ranges, SymbolValues& sizes);

}  // namespace graft

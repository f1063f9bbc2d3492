// A dense direct call on random data, with its answer in fp64.
#pragma once

#include "graft/runtime/dense_attention.h"
#include "graft/tests/support/varlen_case.h"

namespace graft::test {

struct DenseCase {
  // The shapes are those of the queries and of the keys. The output is
  // poisoned.
  DenseCase(DeviceTensors& memory, Random& random, const Extents& rows,
            const Extents& cache, const Attention& options = {.scale = 0.2}) {
    const std::array operands = {random.Values(DType::kBF16, rows),
                                 random.Values(DType::kBF16, cache),
                                 random.Values(DType::kBF16, cache)};
    arguments = {.query = memory.Put(operands[0]),
                 .key = memory.Put(operands[1]),
                 .value = memory.Put(operands[2]),
                 .output = memory.Poisoned(DType::kBF16, rows),
                 .options = options};
    using reference::Array;
    expected = Must(reference::Attend(
        options, std::array{Array::From(operands[0]), Array::From(operands[1]),
                            Array::From(operands[2])}));
  }

  testing::AssertionResult IsRight(DeviceTensors& memory) const {
    return Near(memory.Get(arguments.output), expected,
                reference::Tolerance(DType::kBF16));
  }

  FlashArguments arguments;
  reference::Array expected;
};

}  // namespace graft::test

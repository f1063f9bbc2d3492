// The arguments that decoders and engines share.
#pragma once

#include <vector>

#include "graft/runtime/c/arguments.h"
#include "graft/runtime/decoder.h"

namespace graft::c {

absl::StatusOr<GenerativeModel> ReadGenerativeModel(const graft_model* model);
// `dtype` may be null.
absl::StatusOr<GenerativeModel> OpenGenerativeModel(const char* path,
                                                    const DLDataType* dtype);

template <class T>
absl::StatusOr<std::vector<T>> ReadList(const char* name, const T* items,
                                        size_t count) {
  if (count > kMaxSymbolValue)
    return OutOfRange("{}: {} are above the limit of {}", name, count,
                      kMaxSymbolValue);
  if (count > 0) GRAFT_RETURN_IF_ERROR(NotNull({{name, items}}));
  return std::vector<T>(items, items + count);
}

// Of graft_generate_options or graft_request_options.
template <class Struct>
Sampling SamplingOf(const Struct& given) {
  Sampling sampling{.temperature = given.temperature,
                    .top_k = given.top_k,
                    .top_p = given.top_p == 0 ? 1 : given.top_p,
                    .seed = given.seed};
  if (given.min_p != 0) sampling.min_p = given.min_p < 0 ? 0 : given.min_p;
  if (given.repetition_penalty != 0)
    sampling.repetition_penalty = given.repetition_penalty;
  return sampling;
}

}  // namespace graft::c

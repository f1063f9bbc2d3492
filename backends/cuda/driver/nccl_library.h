// The few functions of NCCL that Graft calls. Their binary interface has been
// the same since 2.10, so building needs no header of its.
#pragma once

#include <absl/status/statusor.h>

#include <array>
#include <string>

namespace graft::cuda {

struct NcclApi {
  struct Id {
    std::array<char, 128> bytes;
  };
  enum Type : int {  // NOLINT(performance-enum-size)
    kU8 = 1,
    kI32 = 2,
    kI64 = 4,
    kF16 = 6,
    kF32 = 7,
    kF64 = 8,
    kBF16 = 9,
  };
  static constexpr int kSum = 0;

  int (*get_unique_id)(Id*) = nullptr;
  int (*init_rank)(void** comm, int ranks, Id, int rank) = nullptr;
  int (*abort)(void* comm) = nullptr;
  int (*all_reduce)(const void* from, void* to, size_t count, Type, int op,
                    void* comm, void* stream) = nullptr;
  int (*all_gather)(const void* from, void* to, size_t count, Type, void* comm,
                    void* stream) = nullptr;
  const char* (*error_string)(int) = nullptr;
  int version = 0;  // As 23001 for 2.30.1.

  absl::Status Check(int result, const char* call) const;
};

// Loads it on first use.
const absl::StatusOr<NcclApi>& LoadNccl();
// As "2.30.1".
absl::StatusOr<std::string> NcclVersion();

}  // namespace graft::cuda

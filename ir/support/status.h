// Formatted statuses, and macros that pass a failure on to the caller.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <spdlog/fmt/fmt.h>

#include <string>
#include <string_view>
#include <utility>

namespace graft {

template <class... Args>
absl::Status InvalidArgument(fmt::format_string<Args...> text, Args&&... args) {
  return absl::InvalidArgumentError(
      fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
absl::Status OutOfRange(fmt::format_string<Args...> text, Args&&... args) {
  return absl::OutOfRangeError(fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
absl::Status Unimplemented(fmt::format_string<Args...> text, Args&&... args) {
  return absl::UnimplementedError(
      fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
absl::Status Unavailable(fmt::format_string<Args...> text, Args&&... args) {
  return absl::UnavailableError(fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
absl::Status ResourceExhausted(fmt::format_string<Args...> text,
                               Args&&... args) {
  return absl::ResourceExhaustedError(
      fmt::format(text, std::forward<Args>(args)...));
}

template <class... Args>
absl::Status Internal(fmt::format_string<Args...> text, Args&&... args) {
  return absl::InternalError(fmt::format(text, std::forward<Args>(args)...));
}

inline std::string Message(const absl::Status& status) {
  return std::string(status.message());
}

// Puts `where: ` before the message of a failure.
inline absl::Status In(std::string_view where, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), fmt::format("{}: {}", where, Message(status))};
}

template <class T>
absl::StatusOr<T> In(std::string_view where, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return In(where, result.status());
}

}  // namespace graft

#define GRAFT_RETURN_IF_ERROR(expression)                               \
  do {                                                                  \
    if (absl::Status graft_status = (expression); !graft_status.ok()) { \
      return graft_status;                                              \
    }                                                                   \
  } while (false)

#define GRAFT_JOIN_TOKENS(a, b) a##b
#define GRAFT_JOIN(a, b) GRAFT_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define GRAFT_ASSIGN_OR_RETURN(target, ...)                 \
  auto GRAFT_JOIN(graft_result_, __LINE__) = (__VA_ARGS__); \
  if (!GRAFT_JOIN(graft_result_, __LINE__).ok()) {          \
    return GRAFT_JOIN(graft_result_, __LINE__).status();    \
  }                                                         \
  target = *std::move(GRAFT_JOIN(graft_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

#include "graft/runtime/c/errors.h"

#include <new>
#include <stdexcept>
#include <string>

namespace graft::c {
namespace {

struct ThreadError {
  std::string message;
  const char* text = "";
};

ThreadError& LastError() {
  thread_local ThreadError error;
  return error;
}

graft_status Fail(graft_status code, absl::string_view message) noexcept {
  ThreadError& error = LastError();
  try {
    error.text = error.message.assign(message.data(), message.size()).c_str();
  } catch (...) {
    error.text = "out of memory for the message";
  }
  return code;
}

graft_status CodeOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kFailedPrecondition:
      return GRAFT_INVALID_ARGUMENT;
    case absl::StatusCode::kNotFound:
      return GRAFT_NOT_FOUND;
    case absl::StatusCode::kOutOfRange:
      return GRAFT_OUT_OF_RANGE;
    case absl::StatusCode::kUnimplemented:
      return GRAFT_UNSUPPORTED;
    case absl::StatusCode::kUnavailable:
      return GRAFT_UNAVAILABLE;
    case absl::StatusCode::kResourceExhausted:
      return GRAFT_OUT_OF_MEMORY;
    default:
      return GRAFT_FAILED;
  }
}

}  // namespace

graft_status Guard(absl::FunctionRef<absl::Status()> call) noexcept {
  try {
    const absl::Status status = call();
    return status.ok() ? GRAFT_OK
                       : Fail(CodeOf(status.code()), status.message());
  } catch (const std::bad_alloc&) {
    return Fail(GRAFT_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return Fail(GRAFT_FAILED, error.what());
  } catch (...) {
    return Fail(GRAFT_FAILED, "an exception of an unknown type");
  }
}

}  // namespace graft::c

const char* graft_last_error(void) { return graft::c::LastError().text; }

const char* graft_version(void) { return GRAFT_VERSION; }

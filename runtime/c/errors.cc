#include "graft/runtime/c/errors.h"

#include <new>
#include <stdexcept>
#include <string>

#include "graft/ir/support/interrupt.h"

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

struct InterruptHandler {
  int (*function)(void*) = nullptr;
  void* context = nullptr;
  bool running = false;
};

InterruptHandler& ThreadHandler() {
  thread_local InterruptHandler handler;
  return handler;
}

absl::Status Interruptibly(absl::FunctionRef<absl::Status()> call) {
  InterruptHandler& handler = ThreadHandler();
  // The suspended call is using this thread's scratch memory.
  if (handler.running)
    return absl::FailedPreconditionError(
        "a handler that has interrupted a call of Graft cannot make another");
  if (handler.function == nullptr) return call();
  Interrupt interrupt([&handler] {
    if (handler.function == nullptr) return false;
    handler.running = true;
    const bool wanted = handler.function(handler.context) != 0;
    handler.running = false;
    return wanted;
  });
  const InterruptScope scope(&interrupt);
  return CatchInterrupt(call);
}

}  // namespace

graft_status CodeOf(absl::StatusCode code) {
  switch (code) {
    case absl::StatusCode::kOk:
      return GRAFT_OK;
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
    case absl::StatusCode::kCancelled:
      return GRAFT_INTERRUPTED;
    default:
      return GRAFT_FAILED;
  }
}

graft_status Guard(absl::FunctionRef<absl::Status()> call) noexcept {
  try {
    const absl::Status status = Interruptibly(call);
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

void graft_set_interrupt_handler(int (*handler)(void*), void* context) {
  graft::c::ThreadHandler().function = handler;
  graft::c::ThreadHandler().context = context;
}

const char* graft_version(void) { return GRAFT_VERSION; }

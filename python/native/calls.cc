// Calls into the library and back: the GIL, errors, signals and exit.
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "native.h"

namespace graft::python {
namespace {

// A call that is stuck, as on a file that never answers, must not prevent exit.
constexpr std::chrono::seconds kPatienceAtExit(30);

struct Activity {
  std::atomic<int> threads = 0;  // Those that are running the library's code.
  std::atomic<bool> exiting = false;
};

Activity& ProcessActivity() {
  static Activity activity;
  return activity;
}

// Before 3.14, Python ends a thread that wants the GIL during exit by unwinding
// its stack, which aborts in C++. The thread sleeps instead, as from 3.14 on.
template <class Work>
void SleepIfEnded(Work work) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      while (armed) pause();  // NOLINT(bugprone-infinite-loop)
    }
  } trap;
  work();
  trap.armed = false;
}

// It runs after the interpreter has ended and before the static destructors,
// which would take libraries away from under a working thread.
void EndCalls() {
  Activity& activity = ProcessActivity();
  activity.exiting = true;
  const auto deadline = std::chrono::steady_clock::now() + kPatienceAtExit;
  while (activity.threads > 0 && std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

int WantsInterrupt(void* /*context*/) {
  if (ProcessActivity().exiting) return 1;
  // Only the main thread runs signal handlers, so no other waits for the GIL.
  if (syscall(SYS_gettid) != getpid()) return 0;
  return Detached::Attached([] {
    return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0 ? 1 : 0;
  });
}

}  // namespace

Detached::Detached() : outer_(Innermost()) {
  Listen(this);
  Detach();
}

Detached::~Detached() {
  Attach();
  Listen(outer_);
}

void Detached::WatchForExit() {
  Py_AtExit(EndCalls);
  pthread_atfork(nullptr, nullptr, [] { ProcessActivity().threads = 0; });
}

Detached*& Detached::Innermost() {
  thread_local Detached* innermost = nullptr;
  return innermost;
}

void Detached::Listen(Detached* call) {
  Innermost() = call;
  graft_set_interrupt_handler(call != nullptr ? WantsInterrupt : nullptr,
                              nullptr);
}

void Detached::Detach() {
  ++ProcessActivity().threads;
  state_ = PyEval_SaveThread();
}

void Detached::Attach() {
  --ProcessActivity().threads;
  SleepIfEnded([&] { PyEval_RestoreThread(state_); });
}

nb::object CallPython(nb::handle function, const nb::tuple& arguments) {
  PyObject* result = nullptr;
  SleepIfEnded(
      [&] { result = PyObject_CallObject(function.ptr(), arguments.ptr()); });
  return nb::steal(result);
}

void Check(graft_status status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status != GRAFT_OK) Raise(graft_last_error(), status);
}

void Raise(const char* message, graft_status status) {
  // As bytes: a message may quote a name that is not UTF-8.
  const nb::object error =
      CallPython(nb::module_::import_("graft._errors").attr("from_status"),
                 nb::make_tuple(static_cast<int>(status), nb::bytes(message)));
  if (error.is_valid()) PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace graft::python

// How a failure crosses the library's boundary.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "graft/c_api.h"

namespace graft::c {

graft_status CodeOf(absl::StatusCode code);

// The code of what `call` returns or throws. A failure's message becomes the
// thread's last error. The thread's interrupt handler can end the call.
graft_status Guard(absl::FunctionRef<absl::Status()> call) noexcept;

}  // namespace graft::c

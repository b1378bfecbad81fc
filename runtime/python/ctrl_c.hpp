#pragma once

namespace jitccl::python {

/// Python only notes a Ctrl-C, and raises once the main thread runs Python again. This makes it end
/// long waits too, on the host and in kernels, unless the program handles SIGINT itself. Any
/// `signal.signal` undoes that, so it is called before every call. It needs the GIL.
void end_waits_on_ctrl_c();

}  // namespace jitccl::python

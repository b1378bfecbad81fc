#pragma once

#include <nanobind/nanobind.h>

namespace jitccl::python {

/// Whether a call's arguments are only scalars, callbacks and PyTorch's plain tensors, whose
/// storage holds their values, with no tracer or forward-mode derivative under way. If not,
/// _admission.py looks closer. This part is in C++ because every call pays for it. `torch` is the
/// module, or None.
bool are_ordinary(nanobind::handle torch, const nanobind::tuple& args,
                  const nanobind::dict& kwargs);

}  // namespace jitccl::python

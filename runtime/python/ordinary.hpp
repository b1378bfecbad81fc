#pragma once

#include <nanobind/nanobind.h>

#include "runtime/python/core.hpp"

namespace jitccl::python {

/// Whether a call's arguments are only scalars, callbacks and PyTorch's plain tensors, whose
/// storage holds their values, with no tracer or forward-mode derivative under way. If not,
/// _admission.py looks closer. This part is in C++ because every call pays for it. `torch` is the
/// module, or None.
bool are_ordinary(nanobind::handle torch, const nanobind::tuple& args,
                  const nanobind::dict& kwargs);

/// `Communicator.all_reduce` without its Python, as a model makes that call most often. It returns
/// the output. It does nothing, and returns None, unless the call is eager, has plain tensors that
/// need no gradient, and has no keyword but `out` and `op`.
nanobind::object all_reduce_if_plain(const Core& core, nanobind::handle torch,
                                     const nanobind::tuple& args, const nanobind::dict& kwargs);

}  // namespace jitccl::python

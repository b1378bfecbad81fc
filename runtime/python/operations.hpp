#pragma once

#include <nanobind/nanobind.h>

#include "runtime/python/core.hpp"

namespace jitccl::python {

/// How many of this thread's calls the library has counted. A call adds itself once its arguments
/// have passed the checks here. Python has any other call that fails counted afterwards.
inline thread_local std::size_t counted_calls = 0;

void define_operations(nanobind::class_<Core>& core);

}  // namespace jitccl::python

#pragma once

#include <jitccl/communicator.hpp>

#include "runtime/base/environment.hpp"

namespace jitccl {

/// The environment's settings, overridden by what `options` sets.
Settings settings_for(const Options& options);

}  // namespace jitccl

#pragma once

#include <jitccl/trace.hpp>

#include "runtime/engine/engine.hpp"

namespace jitccl::timeline {

/// Collective: gathers what the ranks have recorded, and writes it.
TraceSummary write_trace(Engine& engine, const std::string& path);

}  // namespace jitccl::timeline

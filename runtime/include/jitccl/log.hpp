#pragma once

#include <functional>
#include <string_view>

namespace jitccl {

enum class LogLevel { off, warning, info, debug };

using LogHandler = std::function<void(LogLevel level, std::string_view message)>;

/// Sends messages up to `level` to `handler`, which may be called from any thread. Without a
/// handler, warnings go to standard error, and JITCCL_LOG sets another level.
void set_log_handler(LogHandler handler, LogLevel level = LogLevel::warning);

}  // namespace jitccl

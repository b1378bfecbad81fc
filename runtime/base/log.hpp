#pragma once

#include <exception>
#include <jitccl/log.hpp>
#include <string_view>

namespace jitccl {

/// Passes a message to the handler, or to standard error if that was asked for. Never throws.
void log(LogLevel level, std::string_view message) noexcept;

/// Runs a step of cleaning up, whose failure is only logged: the steps after it must still run.
template <class Step>
void attempt(const Step& step) noexcept {
  try {
    step();
  } catch (const std::exception& error) {
    log(LogLevel::info, error.what());
  }
}

/// What JITCCL_LOG asks for: while no handler is set, messages up to `level` are printed.
void log_to_stderr_unless_handled(LogLevel level);

/// "warning", "info" and so on.
std::string_view name(LogLevel level);

}  // namespace jitccl

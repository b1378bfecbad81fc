#include "runtime/base/log.hpp"

#include <fmt/core.h>

#include <array>
#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>

namespace jitccl {
namespace {

struct Route {
  std::shared_ptr<const LogHandler> handler;
  LogLevel handler_level = LogLevel::off;
  LogLevel stderr_level = LogLevel::warning;
};

struct State {
  std::mutex mutex;
  Route route;
};

State& state() {
  // Never destroyed: a communicator with static lifetime may log while the program ends.
  static auto* const instance = new State;
  return *instance;
}

Route current_route() {
  const std::scoped_lock lock(state().mutex);
  return state().route;
}

}  // namespace

std::string_view name(LogLevel level) {
  constexpr std::array<std::string_view, 4> kNames{"off", "warning", "info", "debug"};
  return kNames.at(static_cast<std::size_t>(level));
}

void set_log_handler(LogHandler handler, LogLevel level) {
  auto replacement = handler ? std::make_shared<const LogHandler>(std::move(handler)) : nullptr;
  const std::scoped_lock lock(state().mutex);
  // A swap, so that the old handler is destroyed after the lock is released.
  state().route.handler.swap(replacement);
  state().route.handler_level = level;
}

void log_to_stderr_unless_handled(LogLevel level) {
  const std::scoped_lock lock(state().mutex);
  state().route.stderr_level = level;
}

void log(LogLevel level, std::string_view message) noexcept {
  try {
    // A copy, so that a handler may call back into the library.
    const Route route = current_route();
    if (route.handler) {
      if (level <= route.handler_level) (*route.handler)(level, message);
    } else if (level <= route.stderr_level) {
      fmt::print(stderr, "jitccl: {}: {}\n", name(level), message);
    }
  } catch (...) {
    // Ignore it: a lost message must not fail the caller's work.
  }
}

}  // namespace jitccl

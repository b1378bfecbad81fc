#pragma once

// What the files of the stand-in share.

#include <functional>

#include "runtime/device/hip_api.hpp"
#include "tests/drivers/fake_hip.hpp"

namespace jitccl::test::fake {

inline constexpr int kErrorInvalidDevice = 101;
inline constexpr int kErrorInvalidImage = 200;
inline constexpr int kErrorInvalidContext = 201;
inline constexpr int kErrorNotFound = 500;

State& state();
int& current_device();

/// Runs a function's body, which throws a status to fail, under the lock and unless a fault is due.
int serve(const char* function, const std::function<void()>& body);
/// The same for a function that gives a resource back: it does so even when it reports a fault.
int serve_release(const char* function, const std::function<void()>& body);

/// Fails the call, as the real runtime would.
void require(bool holds, int status = hip::kErrorInvalidValue);
/// Fails the call and records it, where the real runtime would give no such notice.
void forbid(bool happens, const std::string& misuse);

template <class T>
T* track(T* resource, const std::string& kind) {
  state().live[resource] = kind;
  return resource;
}

template <class T>
T& find(void* handle, const std::string& kind) {
  const auto found = state().live.find(handle);
  forbid(found == state().live.end() || !found->second.ends_with(kind), "no such " + kind);
  return *static_cast<T*>(handle);
}

template <class T>
void destroy(void* handle, const std::string& kind) {
  const T* resource = &find<T>(handle, kind);
  state().live.erase(handle);
  delete resource;
}

/// Whether the current device may touch the range. Host memory always qualifies.
bool can_reach(const void* data, std::size_t bytes);
/// Whether this thread is capturing a stream.
bool is_capturing();

}  // namespace jitccl::test::fake

#pragma once

#include <clocale>

namespace jitccl::jit {

/// Gives this thread its locale back at the end of the scope. NVRTC before 12.6.2 leaves the thread
/// in the C locale, in which a Python caller would from then on decode its files as ASCII.
class LocaleGuard {
 public:
  LocaleGuard() = default;
  LocaleGuard(const LocaleGuard&) = delete;
  LocaleGuard& operator=(const LocaleGuard&) = delete;
  ~LocaleGuard() { ::uselocale(callers_); }

 private:
  locale_t callers_ = ::uselocale(nullptr);
};

}  // namespace jitccl::jit

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <atomic>
#include <cstdlib>
#include <span>

#include "tests/support/filters.hpp"
#include "tests/support/skip.hpp"

namespace {

constexpr int kSkippedStatus = 77;
std::atomic<bool> skipped = false;
std::atomic<bool> skipped_in_ci = false;

}  // namespace

void jitccl::test::skip_without_gpu(std::string_view reason) {
  fmt::print("skipped: {}\n", reason);
  skipped = true;
}

void jitccl::test::skip(std::string_view reason) {
  const char* ci = std::getenv("CI");
  if (ci == nullptr || *ci == '\0') {
    skip_without_gpu(reason);
    return;
  }
  fmt::print("error: in CI only a missing GPU may skip a test, but: {}\n", reason);
  skipped_in_ci = true;
}

int main(int argc, char** argv) {
  // The developer's own tuning file must not change what the tests run.
  ::setenv("JITCCL_TUNING_FILE", "off", /*replace=*/1);  // NOLINT(concurrency-mt-unsafe)
  if (const int status = doctest::Context(argc, argv).run(); status != 0) return status;
  if (!jitccl::test::check_filters(std::span(argv, argc)) || skipped_in_ci) return EXIT_FAILURE;
  return skipped ? kSkippedStatus : EXIT_SUCCESS;
}

#ifdef __SANITIZE_ADDRESS__
/// The LLVM in hipRTC gives a thread a signal stack from the heap, which ASan would try to unmap.
extern "C" const char* __asan_default_options() { return "use_sigaltstack=0"; }
/// hipRTC keeps 408 bytes for a thread that has called it, and never frees them.
extern "C" const char* __lsan_default_suppressions() { return "leak:libhiprtc.so"; }
#endif
#ifdef __SANITIZE_THREAD__
/// TSan sees neither glibc's lock around an ended thread's storage, nor the atomic count by which
/// libstdc++ shares an exception between threads.
extern "C" const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls\nrace:exception_ptr::_M_release\n";
}
#endif

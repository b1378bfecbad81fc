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

#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <cstdlib>

#include "tests/support/skip.hpp"

namespace {
constexpr int kSkippedStatus = 77;
bool skipped = false;
}  // namespace

void jitccl::test::skip(std::string_view reason) {
  fmt::print("skipped: {}\n", reason);
  skipped = true;
}

int main(int argc, char** argv) {
  // The developer's own tuning file must not change what the tests run.
  ::setenv("JITCCL_TUNING_FILE", "off", /*replace=*/1);  // NOLINT(concurrency-mt-unsafe)
  const int status = doctest::Context(argc, argv).run();
  return status == 0 && skipped ? kSkippedStatus : status;
}

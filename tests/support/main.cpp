#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>
#include <fmt/core.h>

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
  const int status = doctest::Context(argc, argv).run();
  return status == 0 && skipped ? kSkippedStatus : status;
}

// The tests' own main function. This program starts itself again, to run cases of suite "sample".

#include <doctest/doctest.h>

#include "tests/support/skip.hpp"
#include "tests/tools/program.hpp"

namespace jitccl::test {
namespace {

TEST_SUITE("sample" * doctest::skip()) {
  TEST_CASE("passes") { CHECK(words("a b").size() == 2); }
  TEST_CASE("lacks a compiler") { skip("no compiler"); }
  TEST_CASE("lacks a GPU") { skip_without_gpu("no GPU"); }
}

struct Runner : Sandbox {
  [[nodiscard]] int status(const std::string& suites, const std::string& cases) const {
    return run_other({std::filesystem::read_symlink("/proc/self/exe"), "--no-skip",
                      "--test-suite=" + suites, "--test-case=" + cases})
        .status;
  }
};

TEST_CASE_FIXTURE(Runner, "a filter that matches no test fails, even beside one that does") {
  CHECK(status("sample", "pass*") == 0);
  CHECK(status("sample", "renamed") == 1);
  CHECK(status("sample", "passes,renamed") == 1);
  CHECK(status("sample,renamed", "passes") == 1);
}

TEST_CASE_FIXTURE(Runner, "in CI, only a missing GPU may skip a test") {
  CHECK(status("sample", "lacks a compiler") == 77);
  environment["CI"] = "true";
  CHECK(status("sample", "lacks a compiler") == 1);
  CHECK(status("sample", "lacks a GPU") == 77);
}

}  // namespace
}  // namespace jitccl::test

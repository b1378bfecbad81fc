// Stands in for tests that CMake could not build, so that they show as skipped and fail in CI.

#include <doctest/doctest.h>

#include "tests/support/skip.hpp"

TEST_CASE("mpi") { jitccl::test::skip("CMake found no MPI; tools/setup.sh --tests installs it"); }

TEST_CASE("python") {
  jitccl::test::skip("JITCCL_BUILD_PYTHON is off; tools/test.sh gets a Python and turns it on");
}

#!/usr/bin/env bash
# Usage: tools/test.sh
# Installs what is missing, builds everything into build/, and runs the tests and the linters.
# It ends with the time of each phase.

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
no_arguments "$@"

trap 'printf "    %s\n" "${timings[@]}" "total: $SECONDS s"' EXIT

build() { run cmake --build build --parallel "$(nproc)"; }
build_without_python() {
  configure build -DJITCCL_BUILD_TESTS=ON -DJITCCL_WERROR=ON -DJITCCL_BUILD_PYTHON=OFF && build
}
# The Python module and the tests of the vendors' headers need what was downloaded.
build_the_rest() { configure_tests build && build; }

timed "set-up of the libraries" tools/setup.sh --libraries

# Compilers, linters and PyTorch are downloaded during the build.
mkdir -p build
tools/setup.sh --tests >build/setup.log 2>&1 &
setup=$!
finish_setup() {
  local status=0
  wait "$setup" || status=$?
  cat build/setup.log
  return "$status"
}

# The set-up is awaited even if the build fails, so that apt is never left running.
failed=()
timed build build_without_python || failed+=(build)
timed "rest of the set-up" finish_setup || failed+=(set-up)
((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
timed "rest of the build" build_the_rest

# Both always run, so that one pass shows everything that is wrong.
timed tests run ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error ||
  failed+=(tests)
timed lint tools/lint.sh || failed+=(lint)
((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
say "tests and linters passed"

#!/usr/bin/env bash
# Usage: tools/test.sh
# Installs what is missing, builds everything into build/, and runs the tests and the linters.

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
no_arguments "$@"

tools/setup.sh --tests
configure_tests build -DJITCCL_WERROR=ON
run cmake --build build --parallel "$(nproc)"

# Both always run, so that one pass shows everything that is wrong.
failed=()
run ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error ||
  failed+=(tests)
tools/lint.sh || failed+=(lint)
((${#failed[@]} == 0)) || fail "failed: ${failed[*]}"
say "tests and linters passed"

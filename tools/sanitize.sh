#!/usr/bin/env bash
# Usage: tools/sanitize.sh address|thread [CTEST_OPTION...]
# Builds with g++'s ASan and UBSan, or its TSan, into build-address/ or build-thread/, and runs the
# tests of the host code there. Kernels run on the simulator, in one family.

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

case ${1-} in
  address) sanitizers=address,undefined ;;
  thread) sanitizers=thread ;;
  -h | --help) usage 0 ;;
  *) usage 2 ;;
esac
folder=build-$1

tools/setup.sh --tests
configure "$folder" -DJITCCL_SANITIZE="$sanitizers" -DJITCCL_BUILD_TESTS=ON \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG="-Og -g1"
run cmake --build "$folder" --parallel "$(nproc)" --target cache_test parsers_test jit_test bootstrap_tests \
  test_runtime test_multinode test_drivers test_tools
run ctest --test-dir "$folder" --parallel "$(nproc)" --output-on-failure --no-tests=error \
  -R '^(cache.*|parsers|jit|bootstrap|runtime|(device|gemm|faults)_sim_sm90|multinode|drivers_hip|tools)$' "${@:2}"

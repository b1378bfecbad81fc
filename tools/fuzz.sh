#!/usr/bin/env bash
# Usage: tools/fuzz.sh [--seconds N] [PARSER...]
# Runs libFuzzer, with ASan and UBSan, on each parser for N seconds; by default, on all for 45.
# It installs clang 22 and its run-time libraries if they are missing, and needs tools/setup.sh.
# The corpus, the log and any failing input stay in build-fuzz/runs/PARSER/. To replay an input:
#   build-fuzz/bin/fuzzer --parser=PARSER FILE

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

seconds=45
parsers=()
while (($#)); do
  case $1 in
    -h | --help) usage 0 ;;
    --seconds=*) seconds=${1#*=} ;;
    --seconds)
      (($# > 1)) || usage 2
      seconds=$2
      shift
      ;;
    -*) usage 2 ;;
    *) parsers+=("$1") ;;
  esac
  shift
done
# To libFuzzer, zero is for ever.
[[ $seconds =~ ^[1-9][0-9]{0,8}$ ]] || usage 2

has_libfuzzer() {
  has_program clang++-22 && has_program ld.lld-22 &&
    echo 'int LLVMFuzzerTestOneInput(const char* data, unsigned long size) { return 0; }' |
    clang-22 -x c -fsanitize=fuzzer,address -fuse-ld=lld -o /dev/null - 2>/dev/null
}

if ! has_libfuzzer; then
  packages=(clang-22 lld-22 libclang-rt-22-dev)
  apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  run "${apt[@]}" update || warn "could not refresh apt's package lists"
  run "${apt[@]}" install -y --no-install-recommends "${packages[@]}" ||
    fail "install these, or your distribution's equivalents, and run this again: ${packages[*]}"
fi

build="build-fuzz"
fuzzer=$build/bin/fuzzer
configure "$build" -DCMAKE_CXX_COMPILER=clang++-22 -DJITCCL_BUILD_TESTS=ON -DJITCCL_FUZZ=ON
run cmake --build "$build" --target fuzzer --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}"

known=$("$fuzzer")
((${#parsers[@]})) || mapfile -t parsers <<<"$known"
for parser in "${parsers[@]}"; do
  grep -qxF -- "$parser" <<<"$known" || fail "unknown parser '$parser'. Valid values: ${known//$'\n'/, }"
done

failed=()
for parser in "${parsers[@]}"; do
  folder=$build/runs/$parser
  mkdir -p "$folder/corpus"
  say "$parser: $seconds s"
  if "$fuzzer" "--parser=$parser" "--seeds=$folder/corpus" "-max_total_time=$seconds" -max_len=4096 \
    -len_control=0 -timeout=10 "-artifact_prefix=$folder/" "$folder/corpus" 2>"$folder/log"; then
    grep -E '^#[0-9]+\s+DONE' "$folder/log"
  else
    tail -n 40 "$folder/log" >&2
    failed+=("$parser")
  fi
done
((${#failed[@]} == 0)) || fail "fuzzing failed: ${failed[*]}; see $build/runs/"

#!/usr/bin/env bash
# Usage: tools/lint.sh [--build FOLDER] [FILE...]
# Runs clang-format, clang-tidy, shellcheck, ruff and mypy on the files; by default, on all.
# clang-tidy keeps its compile commands and precompiled headers in FOLDER/lint, by default build/lint.

caller=$PWD
# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

# The user's path, from the repository root.
from_root() { (root=$PWD && cd "$caller" && realpath -m --relative-base="$root" -- "$1"); }

build=build
files=()
while (($#)); do
  case $1 in
    -h | --help) usage 0 ;;
    --build=*) build=$(from_root "${1#*=}") ;;
    --build)
      (($# > 1)) || usage 2
      build=$(from_root "$2")
      shift
      ;;
    -*) usage 2 ;;
    *)
      files+=("$(from_root "$1")")
      [[ -f ${files[-1]} ]] || fail "$1 is not a file"
      ;;
  esac
  shift
done
named=${#files[@]}
((named)) || mapfile -d '' files < <(project_files)

cxx=() host=() device=() shell=() python=() typed=()
for file in "${files[@]}"; do
  [[ -f $file ]] || continue # git lists a deleted file until that is committed
  case $file in
    *.cpp) cxx+=("$file") host+=("$file") ;;
    *.hpp)
      cxx+=("$file")
      # A full run sees each header through the sources that include it.
      if ((named)); then host+=("$file"); fi
      ;;
    templates/*.cuh) cxx+=("$file") device+=("${file#templates/}") ;;
    *.cuh | *.h | *.c) cxx+=("$file") ;;
    *.sh | .ci/run) shell+=("$file") ;;
    tests/*.py) python+=("$file") ;;
    *.py | *.pyi) python+=("$file") typed+=("$file") ;;
  esac
done

# libstdc++ 12's stable_sort calls a function that it has itself deprecated. g++ reports real uses.
tidy=(clang-tidy-22 --quiet --extra-arg=-Wno-unknown-warning-option
  --extra-arg=-Wno-deprecated-declarations)

tidy_host() {
  # clang cannot read g++'s precompiled headers, so it gets a build folder of its own.
  [[ -e $build/lint/build.ninja ]] ||
    configure_tests "$build/lint" -DCMAKE_CXX_COMPILER=clang++-22 -DJITCCL_WERROR=ON || return
  cmake --build "$build/lint" --target jitccl_pch_{optimised,plain} || return
  printf '%s\0' "$@" | xargs -0 -n 1 -P "$(nproc)" "${tidy[@]}" -p "$build/lint"
}

# What NVRTC knows without a header, and clang does not.
nvrtc_builtins() {
  cat <<'END'
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__ __attribute__((noinline))
#define __grid_constant__ __attribute__((grid_constant))
#define __launch_bounds__(...) __attribute__((launch_bounds(__VA_ARGS__)))
#include <__clang_cuda_builtin_vars.h>
__device__ int __syncthreads_and(int);
__device__ unsigned long __cvta_generic_to_shared(const void*);
END
}

# Device code has no standard library, casts between address spaces in C style, keeps shared memory
# in statics, writes through pointers in inline assembly, has branches that differ only in that
# assembly, and defines kernels in headers.
device_checks=-modernize-use-integer-sign-comparison,-modernize-use-std-numbers
device_checks+=,-readability-use-std-min-max,-readability-use-anyofallof
device_checks+=,-modernize-avoid-c-style-cast,-bugprone-dynamic-static-initializers
device_checks+=,-readability-non-const-parameter,-misc-definitions-in-headers
device_checks+=,-bugprone-branch-clone,-misc-misplaced-const

# A family's files are parsed for its own target, and every other template after those of gfx942.
tidy_device() {
  local file family flags before status=0
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  nvrtc_builtins >"$scratch/nvrtc.h"
  for file in "$@"; do
    before=()
    case $file in
      arch/sm[0-9]* | arch/gfx[0-9]*) family=$(basename "${file%_matrix.cuh}" .cuh) ;;
      arch/*) continue ;; # parts that the families' files include
      gemm/sm[0-9]* | gemm/gfx[0-9]*)
        family=$(basename "$file" .cuh)
        before=("arch/${family}_matrix.cuh")
        ;;
      gemm/*) continue ;; # the main loops include them
      *) family=gfx942 ;;
    esac
    case $family in
      sm90) flags=(-x cuda --offload-arch=sm_90a -include "$scratch/nvrtc.h") ;;
      sm*) flags=(-x cuda "--offload-arch=sm_${family#sm}" -include "$scratch/nvrtc.h") ;;
      *) flags=(-x hip "--offload-arch=$family") ;;
    esac
    printf '#include "%s"\n' "arch/$family.cuh" "${before[@]}" "$file" | uniq >"$scratch/kernel.cpp"
    "${tidy[@]}" --config-file=.clang-tidy --checks="$device_checks" "$scratch/kernel.cpp" -- \
      "${flags[@]}" -std=c++20 --offload-device-only -nogpuinc -nogpulib -I "$PWD/templates" \
      -Wall -Wextra -Wshadow -Wno-unknown-cuda-version || status=1
  done
  return "$status"
}

check_format() { clang-format-22 --dry-run --Werror "$@"; }
check_shell() { shellcheck --external-sources "$@"; }
python_tool() { "$toolchain/lint/bin/python" -m "$@"; }
check_ruff() { python_tool ruff check --no-cache "$@" && python_tool ruff format --no-cache --check "$@"; }
check_mypy() { python_tool mypy --strict --ignore-missing-imports --cache-dir "$build/mypy" "$@"; }

failed=()
# check NAME PROGRAM FUNCTION FILE...
check() {
  (($# > 3)) || return 0
  say "$1: $(($# - 3)) file(s)"
  if ! has_program "$2"; then
    warn "$2 is missing; tools/setup.sh --tests installs it"
    failed+=("$1")
  elif ! timed "$1" "${@:3}"; then
    failed+=("$1")
  fi
}

check clang-format clang-format-22 check_format "${cxx[@]}"
check shellcheck shellcheck check_shell "${shell[@]}"
check ruff "$toolchain/lint/bin/python" check_ruff "${python[@]}"
check mypy "$toolchain/lint/bin/python" check_mypy "${typed[@]}"
check "clang-tidy (device)" clang-tidy-22 tidy_device "${device[@]}"
check "clang-tidy (host)" clang-tidy-22 tidy_host "${host[@]}"
((${#failed[@]} == 0)) || fail "lint failed: ${failed[*]}"

# shellcheck shell=bash
# Sourced by the scripts in this folder. Moves to the repository root.

set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
toolchain=$PWD/.toolchain

say() { printf '==> %s\n' "$*"; }
warn() { printf 'warning: %s\n' "$*" >&2; }
fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# usage STATUS prints the comment at the top of the running script.
usage() {
  sed -n '2,/^$/s/^# \{0,1\}//p' "tools/${0##*/}" >&$(($1 == 0 ? 1 : 2))
  exit "$1"
}

no_arguments() {
  case ${1-} in
    '') ;;
    -h | --help) usage 0 ;;
    *) usage 2 ;;
  esac
}

# Shows a command, then runs it.
run() {
  say "$*"
  "$@"
}

# timed NAME COMMAND... runs the command, and then prints how long it took. The command runs without
# `set -e`, so it must check its own steps.
timed() {
  local start=$SECONDS status=0
  "${@:2}" || status=$?
  timings+=("$1: $((SECONDS - start)) s")
  say "${timings[-1]}"
  return "$status"
}
timings=()

has_program() { command -v "$1" >/dev/null; }

# has_library NAME FOLDER...: is NAME* in the loader's reach, or in one of the folders?
has_library() {
  local name=$1 folder folders
  shift
  [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null) == *"$name"* ]] && return
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH-}"
  for folder in "$@" "${folders[@]}"; do
    set -- "$folder/$name"*
    [[ -e $1 ]] && return
  done
  return 1
}

# Prints 12 on a host whose driver has CUDA 12, and so cannot load the code of NVRTC 13. Else 13.
nvrtc_major() {
  if [[ $(nvidia-smi 2>/dev/null) =~ CUDA\ Version:\ 12\. ]]; then echo 12; else echo 13; fi
}
has_nvrtc() {
  local folders=("$toolchain/cuda/lib" /usr/local/cuda/lib64 /usr/local/cuda/lib)
  [[ -e ${JITCCL_NVRTC-} ]] || has_library libnvrtc.so.12 "${folders[@]}" ||
    has_library "libnvrtc.so.$(nvrtc_major)" "${folders[@]}"
}
has_hiprtc() { [[ -e ${JITCCL_HIPRTC-} ]] || has_library libhiprtc.so. "$toolchain/rocm/lib" /opt/rocm/lib; }
has_clang() { [[ -n ${JITCCL_CLANG-} ]] || { has_program clang-22 && has_program ld.lld-22; }; }

# Prints the project's files, tracked or new, each ended by NUL. A source archive has no .git.
project_files() {
  if [[ -e .git ]] && git rev-parse --git-dir >/dev/null 2>&1; then
    git ls-files -z --cached --others --exclude-standard
  else
    find . \( -path './build*' -o -name .toolchain -o -name .git -o -name .cache \) -prune \
      -o -type f -printf '%P\0'
  fi
}

# configure FOLDER [OPTION...]. A folder that is already configured keeps its generator.
configure() {
  local generator=(-G Ninja)
  [[ -e $1/CMakeCache.txt ]] && generator=()
  run cmake -S . -B "$1" "${generator[@]}" --log-level=WARNING "${@:2}"
}

# The same with the tests, and with the Python module if tools/setup.sh --tests got a Python for it.
configure_tests() {
  local python=$toolchain/python/bin/python module=()
  [[ ! -x $python ]] || module=(-DJITCCL_BUILD_PYTHON=ON "-DPython_EXECUTABLE=$python")
  configure "$@" -DJITCCL_BUILD_TESTS=ON "${module[@]}"
}

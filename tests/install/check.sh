#!/usr/bin/env bash
# Usage: tests/install/check.sh prefix BUILD | subdirectory | fetch | pip
# Gets jitccl as a user would, and runs programs against it on the simulator. All but the first
# build the library anew, which takes minutes; the last two take the latest commit.
set -euo pipefail

source=$(realpath -- "$(dirname -- "${BASH_SOURCE[0]}")/../..")
way=${1-}
build=$(realpath -m -- "${2-.}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp -r "$source/tests/install/consumer" consumer
export JITCCL_DEVICE=sim:sm90 JITCCL_CACHE_DIR=${JITCCL_CACHE_DIR:-$work/cache}

fail() {
  echo "error: $*" >&2
  exit 1
}

consume() {
  cmake -S consumer -B consumer/build -G Ninja --log-level=WARNING "$@"
  cmake --build consumer/build --parallel "$(nproc)"
  consumer/build/in_cpp
  consumer/build/in_c
}

check_prefix() {
  cmake --install "$build" --prefix first >/dev/null
  mv first "moved prefix"
  local prefix="$work/moved prefix" library flags
  library=$(find "$prefix" -name libjitccl.so.0)
  ! grep -rlF --include='*.cmake' --include='*.pc' -e "$source" -e "$work/first" "$prefix" ||
    fail "these files name the source tree or the first prefix"
  ! readelf -d "$library" "$prefix/bin/jitccl" | grep PATH || fail "a run path was installed"
  ! nm -DC --defined-only "$library" | cut -c20- |
    grep -vE '^(jitccl_|typeinfo (name )?for jitccl::Error|jitccl::(Communicator|Custom|Shape|size_of|set_log))' ||
    fail "these symbols are not public"
  "$prefix/bin/jitccl" check --shape 64
  consume -DCMAKE_PREFIX_PATH="$prefix"

  mv "$prefix" second # The shell cannot take pkg-config's answer for a path with a blank.
  library=$(find "$work/second" -name libjitccl.so.0)
  read -ra flags < <(PKG_CONFIG_PATH=${library%/*}/pkgconfig pkg-config --cflags --libs jitccl)
  "${CC:-cc}" -std=gnu99 -Wall -Werror -pthread consumer/main.c "${flags[@]}" -o from_pkg_config
  LD_LIBRARY_PATH=${library%/*} ./from_pkg_config

  cpack --config "$build/CPackConfig.cmake" -B archive >/dev/null
  tar -tf archive/jitccl-*.tar.gz | grep 'libjitccl.so.0$' || fail "the archive lacks the library"
}

check_pip() {
  python3 -m venv venv
  venv/bin/pip wheel --quiet --no-deps "git+file://$source"
  venv/bin/pip install --quiet "$(echo jitccl-*.whl)[nvrtc]" numpy
  venv/bin/jitccl check --shape 64
  venv/bin/python - <<'END'
import pathlib
import jitccl, numpy
assert (pathlib.Path(jitccl.__file__).parent / "_core.pyi").exists()
assert jitccl.Communicator.join("alone", 0, 1).all_reduce(numpy.ones(1, "float32")) == 1
END
}

case $way in
  prefix) check_prefix ;;
  subdirectory) consume -DWAY=subdirectory -DFROM="$source" ;;
  fetch) consume -DWAY=fetch -DFROM="file://$source" ;;
  pip) check_pip ;;
  *) fail "$(sed -n '2s/^# //p' "$source/tests/install/check.sh")" ;;
esac

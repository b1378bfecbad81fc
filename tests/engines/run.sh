#!/usr/bin/env bash
# Tests the plugins against the real vLLM and SGLang, in the simulator. It needs a build with the
# Python package, and installs about 10 GB into .toolchain/engines the first time.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
place=$root/.toolchain/engines

if [[ ! -e $place/complete ]]; then
  "$root/.toolchain/python/bin/python" -m venv "$place"
  "$place/bin/pip" install --quiet --no-compile vllm==0.36.0 gguf pytest
  # SGLang pins packages that PyPI lacks. What these tests import of it runs on vLLM's.
  "$place/bin/pip" install --quiet --no-compile --no-deps sglang==1.0.1
  touch "$place/complete"
fi
export PYTHONPATH=$root/build/python JITCCL_CACHE_DIR=$root/build/test-cache
# Each rank imports an engine, which takes several times as long without bytecode.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX=$place/bytecode
exec "$place/bin/python" -m pytest -q -p no:cacheprovider "$root/tests/engines" "$@"

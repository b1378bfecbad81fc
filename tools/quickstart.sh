#!/usr/bin/env bash
# Usage: tools/quickstart.sh
# Installs what is missing, builds jitccl into build/ and runs an all-reduce.
# With no GPU, it runs on the simulator, and is also compiled for every family.

# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"
no_arguments "$@"

tools/setup.sh
configure build
run cmake --build build --parallel "$(nproc)" --target jitccl_cli example_all_reduce

# doctor's exit status is not about devices: it may fail for anything that is missing.
report=$(build/bin/jitccl doctor --json) || true
[[ $report =~ \"usable_devices\":\ *([0-9]+) ]] || fail "jitccl doctor gave no report"

if ((BASH_REMATCH[1] > 0)); then
  run build/bin/example_all_reduce
  run build/bin/jitccl check --op all_reduce --world 2 --shape 128x8192
  exit
fi

say "no usable GPU (build/bin/jitccl doctor says why), so the kernels will run on the CPU"
families=
if has_nvrtc; then families+=,sm80,sm90; else warn "skipping sm80 and sm90: no NVRTC"; fi
if has_hiprtc || has_clang; then families+=,gfx942; else warn "skipping gfx942: no hipRTC or clang 22"; fi
if has_clang; then families+=,gfx950,gfx1250; else warn "skipping gfx950 and gfx1250: no clang 22"; fi

selection=(--op all_reduce --dtype bf16 --reduce sum --world 8)
[[ -z $families ]] || run build/bin/jitccl warm --arch "${families#,}" "${selection[@]}"
run build/bin/jitccl show --arch sm90 "${selection[@]}"
run build/bin/jitccl check --device sim:sm90 "${selection[@]}" --shape 128x8192

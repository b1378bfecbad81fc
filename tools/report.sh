#!/usr/bin/env bash
# Usage: tools/report.sh [--programs FOLDER] [--quick] [FILE]
# Runs the GPU tests and the benchmarks on this machine's GPUs, AMD or NVIDIA, and writes a report to
# FILE, by default jitccl-report.txt. It builds first, unless FOLDER has the programs already.
# --quick leaves out the benchmarks.

caller=$PWD
# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

from_caller() { (cd "$caller" && realpath -m -- "$1"); }

programs='' report='' quick=false
while (($#)); do
  case $1 in
    -h | --help) usage 0 ;;
    --quick) quick=true ;;
    --programs=*) programs=$(from_caller "${1#*=}") ;;
    --programs)
      (($# > 1)) || usage 2
      programs=$(from_caller "$2")
      shift
      ;;
    -*) usage 2 ;;
    *)
      [[ -z $report ]] || usage 2
      report=$(from_caller "$1")
      ;;
  esac
  shift
done
report=${report:-$caller/jitccl-report.txt}
[[ ! -e $report ]] || fail "$report exists; move it away, or name another file"
[[ -w $(dirname -- "$report") ]] || fail "cannot write $report"

if [[ -z $programs ]]; then
  tools/setup.sh --tests
  configure build -DJITCCL_BUILD_TESTS=ON
  run cmake --build build --parallel "$(nproc)" --target jitccl_cli test_runtime benchmark_beside_nccl
  programs=$PWD/build/bin
fi
jitccl=$programs/jitccl
[[ -x $jitccl && -x $programs/test_runtime ]] || fail "$programs lacks jitccl or test_runtime"
[[ $("$jitccl" doctor --json) =~ \"usable_devices\":\ *([1-9][0-9]*) ]] ||
  fail "there is no usable GPU; $jitccl doctor says why"
gpus=$((BASH_REMATCH[1] < 8 ? BASH_REMATCH[1] : 8))

# It runs the program $1 as $2 ranks, and fails if one does.
# shellcheck disable=SC2016 # The inner shell expands these.
as_ranks='ranks=() status=0
for ((rank = 0; rank < $2; ++rank)); do
  JITCCL_JOB=report-$$ RANK=$rank LOCAL_RANK=$rank WORLD_SIZE=$2 "$1" &
  ranks+=($!)
done
for rank in "${ranks[@]}"; do wait "$rank" || status=$?; done
exit $status'

failed=()
# section TITLE COMMAND...: a step that fails or hangs is recorded, and the rest still run.
section() {
  local status=0 start=$SECONDS
  say "$1"
  printf '\n## %s\n\n$ %s\n' "$1" "${2##*/} ${*:3}" >>"$report"
  timeout --kill-after=10 30m "${@:2}" >>"$report" 2>&1 || status=$?
  printf '[exit status %d, %d s]\n' "$status" $((SECONDS - start)) >>"$report"
  ((status == 0)) || failed+=("$1")
}

printf '# %s on %s, %s\n' "$("$jitccl" --version)" "$(uname -srm)" "$(date -u +%F)" >"$report"
section "Devices, links and compilers" "$jitccl" doctor
section "Tests of the collectives" "$programs/test_runtime" --test-suite=device,hardware
section "Tests of the GEMMs" "$programs/test_runtime" "--test-suite=gemm,gemm hardware"
if ! $quick; then
  worlds=(--world "2,4,8")
  section "All-reduce" "$jitccl" bench "${worlds[@]}"
  section "Tuning" "$jitccl" tune "${worlds[@]}" --op all_reduce --bytes 8K,64K,256K,1M,8M,64M --dry-run
  if ((gpus > 1)) && [[ $("$jitccl" doctor --json) =~ \"[NR]CCL\":\ *\" ]]; then
    section "Beside NCCL or RCCL" bash -c "$as_ranks" ranks "$programs/benchmark_beside_nccl" "$gpus"
  fi
  section "The other collectives" "$jitccl" bench "${worlds[@]}" --bytes 8K,64M \
    --op all_gather,reduce_scatter,all_to_all,broadcast,send_recv
  section "All-reduce with RMSNorm" "$jitccl" bench "${worlds[@]}" --op all_reduce_rmsnorm \
    --shape 1x8192,32x8192,4096x8192
  section "GEMM" "$jitccl" bench --op gemm --shape \
    8192x8192x8192,4096x6144x12288,4096x12288x6144,4096x8192x3584,512x6144x12288,64x6144x12288
  section "All-gather + GEMM" "$jitccl" bench "${worlds[@]}" --op all_gather_gemm --shape 4096x6144x12288
  section "GEMM + reduce-scatter" "$jitccl" bench "${worlds[@]}" --op gemm_reduce_scatter \
    --shape 4096x12288x6144
fi

say "wrote $report. It names this machine's GPUs and some of its paths; read it before you send it."
((${#failed[@]} == 0)) || fail "failed: $(IFS=, && echo "${failed[*]}")"

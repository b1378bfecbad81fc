#!/usr/bin/env bash
# Usage: tools/memcheck.sh [FOLDER]
# Runs every kernel template of the NVIDIA families on the GPU, under compute-sanitizer's memcheck.
# FOLDER has the built programs; by default it is build/bin.

caller=$PWD
# shellcheck source=tools/common.sh
source "$(dirname -- "${BASH_SOURCE[0]}")/common.sh"

[[ $# == 1 && $1 != -* ]] || no_arguments "$@"
programs=$PWD/build/bin
if (($#)); then programs=$(cd "$caller" && realpath -m -- "$1"); fi
for program in jitccl test_runtime test_mpi example_ring; do
  [[ -x $programs/$program ]] || fail "$programs lacks $program; tools/test.sh builds it"
done
has_program compute-sanitizer || fail "compute-sanitizer, of the CUDA toolkit, is not on PATH"

logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
# jitccl asks the driver whether a buffer is VMM memory, and the answer "no" is an error code.
memcheck=(--tool memcheck --report-api-errors no --error-exitcode 1)
# With the 32 queues that each program asks for, the GPU has no room for so many contexts.
export CUDA_DEVICE_MAX_CONNECTIONS=16
jobs=() titles=()
# launch DEVICE COMMAND...: most of the time is the host's, so the jobs run side by side.
launch() {
  titles+=("$*")
  JITCCL_DEVICE=$1 timeout --verbose 600 "${@:2}" &>"$logs/${#jobs[@]}" &
  jobs+=($!)
}
start() { launch "$1" compute-sanitizer "${memcheck[@]}" "$programs/$2" "${@:3}"; }

algorithms=push,push_two_stage,one_stage,two_stage,write
fused=all_gather_gemm,gemm_reduce_scatter,gemm_all_to_all,gemm_all_reduce
for device in cuda cuda:sm80; do
  start $device jitccl check --algo $algorithms,read_push,pull_two_stage --world 2,3 --shape 1001,40000 \
    --op all_reduce,broadcast,send_recv,barrier
  start $device jitccl check --algo $algorithms,pull_two_stage --world 2,3 --shape 6x1032,300x264 --fp8 token \
    --op all_gather,reduce_scatter,all_to_all,all_reduce_rmsnorm
  start $device jitccl check --algo $algorithms,pull_two_stage --world 3 --shape 6x1032,70x264 --top-k 3 \
    --op moe_dispatch,moe_combine,moe_all_reduce_rmsnorm
  start $device jitccl check --world 2 --op "gemm,$fused" --layout nk,kn
  start $device test_runtime --test-case="every tiling multiplies ragged*"
done
start cuda jitccl check --algo push,one_stage,write --world 3 --shape 6x1032 --top-k 3 --grouped \
  --op moe_dispatch,moe_combine
start cuda jitccl check --world 2 --op "gemm,$fused" --dtype f8_e4m3
start cuda jitccl check --world 2 --op gemm_all_reduce,gemm_reduce_scatter --algo push
start cuda test_runtime --test-case="an epilogue sees*,tickets*,a trace has*,calls on two streams*"
start cuda example_ring tools/examples/ring.cuh
# The call check runs only between nodes. NCCL's own kernels are left out.
launch cuda tests/multinode/mpirun.sh compute-sanitizer 2 1 "${memcheck[@]}" \
  --kernel-name-exclude kns=nccl "$programs/test_mpi" --test-case="a node that passes*"

failures=0
for job in "${!jobs[@]}"; do
  wait "${jobs[job]}" || failures=$((failures + 1))
  say "${titles[job]}"
  cat "$logs/$job"
done
((failures == 0)) || fail "$failures of ${#jobs[@]} runs failed"
say "memcheck found nothing"

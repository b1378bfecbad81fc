#!/usr/bin/env bash
# Usage: tools/benchmarks/under_mps.sh RANKS PROGRAM [ARGUMENT...]
# Runs a program or a Python script under torchrun, on loopback. The ranks get an MPS daemon of
# their own, without which processes that share a GPU take turns on it.
set -euo pipefail

if (($# < 2)); then
  sed -n '2,4s/^# //p' "$0" >&2
  exit 2
fi

folder=$(mktemp -d)
export CUDA_MPS_PIPE_DIRECTORY=$folder CUDA_MPS_LOG_DIRECTORY=$folder GLOO_SOCKET_IFNAME=lo
export OMP_NUM_THREADS=1
nvidia-cuda-mps-control -d
trap 'echo quit | nvidia-cuda-mps-control; rm -rf "$folder"' EXIT

kind=(--no-python)
if [[ $2 == *.py ]]; then kind=(); fi
python3 -m torch.distributed.run --nnodes 1 --master-addr 127.0.0.1 \
  --master-port "${MASTER_PORT:-29500}" --nproc-per-node "$1" "${kind[@]}" "${@:2}"

#!/usr/bin/env bash
# Usage: mpirun.sh PROGRAM NODES RANKS_A_NODE [ARGUMENT...]
# Runs a job of several nodes on this host, under Open MPI. All its traffic stays on loopback.
set -euo pipefail

export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_NET=Socket NCCL_RAS_ENABLE=0
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PMIX_MCA_ptl_tcp_if_include=lo

# NCCL takes ranks that share a GPU only if it believes them to be on different hosts.
# shellcheck disable=SC2016 # Each rank's shell expands these.
as_rank='export JITCCL_NODE=node$((OMPI_COMM_WORLD_RANK / $0)) NCCL_HOSTID=host$OMPI_COMM_WORLD_RANK
exec "$@"'
exec mpirun --oversubscribe --bind-to none --mca oob_tcp_if_include lo --mca pml ob1 \
  --mca btl self,tcp --mca btl_tcp_if_include lo -n $(($2 * $3)) bash -c "$as_rank" "$3" "$1" "${@:4}"

"""Times an engine's own collectives beside jitccl's, to find the sizes that it should keep."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .communicator import Communicator

Collective = Callable[[Tensor], Tensor]

_CALLS = 10
_CLEAR_LEAD = 0.95


def sizes_for(comm: Communicator) -> Sequence[int]:
    """At smaller sizes, an eager trial would time the host. The simulator's times say nothing."""
    return () if comm.device == "cpu" else (64 << 20, 16 << 20, 4 << 20)


def first_lost_size(
    comm: Communicator, cpu_group: Any, operation: str, theirs: Collective, dtype: torch.dtype
) -> float:
    """Collective: the size from which on `theirs` is clearly faster in every trial, or infinity.

    A size is that of the larger of a call's two tensors, in bytes.
    """

    def seconds(collective: Collective, tensor: Tensor) -> float:
        for calls in (1, _CALLS):  # The first round loads the kernels.
            dist.barrier(cpu_group)
            start = time.perf_counter()
            for _ in range(calls):
                collective(tensor)
            comm.synchronize()
        slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64, device="cpu")
        dist.all_reduce(slowest, dist.ReduceOp.MAX, cpu_group)
        return float(slowest)

    limit = math.inf
    for size in sizes_for(comm):
        # Each rank's part is a whole number of 16-byte packs, as in a model.
        part = size // comm.world_size // 16 * 16 // dtype.itemsize
        count = part if operation == "all_gather" else part * comm.world_size
        tensor = torch.zeros(count, dtype=dtype, device=comm.device)
        if seconds(theirs, tensor) >= _CLEAR_LEAD * seconds(getattr(comm, operation), tensor):
            break
        limit = size
    return limit

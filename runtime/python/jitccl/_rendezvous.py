"""Sets a communicator up through a store of torch.distributed, which reaches any hosts."""

import os
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from ._member import LONGEST_TIMEOUT, Options
from .communicator import Communicator
from .errors import Error, ErrorCode


def connect(
    store: dist.Store,
    rank: int,
    world: int,
    timeout: timedelta,
    device: torch.device,
    options: Options,
) -> Communicator:
    """The deadline is `timeout`, unless JITCCL_TIMEOUT sets one."""
    timeout = min(timeout, LONGEST_TIMEOUT)
    options = options.copy()
    if not os.environ.get("JITCCL_TIMEOUT", "").strip():
        options["timeout"] = timeout.total_seconds()
    if device.type != "cpu":
        options["device_index"] = device.index
    all_gather = partial(_all_gather, store, rank, world, timeout)
    return Communicator.from_all_gather(rank, world, all_gather, **options)


def _all_gather(store: dist.Store, rank: int, world: int, timeout: timedelta, mine: bytes) -> bytes:
    # The store counts the rounds, since it may outlive a group and serve another of the same name.
    turn = store.add(f"rounds/{rank}", 1)
    keys = [f"{turn}/{peer}" for peer in range(world)]
    store.set(keys[rank], mine)
    try:
        store.wait(keys, timeout)
    except RuntimeError as cause:
        late = [peer for peer, key in enumerate(keys) if not store.check([key])]
        if not late:
            raise
        error = Error(
            f"rank {rank} waited {timeout} for rank {late[0]} to start using this group. "
            "All ranks take part in a group's first collective or batch"
        )
        error.code, error.rank = ErrorCode.TIMEOUT, late[0]
        raise error from cause
    return b"".join(store.multi_get(keys))

"""Sets a communicator up through a store of torch.distributed, which reaches any hosts."""

import threading
import time
from datetime import timedelta
from functools import cache, partial

import torch
import torch.distributed as dist

from ._member import LONGEST_TIMEOUT, Options, takes_group_timeout
from .communicator import Communicator
from .errors import Error, ErrorCode, from_core

_LONGEST_PAUSE = 0.05
_SMALLEST_WORKSPACE = 2 << 20


def connect(
    store: dist.Store,
    rank: int,
    world: int,
    timeout: timedelta,
    index: int,
    options: Options,
    aborted: threading.Event,
) -> Communicator:
    keep_send_kernels_loaded(index)
    timeout = min(timeout, LONGEST_TIMEOUT)
    options = options | Options(device_index=index)
    if takes_group_timeout(options):
        options["timeout"] = timeout.total_seconds()
    gather = partial(all_gather, store, rank, world, timeout, aborted)
    return Communicator.from_all_gather(rank, world, gather, **options)


@cache
def keep_send_kernels_loaded(index: int) -> Communicator:
    """Communicators share their kernels, so none of this device has to load these again.

    Loading waits for running kernels. So a link's first message could wait for a collective, which
    the peer comes to only after that message. Set-up needs the barrier's module in the same way.
    """
    options = Options(
        device_index=index, workspace_bytes=_SMALLEST_WORKSPACE, transport="auto", max_blocks=1
    )
    alone = Communicator.join(Communicator.unique_group(), 0, 1, **options)
    alone.prepare("send_recv", torch.uint8)
    alone.prepare("barrier", torch.uint8)
    return alone


def all_gather(
    store: dist.Store,
    rank: int,
    world: int,
    timeout: timedelta,
    aborted: threading.Event,
    mine: bytes,
) -> bytes:
    # The store counts the rounds, since it may outlive a group and serve another of the same name.
    turn = store.add(f"rounds/{rank}", 1)
    # No rank is more than one round ahead, so two keys serve it for good.
    keys = [f"{turn % 2}/{peer}" for peer in range(world)]
    stamp = turn.to_bytes(8, "little")
    store.set(keys[rank], stamp + mine)

    def values(keys: list[str]) -> list[bytes] | None:
        # The store's own wait cannot be ended, and keeps all other threads from using the store.
        found = store.multi_get(keys) if store.check(keys) else [b""]
        return found if all(value.startswith(stamp) for value in found) else None

    start = time.monotonic()
    while (found := values(keys)) is None:
        waited = time.monotonic() - start
        if aborted.wait(min(waited / 10, _LONGEST_PAUSE)):
            raise _error("the group was aborted while its ranks met", ErrorCode.ABORTED, rank)
        if waited > timeout.total_seconds():
            for late in (peer for peer, key in enumerate(keys) if values([key]) is None):
                text = f"rank {rank} waited {timeout} for rank {late} to make this call"
                advice = "All ranks take part in a group's first collective or batch"
                raise _error(f"{text}. {advice}", ErrorCode.TIMEOUT, late)
    return b"".join(value.removeprefix(stamp) for value in found)


def _error(text: str, code: ErrorCode, rank: int) -> Error:
    return from_core(text.encode(), code, rank)

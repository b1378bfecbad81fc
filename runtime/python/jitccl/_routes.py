"""What carries a process group's calls. A communicator is set up at its first use."""

import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from . import _rendezvous
from ._lane import Lane
from ._member import Options
from .errors import ArgumentError, Error

_LINK_OPTIONS = Options(workspace_bytes=16 << 20)
_SIMULATED_GPUS = 8

Link = tuple[int, int]
"""A sender and a receiver."""


def attach_gloo(group: dist.ProcessGroup, gloo: dist.ProcessGroupGloo, device: str = "cpu") -> None:
    kind = dist.ProcessGroup.BackendType.GLOO
    group._set_default_backend(kind)
    group._register_backend(torch.device(device), kind, gloo)


class Routes:
    """Collectives and batches use a communicator of the whole group, and CPU tensors use gloo.

    A single send uses one that has only its two ranks, so no other rank has to take part. Each
    direction has its own, so no send waits for a receive.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.store = store
        self.timeout = timeout
        self._rank, self._size = rank, size
        # As on hardware, all groups of a process use one GPU.
        self._simulated_gpu = (dist.get_rank() if dist.is_initialized() else rank) % _SIMULATED_GPUS
        self._lanes: dict[Link | None, Lane] = {}
        self.gloo = dist.ProcessGroup(store, rank, size)
        attach_gloo(
            self.gloo, dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        )
        while _aborted:
            with suppress(Error):  # The program has dealt with that failure by aborting.
                _aborted.pop().close()
        _all.add(self)

    def lane_in_use(self) -> Lane | None:
        return self._lanes.get(None)

    def lane(self, device: torch.device, link: Link | None = None) -> Lane:
        lane = self._lanes.get(link)
        if lane is None:
            store, rank, size = self._place(link)
            index = self._simulated_gpu if device.type == "cpu" else device.index
            if link is not None:
                _rendezvous.keep_send_kernels_loaded(index)
            options = Options() if link is None else _LINK_OPTIONS
            connect = partial(_rendezvous.connect, store, rank, size, self.timeout, index, options)
            meet = partial(_rendezvous.all_gather, store, rank, size, self.timeout)
            lane = self._lanes[link] = Lane(connect, device, meet if link is None else None)
        return lane

    def synchronize(self) -> None:
        """Waits for the current stream, and for the whole group's calls."""
        if lane := self.lane_in_use():
            work = lane.start([], [])
            work.block()
            work.wait()
        elif torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()

    def abort(self) -> None:
        """It does not close, which would wait for the kernels of groups that are aborted next."""
        for lane in self._lanes.values():
            lane.abort()
        _aborted.append(self)

    def close(self) -> None:
        lanes, self._lanes = self._lanes, {}
        with ExitStack() as closing:
            for lane in lanes.values():
                closing.callback(lane.close)

    def _place(self, link: Link | None) -> tuple[dist.Store, int, int]:
        if link is None:
            return dist.PrefixStore("all", self.store), self._rank, self._size
        if link[0] == link[1] or not all(0 <= rank < self._size for rank in link):
            raise ArgumentError(
                f"rank {link[0]} cannot send to rank {link[1]} in a group of {self._size}"
            )
        return dist.PrefixStore(f"link {link}", self.store), link.index(self._rank), 2


_all: weakref.WeakSet[Routes] = weakref.WeakSet()
_aborted: list[Routes] = []
"""They are closed when the next group is made."""


def _end_all() -> None:
    """After an uncaught exception, the peers of a call that is under way may never come."""
    for routes in list(_all):
        if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
            routes.abort()


# It has to run before Python waits for the lanes' threads, which is before `atexit`'s handlers.
threading._register_atexit(_end_all)  # type: ignore[attr-defined]

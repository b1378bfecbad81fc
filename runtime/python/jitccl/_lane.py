"""A communicator of the back end, with the side stream of its asynchronous calls."""

# PyTorch is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any, allow-untyped-decorators

import collections
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist

from . import _calls, _core, _first_use, _watchdog
from ._detour import Detour
from .communicator import Communicator
from .errors import ArgumentError, Error, ErrorCode

_POLL_SECONDS = 0.0005

Step = Callable[[Communicator], object]
"""Makes one call of the communicator, with the copies around it."""


def is_simulated() -> bool:
    return os.environ.get("JITCCL_DEVICE", "").strip().lower().startswith("sim")


class Finished(dist.Work):
    """For a call that has been enqueued on the caller's own stream."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


FINISHED = Finished()


@dataclass
class _Started:
    """An asynchronous call. Its steps keep its tensors alive, until a stream has waited for it."""

    steps: Sequence[Step]
    left: Sequence[Step]
    """Those that have yet to be enqueued."""
    ended: Any
    """An event on the side stream."""
    enqueued: Future[None] | None = None
    """It is set if another thread enqueues the call."""
    is_recorded: bool = False
    """An event that has not been recorded counts as passed."""

    def has_ended(self) -> bool:
        is_enqueued = self.is_recorded and (self.enqueued is None or self.enqueued.done())
        return is_enqueued and bool(self.ended.query())

    def await_enqueuing(self) -> None:
        if self.enqueued is not None:
            self.enqueued.result()


class Work(dist.Work):
    def __init__(self, lane: "Lane", call: _Started, outputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._lane, self._call, self._outputs = lane, call, outputs
        self._future: torch.futures.Future[Any] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Holds the current stream. As with NCCL, a timeout holds the host too."""
        if timeout or _watchdog.is_wait_blocking():
            self.block(timeout)
        self._call.await_enqueuing()
        self._lane.current_stream().wait_event(self._call.ended)
        self._call.steps = ()
        self._lane.check()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._call.has_ended()

    def exception(self) -> BaseException | None:
        enqueued = self._call.enqueued
        if enqueued is not None and enqueued.done() and enqueued.exception():
            return enqueued.exception()
        try:
            self._lane.check()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        """As with NCCL, it is complete at once, so its callbacks make their calls in order."""
        if self._future is None:
            self._call.await_enqueuing()
            lane = self._lane
            self._future = torch.futures.Future(
                devices=None if lane.device.type == "cpu" else [lane.device]
            )
            # Whoever uses the result then waits for what this stream holds.
            with lane.devices.stream(lane.side):
                self._future.set_result(self._outputs)
        return self._future

    def block(self, timeout: timedelta | None = None) -> None:
        """Holds the host until the call has ended."""
        if self._lane.is_capturing():
            return
        end = time.monotonic() + timeout.total_seconds() if timeout else None
        while not self.is_completed():
            if end is not None and time.monotonic() > end:
                error = Error(f"the call has not ended within {timeout}")
                error.code = ErrorCode.TIMEOUT
                raise error
            time.sleep(_POLL_SECONDS)


class Lane:
    """Its calls run in the order in which they are made. The first sets the communicator up."""

    def __init__(
        self,
        connect: Callable[[threading.Event], Communicator],
        device: torch.device,
        meet: Callable[[threading.Event, bytes], bytes] | None,
    ) -> None:
        """`meet` is an all-gather of the hosts, for first uses. A link needs none.

        A link's asynchronous calls do not wait for its set-up.
        """
        self.device = device
        self.devices: Any = torch.get_device_module(device)
        self.side = (
            self.devices.Stream()
            if device.type == "cpu"
            else self.devices.Stream(device, priority=-1)
        )
        self._connect = connect
        self._comm: Communicator | None = None
        self._failure: BaseException | None = None
        self._aborted = threading.Event()
        self._vote = None if meet is None else _first_use.Vote(partial(meet, self._aborted))
        # A new thread is on GPU 0, and would make a context there.
        self._thread = ThreadPoolExecutor(1, "jitccl", self.devices.set_device, (device,))
        self._last_handed_over: Future[None] | None = None
        self._unfinished: collections.deque[_Started] = collections.deque()

    def current_stream(self) -> Any:
        return self.devices.current_stream(self.device)

    def is_capturing(self) -> bool:
        return self.device.type != "cpu" and bool(self.devices.is_current_stream_capturing())

    def check(self) -> None:
        if self._comm is not None:
            self._comm.check()

    def communicator(self) -> Communicator:
        if self._comm is None:
            # The peers have given up, so another try would only wait out the deadline.
            if self._failure is not None:
                raise self._failure
            if self.is_capturing():
                raise ArgumentError(
                    "a group's first call cannot be captured; make one before the graph"
                )
            try:
                self._comm = self._connect(self._aborted)
            except BaseException as error:
                self._failure = error
                raise
            self._comm._core.defer_loads(self._vote is not None)
            _watchdog.watch(self._comm)
            if self._aborted.is_set():
                self.abort()
        return self._comm

    def run(self, steps: Sequence[Step], count: Step | None = None) -> None:
        """Enqueues the steps on the current stream. `count` counts one that is not made."""
        self._catch_up()
        self._run(steps, count)

    def start(
        self, steps: Sequence[Step], outputs: list[torch.Tensor], count: Step | None = None
    ) -> Work:
        """Enqueues the steps on the side stream, behind what the current stream holds."""
        call = _Started(steps, steps, self.devices.Event())
        is_capturing = self.is_capturing()
        ready = self.devices.Event()
        ready.record(self.current_stream())
        is_inference = torch.is_inference_mode_enabled()

        def enqueue(may_block: bool) -> None:
            left, call.left = call.left, ()
            with self.devices.stream(self.side), torch.inference_mode(is_inference):
                self.side.wait_event(ready)
                try:
                    self.communicator()
                    if not is_capturing:
                        _first_use.announce(self, call.has_ended)
                    call.left = self._run(left, count, may_block=may_block)
                finally:
                    if not call.left:
                        call.ended.record(self.side)
                        call.is_recorded = True

        # On the simulator a call returns only when it has ended, so a thread is the side stream.
        would_wait = self.device.type == "cpu" or (self._vote is None and self._comm is None)
        needs_thread = (would_wait or self._is_behind()) and not is_capturing
        if not needs_thread:
            self._catch_up()
            enqueue(may_block=False)
        if needs_thread or call.left:
            call.enqueued = self._last_handed_over = self._thread.submit(enqueue, may_block=True)
        if not is_capturing:
            while self._unfinished and self._unfinished[0].has_ended():
                self._unfinished.popleft().steps = ()
            self._unfinished.append(call)
        return Work(self, call, outputs)

    def abort(self) -> None:
        self._aborted.set()
        if self._comm is not None:
            _watchdog.forget(self._comm)
            self._comm.abort()

    def close(self) -> None:
        self._thread.shutdown()
        if self._comm is not None:
            _watchdog.forget(self._comm)
            self._comm.close()
        self._unfinished.clear()

    def _is_behind(self) -> bool:
        return self._last_handed_over is not None and not self._last_handed_over.done()

    def _catch_up(self) -> None:
        if self._last_handed_over is not None:
            self._last_handed_over.exception()  # Its own work raises it.
            self._last_handed_over = None

    def _run(
        self, steps: Sequence[Step], count: Step | None, *, may_block: bool = True
    ) -> Sequence[Step]:
        """A detour waits for the peers' streams. Unless it may, this returns the steps left."""
        comm = self._comm or self.communicator()
        for done, step in enumerate(steps):
            before = _core.counted_calls()
            try:
                try:
                    step(comm)
                    continue
                except _core.LoadDeferred:
                    before = _core.counted_calls()
                if put_off := self._run_first_use(step, comm, may_block):
                    return [put_off, *steps[done + 1 :]]
            except BaseException:
                # Or else this rank's next call would pair with one that its peers did make.
                with suppress(Error):
                    for _ in range(len(steps) - done - (_core.counted_calls() != before)):
                        (count or _count_collective)(comm)
                raise
        return ()

    def _run_first_use(self, step: Step, comm: Communicator, may_block: bool) -> Step | None:
        """Makes a step again, with its load or by a detour. Returns a detour that has to wait."""
        vote = None if self.is_capturing() else self._vote
        with vote.may_load(self) if vote else nullcontext(True) as may_load:
            again = partial(_run_again, step, may_load)
            if not may_load and not may_block:
                return again
            again(comm)
        return None


def _run_again(step: Step, may_load: bool, comm: Communicator) -> None:
    # A detour too makes first uses, but only of what the process has loaded already.
    comm._core.defer_loads(False)
    try:
        step(comm if may_load else cast(Communicator, Detour(comm)))
    finally:
        comm._core.defer_loads(True)


def _count_collective(comm: Communicator) -> None:
    _calls.count_operation(comm._core, comm.world_size, "barrier", {})

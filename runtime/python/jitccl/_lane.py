"""A communicator of the back end, with the side stream of its asynchronous calls."""

# PyTorch is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any, allow-untyped-decorators

import collections
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from . import _calls, _core, _watchdog
from .communicator import Communicator
from .errors import Error, ErrorCode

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


class Work(dist.Work):
    """An asynchronous call. It keeps the call's tensors alive until a stream has waited for it."""

    def __init__(
        self, lane: "Lane", steps: Sequence[Step], outputs: list[torch.Tensor], blocks: bool
    ) -> None:
        super().__init__()
        self._lane = lane
        self._outputs = outputs
        self._blocks = blocks
        self._future: torch.futures.Future[Any] | None = None
        self.steps: Sequence[Step] | None = steps
        self.ended = lane.devices.Event()
        self.enqueued: Future[None] | None = None
        """It is set if another thread enqueues the call."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Holds the current stream. As with NCCL, a timeout holds the host too."""
        if timeout or self._blocks or _watchdog.is_wait_blocking():
            self._block(timeout)
        if self.enqueued is not None:
            self.enqueued.result()
        self._lane.current_stream().wait_event(self.ended)
        self.steps = None
        self._lane.check()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return (self.enqueued is None or self.enqueued.done()) and bool(self.ended.query())

    def exception(self) -> BaseException | None:
        if self.enqueued is not None and self.enqueued.done() and self.enqueued.exception():
            return self.enqueued.exception()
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
            if self.enqueued is not None:
                self.enqueued.result()
            lane = self._lane
            self._future = torch.futures.Future(
                devices=None if lane.device.type == "cpu" else [lane.device]
            )
            # Whoever uses the result then waits for what this stream holds.
            with lane.devices.stream(lane.side):
                self._future.set_result(self._outputs)
        return self._future

    def _block(self, timeout: timedelta | None) -> None:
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
        connect: Callable[[], Communicator],
        device: torch.device,
        *,
        connects_aside: bool = False,
    ) -> None:
        """With `connects_aside`, an asynchronous call does not wait for set-up."""
        self.device = device
        self.devices: Any = torch.get_device_module(device)
        self.side = (
            self.devices.Stream()
            if device.type == "cpu"
            else self.devices.Stream(device, priority=-1)
        )
        self._connect = connect
        self._connects_aside = connects_aside
        self._comm: Communicator | None = None
        self._failure: BaseException | None = None
        self._thread = ThreadPoolExecutor(1, "jitccl")
        self._last_handed_over: Future[None] | None = None
        self._unfinished: collections.deque[Work] = collections.deque()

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
            try:
                self._comm = self._connect()
            except BaseException as error:
                self._failure = error
                raise
            _watchdog.watch(self._comm)
        return self._comm

    def run(self, steps: Sequence[Step], count: Step | None = None) -> None:
        """Enqueues the steps on the current stream. `count` counts one that is not made."""
        self._catch_up()
        self._run(steps, count)

    def start(
        self,
        steps: Sequence[Step],
        outputs: list[torch.Tensor],
        count: Step | None = None,
        *,
        blocks: bool = False,
    ) -> Work:
        """Enqueues the steps on the side stream, behind what the current stream holds."""
        work = Work(self, steps, outputs, blocks)
        is_capturing = self.is_capturing()
        ready = self.devices.Event()
        ready.record(self.current_stream())
        is_inference = torch.is_inference_mode_enabled()

        def enqueue() -> None:
            with self.devices.stream(self.side), torch.inference_mode(is_inference):
                self.side.wait_event(ready)
                try:
                    self._run(steps, count)
                finally:
                    work.ended.record(self.side)

        # On the simulator a call returns only when it has ended, so a thread is the side stream.
        would_wait = self.device.type == "cpu" or (self._connects_aside and self._comm is None)
        if (would_wait or self._is_behind()) and not is_capturing:
            work.enqueued = self._last_handed_over = self._thread.submit(enqueue)
        else:
            self._catch_up()
            enqueue()
        if not is_capturing:
            while self._unfinished and self._unfinished[0].is_completed():
                self._unfinished.popleft().steps = None
            self._unfinished.append(work)
        return work

    def abort(self) -> None:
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

    def _run(self, steps: Sequence[Step], count: Step | None) -> None:
        comm = self._comm or self.communicator()
        before = _core.counted_calls()
        try:
            for step in steps:
                step(comm)
        except BaseException:
            # Or else this rank's next call would pair with one that its peers did make.
            with suppress(Error):
                for _ in range(len(steps) - (_core.counted_calls() - before)):
                    (count or _count_collective)(comm)
            raise


def _count_collective(comm: Communicator) -> None:
    _calls.count_operation(comm._core, comm.world_size, "barrier", {})

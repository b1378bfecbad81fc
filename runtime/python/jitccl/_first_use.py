"""Keeps a call's first use of a kernel from waiting for the process's other calls.

The driver loads a kernel only once all running ones have ended. But an asynchronous call, such as
an `irecv`, may be waiting for a peer that answers it only after this call.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 1
_PAUSE_SECONDS = 30
"""After a wait in vain, a group does not wait again for so long."""
_POLL_SECONDS = 0.001

_changed = threading.Condition()
_loading = 0


@contextmanager
def between_loads() -> Iterator[None]:
    """For a thread that is about to launch calls which were made before it had a communicator."""
    with _changed:
        _changed.wait_for(lambda: _loading == 0)
        yield


@contextmanager
def _counted_as_loading() -> Iterator[None]:
    global _loading
    with _changed:
        _loading += 1
    try:
        yield
    finally:
        with _changed:
            _loading -= 1
            _changed.notify_all()


class Vote:
    """Decides whether all ranks of a group can load a kernel now."""

    def __init__(self, all_gather: Callable[[bytes], bytes]) -> None:
        self._all_gather = all_gather
        self._next_wait = 0.0

    @contextmanager
    def may_load(self, is_busy: Callable[[], bool]) -> Iterator[bool]:
        """Collective. `is_busy` says whether other calls of this process are under way."""
        # A peer may need this rank's first message to get here, so nothing is held back before.
        self._all_gather(b"here")
        start = time.monotonic()
        waits = start >= self._next_wait
        while waits and is_busy() and time.monotonic() < start + _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
        with _counted_as_loading():
            if not any(self._all_gather(bytes([is_busy()]))):
                yield True
                return
        if waits:
            self._next_wait = time.monotonic() + _PAUSE_SECONDS
        yield False

"""Keeps a call's first use of a kernel from waiting for the process's other calls.

The driver loads a kernel only once all running ones have ended. But an asynchronous call, such as
an `irecv`, may be waiting for a peer that answers it only after this call.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import _core

_PATIENCE_SECONDS = 1
_PAUSE_SECONDS = 30
"""After a wait in vain, a group does not wait again for so long."""
_POLL_SECONDS = 0.001
_DETOURS_TO_WARN = 100

_changed = threading.Condition()
_loading = 0
_latest_calls: weakref.WeakKeyDictionary[object, Callable[[], bool]] = weakref.WeakKeyDictionary()


def announce(lane: object, has_ended: Callable[[], bool]) -> None:
    """Comes before an asynchronous call is launched, and waits for any load to end."""
    with _changed:
        while _loading:
            _changed.wait()
        _latest_calls[lane] = has_ended


def _are_others_busy(lane: object) -> bool:
    with _changed:
        return not all(ended() for other, ended in _latest_calls.items() if other is not lane)


@contextmanager
def _holding_back_launches() -> Iterator[None]:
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
        self._detours = 0

    @contextmanager
    def may_load(self, lane: object) -> Iterator[bool]:
        """Collective. The earlier calls of `lane` do not count, since this one follows them."""
        # A peer may need a message of this rank's to get here, so nothing is held back before.
        self._all_gather(b"here")
        start = time.monotonic()
        waits = start >= self._next_wait
        while waits and _are_others_busy(lane) and time.monotonic() < start + _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
        with _holding_back_launches():
            if not any(self._all_gather(bytes([_are_others_busy(lane)]))):
                yield True
                return
        if waits:
            self._next_wait = time.monotonic() + _PAUSE_SECONDS
        self._detours += 1
        if self._detours == _DETOURS_TO_WARN:
            _core.warn(
                f"{_DETOURS_TO_WARN} collectives of a group have taken a slower way, as their "
                "kernel cannot be loaded while an asynchronous call is pending. Make each such "
                "call once before the irecv or isend"
            )
        yield False

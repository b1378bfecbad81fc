"""Ends the process when a communicator of the back end fails, as PyTorch does for NCCL.

A graph's replay raises nothing, so without this a program could go on with NaN for good.
"""

import os
import sys
import threading
import time
import weakref

from .communicator import Communicator
from .errors import Error, ErrorCode

_POLL_SECONDS = 0.05
_TIME_TO_ABORT = 10
"""A peer has aborted the group. This rank gets so many seconds to do likewise, and carry on."""

_lock = threading.Lock()
_watched: weakref.WeakKeyDictionary[Communicator, float | None] = weakref.WeakKeyDictionary()
"""When each was first seen to have been aborted by a peer."""
_thread: threading.Thread | None = None


def is_wait_blocking() -> bool:
    return os.environ.get("TORCH_NCCL_BLOCKING_WAIT", "").lower() in ("1", "y", "yes", "t", "true")


def watch(comm: Communicator) -> None:
    global _thread
    # With these settings, NCCL's failures are left for the program to catch.
    if is_wait_blocking() or os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") in ("0", "2"):
        return
    with _lock:
        _watched[comm] = None
        if _thread is None or not _thread.is_alive():
            _thread = threading.Thread(target=_run, name="jitccl watchdog", daemon=True)
            _thread.start()


def forget(comm: Communicator) -> None:
    with _lock:
        _watched.pop(comm, None)


def _run() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            _check_all()


def _check_all() -> None:
    for comm, since in list(_watched.items()):
        try:
            comm.check()
        except Error as error:
            if error.code == ErrorCode.ABORTED:
                continue  # Ctrl-C has done it, and raises KeyboardInterrupt.
            if "aborted the communicator" in str(error):
                _watched[comm] = since = since or time.monotonic()
                if time.monotonic() < since + _TIME_TO_ABORT:
                    continue
            print(
                f"jitccl: rank {comm.rank} of a process group ends: {error}",
                file=sys.stderr,
                flush=True,
            )
            os.abort()

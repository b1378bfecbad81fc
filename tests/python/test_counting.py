"""Whatever a call raises, it counts once, so that no later call pairs with an earlier one."""

import threading
import time

import numpy as np
import pytest

import jitccl
from ranks import needs_simulator, on_threads

pytestmark = needs_simulator


def ones():
    return np.ones((4, 8), np.float32)


class Interrupted:
    """An array at whose first use the user presses Ctrl-C."""

    def __getattr__(self, _):
        raise KeyboardInterrupt


def huge():
    return np.broadcast_to(np.float32(1), (1 << 58,))


def fail(*_):
    raise ZeroDivisionError


def in_callback(comm):
    comm.overlap_all_gather(ones()[:2], ones(), lambda: comm.all_reduce(1))


# These raise before the library sees the call.
EARLY = {
    "a scalar": (TypeError, lambda c: c.all_reduce(np.float32(1))),
    "an unknown keyword": (TypeError, lambda c: c.all_reduce(ones(), opp="sum")),
    "an unknown keyword of a GEMM": (TypeError, lambda c: c.gemm_all_reduce(ones(), ones(), b=1)),
    "an argument too many": (TypeError, lambda c: c.barrier(1)),
    "no memory for the result": (MemoryError, lambda c: c.all_gather(huge())),
    "a number that is none": (TypeError, lambda c: c.broadcast(ones(), root="0")),
    "a number too large": (TypeError, lambda c: c.all_to_all(ones(), dim=1 << 40)),
    "no callback": (TypeError, lambda c: c.overlap_all_gather(ones(), ones(), multiprocessors=1)),
    "an interrupt": (KeyboardInterrupt, lambda c: c.all_reduce(Interrupted())),
    "a refusal of the binding's": (jitccl.ArgumentError, lambda c: c.all_reduce(ones().T)),
}
LATE = {
    "a refusal of the library's": (jitccl.ArgumentError, lambda c: c.broadcast(ones(), root=9)),
    "a callback's": (ZeroDivisionError, lambda c: c.overlap_gemm_reduce_scatter(ones(), fail)),
}


@pytest.mark.parametrize("case", EARLY)
def test_a_call_that_raises_on_one_rank_fails_the_next(case):
    kind, call = EARLY[case]

    def body(comm):
        if comm.rank == 0:
            with pytest.raises(kind):
                call(comm)
        with pytest.raises(jitccl.Error) as caught:
            comm.all_reduce(ones())
        return caught.value.code

    assert on_threads(2, body) == [jitccl.ErrorCode.MISMATCH] * 2


@pytest.mark.parametrize("case", EARLY | LATE)
def test_a_call_that_raises_counts_as_one_that_the_library_refuses(case):
    kind, call = (EARLY | LATE)[case]

    def body(comm):
        comm.overlap_gemm_reduce_scatter(ones(), print)  # Its kernels are loaded together.
        with pytest.raises(kind if comm.rank == 0 else jitccl.ArgumentError):
            call(comm) if comm.rank == 0 else comm.all_reduce(ones(), op="bit_or")
        return comm.all_reduce(ones()).max()

    assert on_threads(2, body) == [2, 2]


def test_calls_that_meet_no_peer_do_not_count():
    def body(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError):
                comm.gemm(ones(), ones(), b=1)
            with pytest.raises(TypeError):
                in_callback(comm)
        else:
            comm.overlap_all_gather(ones()[:2], ones(), list)
        return comm.all_reduce(ones()).max()

    assert on_threads(2, body) == [2, 2]


SENDS = {
    "an unknown keyword": lambda c: c.send(ones(), to=1, tag=0),
    "no tensor": lambda c: c.send_recv([1], to=1, source=-5),
    "no receiver": lambda c: c.send(ones(), dst=1),
    "a receiver that is no number": lambda c: c.send(ones(), "1"),
    "a sender that does not exist": lambda c: c.send_recv(ones(), to=1, source=9),
}


@pytest.mark.parametrize("case", SENDS)
@pytest.mark.parametrize("is_mutual", [False, True])
def test_a_send_that_raises_counts_once_on_its_link(case, is_mutual):
    def body(comm):
        if comm.rank == 0:
            with pytest.raises((TypeError, jitccl.ArgumentError)):
                SENDS[case](comm)
        elif is_mutual:
            with pytest.raises(TypeError):
                comm.recv(ones(), 0, tag=0)
        assert comm.all_reduce(ones()).max() == 2
        return comm.send(ones() * 5, 1) if comm.rank == 0 else comm.recv(ones(), 0).max()

    if is_mutual:
        assert on_threads(2, body) == [None, 5]
    else:
        with pytest.raises(jitccl.Error) as caught:
            on_threads(2, body)
        assert caught.value.code == jitccl.ErrorCode.MISMATCH


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        (lambda c: c.empty(2.5, dtype="f4"), lambda c: c.empty(2, dtype="f4")),
        (lambda c: c.empty(-1, dtype="f4"), lambda c: c.empty(2, dtype="f4")),
        (lambda c: c.empty(1 << 50, dtype="f4"), lambda c: c.empty(2, dtype="f4")),
        (lambda c: c.register(ones().T), lambda c: c.register(ones())),
        (lambda c: c.prepare("barrier"), lambda c: c.prepare("barrier", "f32")),
        (lambda c: c.prepare("barrier", "f33"), lambda c: c.prepare("barrier", "f32")),
    ],
)
def test_a_step_on_the_host_that_raises_on_one_rank_raises_on_all(wrong, right):
    def body(comm):
        with pytest.raises((TypeError, jitccl.Error)) as caught:
            (wrong if comm.rank == 0 else right)(comm)
        x = comm.empty(2, dtype="f4")
        x[...] = 1
        assert comm.all_reduce(x, x).tolist() == [2, 2]
        return caught.value

    _, peers = on_threads(2, body)
    assert (peers.code, peers.rank) == (jitccl.ErrorCode.PEER_FAILED, 0)


def test_a_refused_call_leaves_a_failure_for_close_to_raise():
    aborted = threading.Event()

    def body(comm):
        if comm.rank == 1:
            comm.abort()
            return aborted.set()
        aborted.wait()
        time.sleep(0.3)
        with pytest.raises(TypeError):
            comm.all_reduce(ones(), opp="sum")
        with pytest.raises(TypeError):
            comm.empty(2.5, dtype="f4")
        with pytest.raises(jitccl.Error, match="rank 1 aborted"):
            comm.close()

    on_threads(2, body)


def test_after_a_failure_a_call_with_a_bad_shape_writes_nothing():
    def body(comm):
        comm.abort()
        memory = np.zeros(4000, np.float32)
        for call in (
            lambda: comm.all_gather(np.ones(1000, np.float32), memory[:4], dim=3),
            lambda: comm.reduce_scatter(np.ones(1001, np.float32), memory[:4]),
            lambda: comm.overlap_reduce_scatter(np.ones(1001, np.float32), memory[:4], list),
            lambda: comm.gemm_reduce_scatter(
                np.ones((99, 8), "f2"), np.ones((8, 8), "f2"), memory[:4].view("f2")
            ),
        ):
            with pytest.raises(jitccl.Error):
                call()
        comm.close()
        return memory.any()

    assert on_threads(2, body) == [False, False]


def test_a_failure_that_a_callback_passes_on_poisons_the_output():
    def body(comm):
        out = ones()
        with pytest.raises(jitccl.Error, match="aborted"):
            comm.overlap_gemm_reduce_scatter(out, lambda _: (comm.abort(), comm.check()))
        comm.close()
        return np.isnan(out).all()

    assert on_threads(1, body) == [True]

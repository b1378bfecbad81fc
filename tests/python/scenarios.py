"""Programs for two ranks that fail in some way. test_failures.py runs each as processes.

Usage: scenarios.py NAME GROUP RANK. A rank prints a word to say how far it has come, and reads a
line where it has to wait for the test.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import pytest

import jitccl

IS_SIMULATED = os.environ["JITCCL_DEVICE"].startswith("sim")
if not IS_SIMULATED:
    import torch


def join(timeout=3600, **options):
    options = {"workspace_bytes": 4 << 20, "timeout": timeout, "device_index": 0} | options
    return jitccl.Communicator.join(sys.argv[2], int(sys.argv[3]), 2, **options)


def say(word):
    print(word, flush=True)


def ones(count=8):
    return np.ones(count, "f4") if IS_SIMULATED else torch.ones(count, device="cuda")


def reduce(comm, out=None):
    result = comm.all_reduce(ones(), out)
    comm.synchronize()
    return result.tolist()


def until(condition):
    while not condition():
        time.sleep(0.002)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed_with_a_child_alive(rank):
    comm = join()
    reduce(comm)
    if rank == 1:
        if os.fork() == 0:
            input()  # It holds the rank's sockets until the test is over.
            os._exit(0)
        die()
    out = ones()
    with pytest.raises(jitccl.Error, match="lost rank 1") as caught:
        reduce(comm, out)
    assert (caught.value.code, caught.value.rank) == (jitccl.ErrorCode.PEER_FAILED, 1)
    assert np.isnan(out.tolist()).all()
    comm.close()


def killed_unnoticed(rank):
    comm = join()
    reduce(comm)
    if rank == 1:
        die()
    input()
    with pytest.raises(jitccl.Error, match="lost rank 1"):
        comm.close()
    comm.close()


def killed_while_an_exception_is_raised(rank):
    with pytest.raises(ZeroDivisionError), join() as comm:
        reduce(comm)
        if rank == 1:
            die()
        input()
        raise ZeroDivisionError


def suspended(rank):
    with join(timeout=2) as comm:
        for call in (reduce, jitccl.Communicator.reclaim):
            call(comm)
            say("ready")
            if rank == 1:
                input()
            call(comm)
        assert reduce(comm) == [2] * 8


def holds_a_file_lock():
    with open("/proc/locks") as locks:
        return any(str(os.getpid()) in line.split() for line in locks)


def stopped_in_a_compile(rank):
    def stop():
        until(holds_a_file_lock)
        os.kill(os.getpid(), signal.SIGSTOP)

    ones()  # On a busy GPU, PyTorch's first kernel can take longer than the deadline.
    if rank == 1:
        os.environ["JITCCL_CACHE_DIR"] = tempfile.mkdtemp()
        threading.Thread(target=stop).start()
    with join(timeout=2) as comm:
        with pytest.raises(jitccl.Error) as caught:
            reduce(comm)
        assert (caught.value.code, caught.value.rank) == (jitccl.ErrorCode.TIMEOUT, 1)
        say("failed")


def interrupted(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    time.sleep(0.2)  # jitccl looks for a new handler ten times a second.
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        wait()


def interrupted_in_set_up(rank):
    if rank == 0:
        interrupted(join)


def interrupted_in(call, rank):
    with join() as comm:
        call(comm)
        if rank == 0:
            interrupted(lambda: call(comm))
            return
        with pytest.raises(jitccl.Error, match="interrupted") as caught:
            until(comm.check)
        assert caught.value.rank == 0


def interrupted_on_the_host(rank):
    interrupted_in(jitccl.Communicator.reclaim, rank)


def interrupted_in_a_kernel(rank):
    interrupted_in(reduce, rank)


def interrupted_before_the_wait(rank):
    """The signal comes while a callback keeps the main thread in a call that has yet to wait."""
    with join() as comm:
        out = ones(16).reshape(2, 8)
        comm.overlap_gemm_reduce_scatter(out, bool)
        if rank == 1:
            with pytest.raises(jitccl.Error, match="interrupted"):
                until(comm.check)
            return

        def swallow(_chunk):
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)

        with pytest.raises(jitccl.Error, match="interrupted"):
            comm.overlap_gemm_reduce_scatter(out, swallow, chunks=1)
            ones().tolist()  # On a GPU, this is what waits.
            comm.check()


def going_on_after_an_interrupt(rank):
    with join() as comm:
        reduce(comm)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(1.2 * rank)
        assert reduce(comm) == [2] * 8


def closing_one_of_two_after_a_failure(rank):
    failed, healthy = join(), join()
    for comm in (failed, healthy):
        reduce(comm)
    if rank == 0:
        time.sleep(0.3)
        failed.abort()
        failed.close()
    assert reduce(healthy) == [2] * 8


def aborted_while_closing(rank):
    comm = join()
    reduce(comm)
    if rank == 1:
        say("stopping")
        os.kill(os.getpid(), signal.SIGSTOP)
    input()
    comm.abort()
    threading.Timer(0.5, comm.abort).start()
    comm.close()


def as_a_forked_worker(rank):
    def work():
        global kept
        kept = join()
        reduce(kept)
        if rank == 0:
            time.sleep(2)
            kept.close()

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def with_a_handler_of_its_own(rank):
    with join() as comm:
        reduce(comm)
        signal.signal(signal.SIGINT, lambda *_: None)
        if rank == 0:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        time.sleep(1.5 * rank)
        assert reduce(comm) == [2] * 8


def closed_by_another_thread(rank):
    comm = join()
    reduce(comm)
    if rank == 0:
        threading.Timer(0.2, comm.close).start()
    with pytest.raises(jitccl.Error, match="rank 0 aborted"):
        reduce(comm) if rank == 0 else until(comm.check)


def stopped_in_the_midst_of_a_call(rank):
    count = 1 << 20
    comm = join(timeout=1)
    out = comm.empty(2 * count, dtype="f4")
    comm.all_gather(ones(count), out)
    out[:] = 0
    comm.barrier()

    def stop():
        until(lambda: out[count + 1000] != 0)
        os.kill(os.getpid(), signal.SIGSTOP)

    if rank == 1:
        threading.Thread(target=stop).start()
    with pytest.raises(jitccl.Error):
        comm.all_gather(ones(count), out)
    say("failed")
    comm.close()
    out[:] = -7
    input()
    assert (out == -7).all()


def shared_mappings():
    with open("/proc/self/maps") as maps:
        return sum("memfd:" in line for line in maps)


def closed_long_before_the_peer(rank):
    before = shared_mappings()
    with join(transport="ipc") as comm:
        comm.empty(1 << 20, dtype="f4")
        if rank == 1:
            input()
    say("closed")
    until(lambda: shared_mappings() == before)


def forking(rank):
    with join() as comm:
        reduce(comm)
        if (child := os.fork()) == 0:
            with pytest.raises(jitccl.ArgumentError, match="forked child"):
                comm.check()
            return  # It closes its copy, and ends in the ordinary way.
        assert os.waitpid(child, 0)[1] == 0
        comm.reclaim()
        assert reduce(comm) == [2] * 8


def ending_with_daemon_threads(rank):
    comm = join()
    reduce(comm)
    threading.Thread(target=until, args=(comm.check,), daemon=True).start()
    threading.Thread(
        target=lambda: all(not comm.check() for _ in iter(int, 1)), daemon=True
    ).start()
    time.sleep(0.1)


def with_a_bad_option_on_one_rank(rank):
    for options, kind in [({"transport": "pigeon"}, ValueError), ({"pigeon": 1}, TypeError)]:
        with pytest.raises(kind if rank == 1 else jitccl.Error, match="pigeon"):
            join(**(options if rank == 1 else {}))


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[3]))

"""What the checks of both engines share. They are started as SCRIPT CHECK STORE RANK WORLD."""

import collections
import contextlib
import os
import re
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch

import jitccl
from jitccl import _core, _engine_trial
from jitccl._operators import Target

CHECK, STORE = sys.argv[1:3]
MODEL = os.environ["MODEL_FOLDER"]
QUESTION = "What is the capital of France, and what is it known for?"
NEW_TOKENS = 24
RANK, WORLD = map(int, sys.argv[3:])
IS_SIMULATED = os.environ["JITCCL_DEVICE"].startswith("sim")
LOCAL_RANK = RANK if IS_SIMULATED else RANK % torch.cuda.device_count()
DEVICE = torch.device("cpu" if IS_SIMULATED else f"cuda:{LOCAL_RANK}")
BACK_END = os.environ.get("ENGINE_BACK_END", "gloo")

if not IS_SIMULATED:
    os.environ["NCCL_HOSTID"] = f"host{RANK}"  # Or else NCCL refuses ranks that share a GPU.
    torch.cuda.set_device(DEVICE)


def every(*shape, dtype=torch.bfloat16):
    """Each rank's tensor of small whole numbers, and this rank's own copy."""
    tensors = [torch.randint(-2, 3, shape).to(DEVICE, dtype) for _ in range(WORLD)]
    return tensors, tensors[RANK].clone()


def equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@contextlib.contextmanager
def launching(**expected):
    """The block must make exactly these calls of jitccl's core. It gets a list of them."""
    before = _core.counted_calls()
    with mock.patch.object(Target, "enqueue", autospec=True, side_effect=Target.enqueue) as enqueue:
        yield enqueue.call_args_list
    made = collections.Counter(call.args[1] for call in enqueue.call_args_list)
    # The core's own count also has the plain all-reduces, which take a shorter way to it.
    made["all_reduce"] += _core.counted_calls() - before - made.total()
    assert made == collections.Counter(expected), made


@contextlib.contextmanager
def counted_step(**expected):
    """The log then shows that a model's step was checked."""
    with launching(**expected):
        yield
    print("The step made the expected calls.", flush=True)


@contextlib.contextmanager
def compiling_nothing(comm):
    counters = comm.counters()
    yield
    assert comm.counters() == counters


def engine_winning_from(size):
    """Lets the trial at start-up run, on a clock that only jitccl's calls move."""
    clock = mock.Mock(perf_counter=_core.counted_calls)
    return mock.patch.multiple(_engine_trial, sizes_for=lambda _: (2 * size, size), time=clock)


def shared_bytes():
    """The simulator's device memory is shared memory."""
    return 1024 * int(re.search(r"RssShmem:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def sleeping(group, comm, fall_asleep):
    """The block is to wake the engine. Until then the workspace must be gone."""
    inputs, own = every(512, 1024)
    equal(group.all_reduce(own.clone()), sum(inputs))
    before = shared_bytes()
    fall_asleep()
    # Only the pages that were touched count, and the sum has gone through them.
    assert before > own.nbytes and shared_bytes() < before / 10, (before, shared_bytes())
    with pytest.raises(jitccl.Error, match="suspended"):
        comm.barrier()
    yield
    with compiling_nothing(comm), launching(all_reduce=1):
        equal(group.all_reduce(own), sum(inputs))


def lose_rank_1(comm):
    """Rank 0 ignores the failure, as a replayed graph would, so only the watchdog can end it."""
    comm.barrier()
    comm.synchronize()
    if RANK == 1:
        os._exit(0)
    with contextlib.suppress(jitccl.Error):
        comm.all_reduce(torch.ones(8))
    time.sleep(100)


def fp8_forms(calls):
    """The scales that each call of the fused norm had."""
    names = ("static_scale", "token_scales", "block_scales")
    given = [zip(names, call.args[-3:], strict=True) for call in calls]
    return [next((name for name, it in scales if it is not None), None) for scales in given]


def within_a_step(got, expected, share=0.01):
    """Dividing by a scale and multiplying by its reciprocal can round a tie to either side."""
    assert got.dtype == expected.dtype and got.shape == expected.shape
    steps = (got.view(torch.uint8).int() - expected.view(torch.uint8).int()).abs()
    assert steps.max() <= 1 and steps.float().mean() <= share, (steps.max(), steps.sum())


def normed(total, weight, eps):
    wide = total.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(total.dtype)

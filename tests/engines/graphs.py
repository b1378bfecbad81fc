"""The checks of graphs that both engines share. On the simulator, plain calls stand in for one."""

import contextlib
import math
import os
import time
from unittest import mock

import pytest
import torch

import jitccl
from common import BACK_END, IS_SIMULATED, RANK, compiling_nothing, equal, every, launching, normed
from jitccl import _engine_trial

# At smaller sizes some kernels go through the mailbox, and would not try to reach the tensors.
TOKENS, HIDDEN, EPS = 64 if IS_SIMULATED else 2048, 1024, 1e-5
SIZES = [TOKENS - 6, 6]
CALLS = {"reduce_scatter": 1, "all_gather_v": 1, "reduce_scatter_v": 1, "all_reduce_rmsnorm": 1}

if BACK_END == "gloo":
    mock.patch.object(_engine_trial, "sizes_for", lambda _: ()).start()  # Gloo is no rival.


def check_the_trial(group, own):
    """Whichever has won, the ranks agree, and a call goes where the limit says."""
    assert torch.distributed.get_backend(group.device_group) == "nccl"
    limits = [None, None]
    torch.distributed.all_gather_object(limits, own.limits, group.cpu_group)
    assert limits[0] == limits[1]
    for size in _engine_trial.sizes_for(own.comm):
        inputs, x = every(size // 2)
        with launching(all_reduce=int(size < own.limits["all_reduce"])):
            equal(group.all_reduce(x), sum(inputs))
    own.limits = dict.fromkeys(own.limits, math.inf)  # The graph then has only jitccl's calls.


class Graph:
    """An engine's step, captured on ordinary tensors. A subclass makes the engine's calls."""

    def __init__(self, group, own, capturing, **calls):
        if BACK_END == "nccl":
            check_the_trial(group, own)
        self.group, self.comm = group, own.comm
        self.x, self.residual = every(TOKENS, HIDDEN)[1], every(TOKENS, HIDDEN)[0][0]
        self.weight = every(HIDDEN)[0][0]
        self.make_layers()
        with compiling_nothing(own.comm), contextlib.nullcontext() if IS_SIMULATED else capturing():
            self.step()  # The engines warm up on the capture's stream too.
            group.barrier()
            with launching(**CALLS, **calls), self.recording():
                self.results = self.step()

    def recording(self):
        if IS_SIMULATED:
            return contextlib.nullcontext()
        self.graph = torch.cuda.CUDAGraph()
        return torch.cuda.graph(self.graph, stream=torch.cuda.current_stream())

    def replay(self):
        if IS_SIMULATED:
            with contextlib.suppress(jitccl.Error):  # A replay raises nothing.
                self.results = self.step()
        else:
            with launching():
                self.graph.replay()

    def on_the_host(self):
        return [it.cpu() for it in self.results]

    def expected(self, inputs):
        total = sum(inputs)
        parts = [it[:size] for it, size in zip(inputs, SIZES, strict=True)]
        gathered = [torch.cat(inputs, -1), torch.cat(parts)]
        scattered = [total.chunk(2)[RANK], total.split(SIZES)[RANK]]
        return [total + self.residual, total, *gathered, *scattered]

    def check_a_step(self):
        inputs, own = every(TOKENS, HIDDEN)
        self.x.copy_(own)
        out, *rest = self.serve()
        print("Tokens were handed on.", flush=True)
        expected = [it.cpu() for it in self.expected(inputs)]
        equal(rest, expected)
        torch.testing.assert_close(out, normed(expected[0], self.weight.cpu(), EPS))

    def sleep_and_abort(self):
        self.check_a_step()
        self.check_a_step()
        with self.asleep(), pytest.raises(jitccl.Error, match="suspended"):
            self.comm.barrier()
        self.check_a_step()
        self.group.barrier()
        if RANK == 1:
            time.sleep(0.5)  # Rank 0 is then within its replay.
            self.comm.abort()
        with pytest.raises(jitccl.Error, match="aborted"):
            self.serve()
        assert IS_SIMULATED or all(it.isnan().any() for it in self.on_the_host())

    def peer_dies(self):
        """The step must raise, unless the watchdog has ended the process first."""
        self.check_a_step()
        self.group.barrier()
        if RANK == 1:
            time.sleep(0.5)
            os._exit(0)
        with contextlib.suppress(jitccl.Error):
            self.check_a_step()
        time.sleep(20)

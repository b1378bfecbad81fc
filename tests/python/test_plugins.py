"""The parts of the engines' plugins that need no engine. tests/engines/run.sh tests the rest."""

import contextlib
import math
import multiprocessing
import os
import signal
import time
from unittest import mock

import pytest

import jitccl
from jitccl import _plugins
from ranks import WORLD, needs_gpu, on_processes, start_torch
from tensors import equal, every, needs_device

pytestmark = needs_device


def test_an_engine_of_another_release_runs_without_the_plugin(monkeypatch, capsys):
    monkeypatch.setattr(_plugins.importlib.metadata, "version", lambda _: "0.360.1")
    _plugins.for_vllm()
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("JITCCL_PLUGIN", " On ")
    _plugins.for_vllm()
    assert "is for release 0.36 and not 0.360.1" in capsys.readouterr().err
    monkeypatch.setenv("JITCCL_PLUGIN", "maybe")
    with pytest.raises(ValueError, match="JITCCL_PLUGIN: unknown value 'maybe'"):
        _plugins.for_sglang()


@on_processes
def test_the_engine_keeps_only_the_largest_sizes_at_which_it_is_faster_on_all_ranks(comm):
    import torch

    from jitccl import _engine_trial

    def limit(slow_sizes):
        """Only the calls move the clock, and only rank 1 ever finds the engine slow."""
        clock = [0]

        def theirs(tensor):
            clock[0] += 100 if tensor.nbytes in slow_sizes and comm.rank == 1 else 0

        def ours(tensor):
            clock[0] += 1

        own = mock.Mock(device=comm.device, world_size=comm.world_size, all_reduce=ours)
        timer = mock.Mock(perf_counter=lambda: clock[0])
        with mock.patch.multiple(_engine_trial, time=timer, sizes_for=lambda _: (512, 128, 32)):
            return _engine_trial.first_lost_size(own, None, "all_reduce", theirs, torch.float16)

    assert [limit(slow) for slow in [(), (32,), (128,), (512,)]] == [32, 128, 512, math.inf]


@contextlib.contextmanager
def joined(device):
    """It gives a group of an engine that has no collectives of its own, and that may sleep."""
    import torch

    from jitccl import _engine_group

    engine = _engine_group.Engine(
        None, None, None, False, torch.float32, is_batch_invariant=True, may_sleep=True
    )
    world = torch.distributed.group.WORLD
    with mock.patch.dict("os.environ", JITCCL_WORKSPACE_SIZE="4M", JITCCL_TRANSPORT=""):
        group = _engine_group.join("tp:0", world, torch.device(device), engine)
    with contextlib.closing(group):
        yield group


@on_processes
def test_a_group_has_its_kernels_from_the_start_and_ranks_agree_on_uneven_sizes(comm):
    import torch

    from jitccl import _engine_norm

    with joined(comm.device) as group:
        counters = group.comm.counters()
        sizes, ones = [3, 0], torch.ones(3, 8, device=comm.device)
        part = ones[: sizes[comm.rank]]
        assert group.all_gather(part, sizes).equal(ones)
        assert group.reduce_scatter(ones, sizes).equal(2 * part)
        out, total = _engine_norm.all_reduce_rmsnorm(ones, ones, ones[0], 0.0, True, "tp:0")
        torch.testing.assert_close((out, total), (2 * ones, 3 * ones))
        assert group.comm.counters() == counters
        for limit in (ones.nbytes, ones.nbytes + 1):
            group.limits["all_gather"] = limit
            assert group.all_gathers(part, sizes) == (limit > ones.nbytes)


@on_processes
def test_a_group_sleeps_only_if_all_its_ranks_do(comm):
    import torch

    from jitccl import _engine_group

    with joined(comm.device) as group:
        ones = torch.ones(8, device=comm.device)
        _engine_group.suspend_within([comm.rank])
        assert group.all_reduce(ones).equal(2 * ones)
        _engine_group.suspend_within([0, 1])
        with pytest.raises(jitccl.Error, match="suspended"):
            group.all_reduce(ones)
        _engine_group.resume_within([0, 1])
        assert group.all_reduce(ones).equal(2 * ones)


class Step:
    """A graph of a group's calls on ordinary tensors."""

    def __init__(self, group):
        import torch

        from jitccl import _engine_norm

        self.comm = group.comm
        self.x = x = torch.zeros(1024, 1024, device=self.comm.device)
        self.ones = ones = torch.ones_like(x)  # The graph reads it, and does not keep it alive.
        counters = self.comm.counters()
        self.graph = torch.cuda.CUDAGraph()
        # An operator's first call imports so much that the ranks could miss each other's capture.
        _engine_norm.all_reduce_rmsnorm(x, ones, ones[0], 0.0, False, "tp:0")
        torch.distributed.barrier()
        with torch.cuda.graph(self.graph):
            self.results = [
                *_engine_norm.all_reduce_rmsnorm(x, ones, ones[0], 0.0, False, "tp:0"),
                group.all_reduce(x),
                group.all_gather(x, None),
                group.reduce_scatter(x, None),
            ]
        assert self.comm.counters() == counters

    def serve(self):
        import torch

        from jitccl import _engine_group

        inputs = every(self.comm, *self.x.shape, dtype=self.x.dtype)
        self.x.copy_(inputs[self.comm.rank])
        self.graph.replay()
        torch.cuda.synchronize()
        _engine_group.check_all()
        print(f"Rank {self.comm.rank} hands tokens on.", flush=True)
        total, (out, *rest) = sum(inputs), self.results
        equal(rest, [total + 1, total, torch.cat(inputs), total.chunk(WORLD)[self.comm.rank]])
        torch.testing.assert_close(out, torch.rms_norm(total + 1, total.shape[1:], eps=0.0))


def sleep_and_wake(step):
    from jitccl import _engine_group

    for _ in range(2):
        _engine_group.suspend_within(range(WORLD))
        with pytest.raises(jitccl.Error, match="suspended"):
            step.comm.barrier()
        _engine_group.resume_within(range(WORLD))
        step.serve()


def abort_rank_1(step):
    if step.comm.rank == 1:
        time.sleep(0.5)  # Rank 0 is then within its replay.
        step.comm.abort()
    with pytest.raises(jitccl.Error, match="aborted"):
        step.serve()
    assert all(it.isnan().all() for it in step.results)


def lose_rank_1(step):
    if step.comm.rank == 1:
        time.sleep(0.5)
        os._exit(0)
    with pytest.raises(jitccl.Error, match="rank 1"):
        step.serve()
    time.sleep(1)  # A watchdog, if there is one, ends the process.


def run_rank(rank, store, scenario):
    torch = start_torch(rank)
    torch.manual_seed(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD)
    with joined(f"cuda:{torch.cuda.current_device()}") as group:
        step = Step(group)
        step.serve()
        torch.distributed.barrier()
        scenario(step)


@needs_gpu
@pytest.mark.parametrize(
    ("scenario", "is_watched", "steps"),
    [(sleep_and_wake, 1, 3), (abort_rank_1, 1, 1), (lose_rank_1, 0, 1), (lose_rank_1, 1, 1)],
)
def test_a_graph_copies_nothing_and_serves_tokens_only_while_its_group_is_whole(
    scenario, is_watched, steps, tmp_path, monkeypatch, capfd
):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", str(is_watched))
    monkeypatch.setenv("JITCCL_LOG", "warning")
    monkeypatch.setenv("JITCCL_TIMEOUT", "30s")
    process, store = multiprocessing.get_context("spawn").Process, tmp_path / "store"
    ranks = [
        process(target=run_rank, args=(it, store, scenario), daemon=True) for it in range(WORLD)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    log = "".join(capfd.readouterr())
    status = -signal.SIGABRT if is_watched and scenario is lose_rank_1 else 0
    assert [rank.exitcode for rank in ranks] == [status, 0], log
    assert log.count("Rank 0 hands tokens on.") == steps and "copies its buffers" not in log, log
    assert ("rank 0 of a process group ends" in log) == bool(status), log

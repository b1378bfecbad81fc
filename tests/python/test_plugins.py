"""The parts of the engines' plugins that need no engine. tests/engines/run.sh tests the rest."""

import contextlib
import math
from unittest import mock

import pytest

import jitccl
from jitccl import _plugins
from ranks import on_processes
from tensors import needs_device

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
def joined(comm):
    """It gives a group of an engine that has no collectives of its own, and that may sleep."""
    import torch

    from jitccl import _engine_group

    engine = _engine_group.Engine(
        None, None, None, False, torch.float32, is_batch_invariant=True, may_sleep=True
    )
    world = torch.distributed.group.WORLD
    with mock.patch.dict("os.environ", JITCCL_WORKSPACE_SIZE="4M", JITCCL_TRANSPORT=""):
        group = _engine_group.join("tp:0", world, torch.device(comm.device), engine)
    with contextlib.closing(group):
        yield group


@on_processes
def test_a_group_has_its_kernels_from_the_start_and_ranks_agree_on_uneven_sizes(comm):
    import torch

    from jitccl import _engine_norm

    with joined(comm) as group:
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

    with joined(comm) as group:
        ones = torch.ones(8, device=comm.device)
        _engine_group.suspend_within([comm.rank])
        assert group.all_reduce(ones).equal(2 * ones)
        _engine_group.suspend_within([0, 1])
        with pytest.raises(jitccl.Error, match="suspended"):
            group.all_reduce(ones)
        _engine_group.resume_within([0, 1])
        assert group.all_reduce(ones).equal(2 * ones)

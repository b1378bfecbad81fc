"""The parts of the engines' plugins that need no engine. tests/engines/run.sh tests the rest."""

import math
from unittest import mock

import pytest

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
    from jitccl import _engine_group

    def limit(slow_sizes):
        """Only the calls move the clock, and only rank 1 ever finds the engine slow."""
        clock = [0]

        def theirs(tensor):
            clock[0] += 100 if tensor.nbytes in slow_sizes and comm.rank == 1 else 0

        def ours(tensor):
            clock[0] += 1

        own = mock.Mock(device=comm.device, all_reduce=ours)
        with mock.patch.object(_engine_group, "time", mock.Mock(perf_counter=lambda: clock[0])):
            return _engine_group.first_lost_size(own, None, theirs, [64, 16, 4])

    assert [limit(slow) for slow in [(), (4,), (16,), (64,)]] == [4, 16, 64, math.inf]

"""Processes share PyTorch's own tensors in CUDA graphs, with each of its allocators."""

import gc
import multiprocessing

import pytest

import jitccl
from ranks import OPTIONS, WORLD, needs_gpu
from tensors import equal, every, needs_device, torch

pytestmark = [needs_gpu, needs_device]

# It spans several of an expandable segment's allocations.
COUNT = 12 << 20


def capture_and_replay(comm):
    """The input is from the ordinary pool, at each rank's own offset. The rest is the graph's."""
    x = torch.empty(COUNT + 64 * comm.rank, device=comm.device)[-COUNT:]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = comm.all_gather(comm.reduce_scatter(comm.all_reduce(x) + 1))
    for _ in range(2):
        xs = every(comm, COUNT, dtype=torch.float32)
        x.copy_(xs[comm.rank])
        graph.replay()
        equal(y, WORLD * (sum(xs) + 1))


def run_rank(group, rank):
    torch.manual_seed(1)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    with jitccl.Communicator.join(group, rank, WORLD, **OPTIONS) as comm:
        # The second graph's memory is allocated anew, most likely at the addresses of the first's.
        for _ in range(2):
            capture_and_replay(comm)
            gc.collect()
            torch.cuda.empty_cache()


@pytest.mark.parametrize("is_expandable", [False, True])
def test_a_graph_copies_no_tensor(is_expandable, monkeypatch, capfd):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", f"expandable_segments:{is_expandable}")
    monkeypatch.setenv("JITCCL_LOG", "warning")
    context, group = multiprocessing.get_context("spawn"), jitccl.Communicator.unique_group()
    ranks = [context.Process(target=run_rank, args=(group, it), daemon=True) for it in range(WORLD)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(300)
    log = capfd.readouterr().err
    assert [rank.exitcode for rank in ranks] == [0] * WORLD, log
    assert "copies its buffers" not in log

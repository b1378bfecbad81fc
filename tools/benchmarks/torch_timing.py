"""What the benchmarks that compare with PyTorch have in common."""

import os
import statistics
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

TURNS = 12


def start_ranks() -> str:
    """Joins torchrun's ranks, which may share a GPU, and returns their group's name."""
    os.environ.setdefault("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES", "1")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    return str(dist.group.WORLD.group_name)


def capture(enqueue: Callable[[], object], calls: int) -> torch.cuda.CUDAGraph:
    enqueue()
    torch.cuda.synchronize()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            enqueue()
    return graph


def time_in_turns(rivals: Sequence[Callable[[], object]], calls: int) -> list[float]:
    """Microseconds a call for each rival: the median over its turns of the slowest rank's time."""
    graphs = [capture(rival, calls) for rival in rivals]
    times = torch.zeros(len(rivals), TURNS)
    for turn in range(TURNS):
        # A rival inherits the clock of the one before it, so the order changes half way.
        order = range(len(rivals))
        for rival in order if turn < TURNS // 2 else reversed(order):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            dist.barrier()
            graphs[rival].replay()  # It hides how far apart the hosts leave the barrier.
            start.record()
            graphs[rival].replay()
            end.record()
            end.synchronize()
            times[rival, turn] = start.elapsed_time(end) * 1000 / calls
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return [statistics.median(row) for row in times.tolist()]

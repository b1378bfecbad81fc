"""Times jitccl's all-reduce beside that of PyTorch's symmetric memory. Start it with torchrun."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

import jitccl
from torch_timing import start_ranks, time_in_turns

SIZES = {"8 KiB": 8 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "8 MiB": 8 << 20}
HOST_CALLS = 200  # Few enough that the driver's queue never fills.


def host_time(enqueue: Callable[[], object]) -> float:
    """Microseconds of the host for an eager call: the median of rounds on the slowest rank."""
    rounds = torch.zeros(15)
    for index in range(len(rounds)):
        dist.barrier()
        start = time.perf_counter()
        for _ in range(HOST_CALLS):
            enqueue()
        rounds[index] = (time.perf_counter() - start) * 1e6 / HOST_CALLS
        torch.cuda.synchronize()
    dist.all_reduce(rounds, dist.ReduceOp.MAX)
    return float(statistics.median(rounds.tolist()))


def report(label: str, ours: float, theirs: float) -> None:
    if dist.get_rank() == 0:
        figures = f"jitccl {ours:6.2f} us, PyTorch {theirs:6.2f} us, {theirs / ours:.2f}x"
        print(f"{dist.get_world_size()} ranks, {label:>22}: {figures}")


def compare(comm: jitccl.Communicator, group: str, label: str, size: int) -> None:
    count = size // 2
    values = torch.randn(count, device=comm.device).bfloat16()
    ours, our_sum = (comm.empty(count, dtype=torch.bfloat16).copy_(values) for _ in range(2))
    theirs, in_place = (
        symmetric.empty(count, dtype=values.dtype, device=comm.device) for _ in range(2)
    )
    for tensor in (theirs.copy_(values), in_place.zero_()):
        symmetric.rendezvous(tensor, group)
    their_sum = torch.empty_like(values)
    operations = torch.ops.symm_mem
    rivals: list[Callable[[], object]] = [
        lambda: comm.all_reduce(ours, our_sum),
        lambda: operations.one_shot_all_reduce_out(theirs, "sum", group, their_sum),
        lambda: operations.two_shot_all_reduce_(in_place, "sum", group),
    ]
    times = time_in_turns(rivals, 500 if size <= 1 << 20 else 20)
    comm.synchronize()
    torch.testing.assert_close(our_sum, their_sum, rtol=0.02, atol=0.05)
    report(label, times[0], min(times[1:]))
    if size == min(SIZES.values()):
        report("host, into a tensor", host_time(rivals[0]), host_time(rivals[1]))
        report(
            "host, with a new tensor",
            host_time(lambda: comm.all_reduce(ours)),
            host_time(lambda: operations.one_shot_all_reduce(theirs, "sum", group)),
        )


def main() -> None:
    group = start_ranks()
    with jitccl.Communicator.from_process_group() as comm:
        for label, size in SIZES.items():
            compare(comm, group, label, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

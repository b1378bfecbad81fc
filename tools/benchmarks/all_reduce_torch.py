"""Times jitccl's all-reduce from Python, beside PyTorch's symmetric memory and its NCCL back end.

Start it with torchrun.
"""

import os
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric

import jitccl
from torch_timing import start_ranks, time_in_turns

MIB = 1 << 20
SIZES = {
    "8 KiB": 8 << 10,
    "64 KiB": 64 << 10,
    "256 KiB": 256 << 10,
    "1 MiB": MIB,
    "8 MiB": 8 * MIB,
    "64 MiB": 64 * MIB,
}
HOST_CALLS = 200  # Few enough that the driver's queue never fills.

Figures = Iterator[tuple[str, float]]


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


def calls_for(size: int) -> int:
    return 500 if size <= MIB else 20


def zeros(size: int) -> torch.Tensor:
    return torch.zeros(size // 2, dtype=torch.bfloat16, device="cuda")


def directly(comm: jitccl.Communicator, group: str, size: int) -> Figures:
    values = zeros(size).normal_()
    plain_sum, their_sum, plain_in_place = (zeros(size) for _ in range(3))
    ours, our_sum = (comm.empty(len(values), dtype=values.dtype).copy_(values) for _ in range(2))
    theirs, in_place = (
        symmetric.empty(len(values), dtype=values.dtype, device=comm.device) for _ in range(2)
    )
    for tensor in (theirs.copy_(values), in_place.zero_()):
        symmetric.rendezvous(tensor, group)
    operations = torch.ops.symm_mem
    rivals: dict[str, Callable[[], object]] = {
        "torch.empty": lambda: comm.all_reduce(values, plain_sum),
        "comm.empty": lambda: comm.all_reduce(ours, our_sum),
        "in place": lambda: comm.all_reduce(plain_in_place, plain_in_place),
        "PyTorch one-shot": lambda: operations.one_shot_all_reduce_out(
            theirs, "sum", group, their_sum
        ),
        "PyTorch two-shot": lambda: operations.two_shot_all_reduce_(in_place, "sum", group),
    }
    yield from zip(rivals, time_in_turns(list(rivals.values()), calls_for(size)), strict=True)
    comm.synchronize()
    assert torch.equal(plain_sum, our_sum)
    torch.testing.assert_close(our_sum, their_sum, rtol=0.02, atol=0.05)
    if size == min(SIZES.values()):
        for name in ("torch.empty", "PyTorch one-shot"):
            yield f"host, {name}", host_time(rivals[name])
        yield "host, new tensor", host_time(lambda: comm.all_reduce(values))


def through_back_end(group: dist.ProcessGroup, size: int) -> Figures:
    tensor = zeros(size)

    def call() -> None:
        dist.all_reduce(tensor, group=group)

    name = dist.get_backend(group)
    if name == "jitccl":
        yield "dist.all_reduce", time_in_turns([call], calls_for(size))[0]
    if size == min(SIZES.values()):
        yield f"host, {name} back end", host_time(call)


def report(label: str, figures: Figures) -> None:
    line = ", ".join(f"{name} {us:.2f}" for name, us in figures)
    if dist.get_rank() == 0 and line:
        print(f"{dist.get_world_size()} ranks, {label}, in us: {line}", flush=True)


def main() -> None:
    group = start_ranks()
    with jitccl.Communicator.from_process_group() as comm:
        for label, size in SIZES.items():
            report(label, directly(comm, group, size))
    if dist.get_world_size() > torch.cuda.device_count():
        # NCCL refuses ranks that share a GPU, unless it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{dist.get_rank()}", NCCL_SOCKET_IFNAME="lo")
    # One at a time, since a process's second communicator leaves room for the first.
    for back_end in ("jitccl", "nccl"):
        ranks = dist.new_group(backend=back_end)
        for label, size in SIZES.items():
            report(label, through_back_end(ranks, size))
        dist.destroy_process_group(ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

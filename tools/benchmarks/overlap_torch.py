"""Times PyTorch's fused operations as benchmark_overlap times jitccl's. Start it with torchrun."""

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory  # Defines torch.ops.symm_mem.

from torch_timing import start_ranks, time_in_turns

CALLS_IN_A_GRAPH = 4


def operand(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, dtype=torch.bfloat16, device="cuda")


def report(title: str, times: list[float]) -> None:
    if dist.get_rank() != 0:
        return
    for name, us in zip(("GEMM alone", "PyTorch's fused operation"), times, strict=True):
        print(
            f"{title}, {dist.get_world_size()} ranks, {name:26} {us:7.0f} us {us / times[0]:5.2f}x"
        )


def time_gather(group: str, m: int, n: int, k: int) -> None:
    whole, shard, weight = operand(m, k), operand(m // dist.get_world_size(), k), operand(n, k).t()
    fused = torch.ops.symm_mem.fused_all_gather_matmul
    rivals = [lambda: whole @ weight, lambda: fused(shard, [weight], 0, group)]
    report("all-gather + GEMM", time_in_turns(rivals, CALLS_IN_A_GRAPH))


def time_scatter(group: str, m: int, n: int, k: int) -> None:
    whole, weight = operand(m, k), operand(n, k).t()
    fused = torch.ops.symm_mem.fused_matmul_reduce_scatter
    rivals = [lambda: whole @ weight, lambda: fused(whole, weight, "sum", 0, group)]
    report("GEMM + reduce-scatter", time_in_turns(rivals, CALLS_IN_A_GRAPH))


def main() -> None:
    group = start_ranks()
    time_gather(group, 4096, 6144, 12288)
    time_scatter(group, 4096, 12288, 6144)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Times `comm.gemm` beside `F.linear`, at the shapes of sharded models, on one GPU."""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor

import jitccl

WEIGHTS = (
    (1280, 8192),
    (768, 4096),
    (4096, 7168),
    (2880, 2048),
    (8192, 1024),
    (7168, 2048),
    (8192, 3584),
)
TOKENS = (1, 16, 128, 1024)
ROTATED_BYTES = 400 << 20  # A model's weights never stay in the cache from one use to the next.
TURNS = 9

Multiply = Callable[[Tensor, Tensor], Tensor]


def times_in_turns(rivals: list[Multiply], x: Tensor, weights: list[Tensor]) -> list[float]:
    """Microseconds a product: the median of each rival's turns."""

    def captured(multiply: Multiply) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for weight in weights:
                multiply(x, weight)
        return graph

    def replayed(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000 / len(weights)

    graphs = [captured(it) for it in rivals]
    turns = [[replayed(it) for it in graphs] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    comm = jitccl.Communicator.join(jitccl.Communicator.unique_group(), 0, 1, device_index=0)
    rivals: list[Multiply] = [comm.gemm, torch.nn.functional.linear]
    ratios = []
    for n, k in WEIGHTS:
        copies = max(16, ROTATED_BYTES // (2 * n * k))
        weights = list(torch.randn(copies, n, k, device="cuda", dtype=torch.bfloat16))
        cells = []
        for m in TOKENS:
            x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
            torch.testing.assert_close(*(it(x, weights[0]) for it in rivals), rtol=0.02, atol=1)
            ours, theirs = times_in_turns(rivals, x, weights)
            ratios.append(theirs / ours)
            cells.append(f"{ours:.1f}, {theirs / ours:.2f}")
        print(f"| {n} x {k} | {' | '.join(cells)} |")
    print(f"geometric mean {statistics.geometric_mean(ratios):.3f}, least {min(ratios):.3f}")
    comm.close()


if __name__ == "__main__":
    main()

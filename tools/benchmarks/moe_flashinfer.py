"""Times jitccl's dispatch and combine beside FlashInfer's one-sided kernels, in CUDA graphs.

Usage: python3 tools/benchmarks/moe_flashinfer.py [RANKS...]

It needs an NVIDIA GPU, nvcc and `pip install flashinfer-python==0.7.8.post1 cuda-bindings`.
docs/performance.md has the method.
"""

import itertools
import os
import statistics
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

# Ranks must not share a hardware queue. The imports start the driver, which reads this once.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import torch
from cuda.bindings import driver
from flashinfer.moe_ep.backends.split.comm.nvlink_one_sided import kernels

import jitccl
from green_ranks import Enqueue, GreenRanks, checked

HIDDEN, TOP_K, EXPERTS = 7168, 8, 256
TOKENS = (1, 16, 128, 2048)
THREADS = (128, 256, 512, 1024)
COPY_BYTES_A_US = 3e6
DEADLINE_S = 10


class Times(NamedTuple):
    dispatch: float
    both: float
    """A dispatch and its combine. FlashInfer's combine cannot follow itself."""


class Cell:
    """Some tokens on each rank, and their routing."""

    def __init__(self, ranks: GreenRanks, tokens: int, is_skewed: bool) -> None:
        self.ranks, self.tokens = ranks, tokens
        world = ranks.world
        odds = torch.ones(world * tokens, EXPERTS, device="cuda")
        if is_skewed:  # The first quarter of the experts gets half of the picks.
            odds[:, : EXPERTS // 4] = 3
        ids = odds.multinomial(TOP_K).view(world, tokens, TOP_K)
        self.ids = [it.int() for it in ids]
        self.weights = [torch.rand(tokens, TOP_K, device="cuda") for _ in ids]
        # Sums of these are exact in any order.
        self.inputs = [
            torch.randint(-15, 16, (tokens, HIDDEN), device="cuda").bfloat16() for _ in ids
        ]
        self.sums = [torch.empty_like(it) for it in self.inputs]
        owners = torch.nn.functional.one_hot(ids // (EXPERTS // world), world)
        self.copies = owners.amax(2).sum(-1, keepdim=True)
        self.floor = (world * tokens + int(self.copies.sum())) * HIDDEN * 2 / COPY_BYTES_A_US
        """Of a dispatch, and of a combine."""

    def time(self, enqueue: Enqueue, replays: int = 5) -> float:
        return self.ranks.time(enqueue, 50 if self.tokens <= 128 else 6, replays)

    def check(self, dispatch: Enqueue, experts: Enqueue, combine: Enqueue) -> None:
        """Each rank's experts give back the tokens as they came."""
        torch._foreach_zero_(self.sums)
        self.ranks.replay_once(in_order(dispatch, experts, combine))
        for got, sent, copies in zip(self.sums, self.inputs, self.copies, strict=True):
            assert torch.equal(got, sent * copies)


def in_order(*steps: Enqueue) -> Enqueue:
    return lambda rank: [step(rank) for step in steps]


def time_jitccl(cell: Cell, comms: list[jitccl.Communicator]) -> Times:
    def send(rank: int, out: jitccl.Dispatched | None) -> jitccl.Dispatched:
        operands = (cell.inputs[rank], cell.ids[rank], cell.weights[rank])
        return comms[rank].moe_dispatch(*operands, out, experts=EXPERTS)

    torch.cuda.synchronize()
    # Allocating memory may wait for the GPU, so no rank's kernel may be waiting then.
    slots = cell.ranks.world * cell.tokens
    got = [
        jitccl.Dispatched(
            torch.zeros(slots, HIDDEN, dtype=torch.bfloat16, device="cuda"),
            torch.zeros(slots, TOP_K, dtype=torch.int32, device="cuda"),
            torch.zeros(slots, TOP_K, device="cuda"),
            *(None, None, None, EXPERTS, 1, [cell.tokens], None),
        )
        for _ in comms
    ]
    results = [torch.zeros_like(it.tokens) for it in got]

    def dispatch(rank: int) -> None:
        send(rank, got[rank])

    def combine(rank: int) -> None:
        comms[rank].moe_combine(results[rank], got[rank], cell.sums[rank])

    cell.check(dispatch, lambda rank: results[rank].copy_(got[rank].tokens), combine)
    return Times(cell.time(dispatch), cell.time(in_order(dispatch, combine)))


class FlashInfer:
    """Its fence protocol, which is the one for Hopper. Tokens and results stay in its workspace."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.module = cell, kernels.get_nvlink_one_sided_alltoall_module()
        index, world = kernels.layout_constants(), cell.ranks.world
        self.rows_bytes = world * cell.tokens * HIDDEN * 2
        routing_bytes = world * cell.tokens * TOP_K * 8
        sent_bytes = (
            self.rows_bytes + routing_bytes + index.MAX_PAYLOADS * index.WORKSPACE_ALIGNMENT
        )
        self.layout = torch.empty(index.NUM_METAINFO_FIELDS, dtype=torch.int64)
        self.module.moe_a2a_get_workspace_layout(
            world, cell.tokens, TOP_K, sent_bytes, self.rows_bytes, 0, 0, False, self.layout
        )
        size = int(self.layout[index.WORKSPACE_SIZE_INDEX])
        self.memory = torch.empty(world, size, dtype=torch.uint8, device="cuda")
        for rank in range(world):
            self.module.moe_a2a_initialize(self.memory, self.layout, rank, world)
        self.tokens_at = self.results_at = 0

    def rows(self, rank: int, offset: int) -> torch.Tensor:
        rows = self.memory[rank, offset : offset + self.rows_bytes].view(torch.bfloat16)
        return rows.view(-1, self.cell.tokens, HIDDEN)

    def dispatch(self, rank: int) -> None:
        cell, world = self.cell, self.cell.ranks.world
        payloads = [cell.inputs[rank], cell.ids[rank], cell.weights[rank]]
        place = (self.memory, self.layout, cell.tokens, rank, world, TOP_K, EXPERTS)
        defaults = (None, False, -1, -1, False, False, None, DEADLINE_S, True)
        offsets, self.results_at, _ = self.module.moe_a2a_dispatch(
            cell.ids[rank], payloads, *place, *defaults
        )
        self.tokens_at, ids_at, _ = offsets
        ids = self.memory[rank, ids_at : ids_at + world * cell.ids[rank].nbytes].view(torch.int32)
        self.module.moe_a2a_sanitize_expert_ids(
            ids.view(world, -1, TOP_K), self.memory, self.layout, rank, -1, True
        )

    def experts(self, rank: int) -> None:
        self.rows(rank, self.results_at).copy_(self.rows(rank, self.tokens_at))

    def combine(self, rank: int) -> None:
        cell = self.cell
        place = (self.memory, self.layout, cell.tokens, rank, cell.ranks.world, TOP_K)
        self.module.moe_a2a_combine(
            self.rows(rank, self.results_at),
            cell.tokens,
            *(*place, self.results_at, True, False, False, False, None),
            *(cell.sums[rank], DEADLINE_S, True, False),
        )

    def shapes_of(self, enqueue: Enqueue) -> Iterator[Enqueue]:
        """It always launches 256 threads for a token. These are its kernels with other numbers."""
        ranks = self.cell.ranks
        launches = ranks.launches_of(enqueue)

        def relaunch(rank: int, node: Any, threads: int) -> Any:
            name = checked(driver.cuFuncGetName(node.func))
            is_main = b"A2ADispatchKernel" in name or b"A2ACombineKernel" in name
            fit = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(node.func, threads, 0))
            threads = threads if is_main and fit else node.blockDimX
            shape = (node.gridDimX, threads, True, node.sharedMemBytes)
            launch = ranks.launcher(rank, node.func, *shape)
            return lambda _: launch(node.kernelParams)

        def with_threads(threads: int) -> Enqueue:
            each = ranks.each(
                lambda rank: in_order(*(relaunch(rank, it, threads) for it in launches[rank]))
            )
            return lambda rank: each[rank](rank)

        return map(with_threads, THREADS)

    def time(self) -> Times:
        cell = self.cell
        dispatches, combines = list(self.shapes_of(self.dispatch)), self.shapes_of(self.combine)
        cell.check(dispatches[1], self.experts, self.combine)
        dispatch = min(dispatches, key=lambda it: cell.time(it, 1))
        combine = min(combines, key=lambda it: cell.time(in_order(dispatch, it), 1))
        cell.check(dispatch, self.experts, combine)
        return Times(cell.time(dispatch), cell.time(in_order(dispatch, combine)))


def compare(world: int) -> Iterator[tuple[Times, Times]]:
    ranks = GreenRanks(world)
    group = jitccl.Communicator.unique_group()
    comms = ranks.each(lambda rank: jitccl.Communicator.join(group, rank, world, device_index=0))
    ranks.each(lambda rank: comms[rank].prepare("moe_dispatch", torch.bfloat16))
    ranks.each(lambda rank: comms[rank].prepare("moe_combine", torch.bfloat16))
    for tokens, is_skewed in itertools.product(TOKENS, (False, True)):
        cell = Cell(ranks, tokens, is_skewed)
        ours, theirs = time_jitccl(cell, comms), FlashInfer(cell).time()
        print(
            f"{world} ranks, {tokens:4} tokens, {'skewed' if is_skewed else 'even  '}:",
            f"dispatch {ours.dispatch:.2f} and {theirs.dispatch:.2f} us,",
            f"with combine {ours.both:.2f} and {theirs.both:.2f}, floor of each {cell.floor:.1f}",
            flush=True,
        )
        yield ours, theirs
    ranks.each(lambda rank: comms[rank].close())


def main() -> None:
    if not all(it in ("2", "4", "8") for it in sys.argv[1:]):
        sys.exit(__doc__)
    torch.manual_seed(0)
    print(f"On {torch.cuda.get_device_name()}. jitccl's time comes first, and then FlashInfer's.")
    cells = [it for world in sys.argv[1:] or ("2", "4", "8") for it in compare(int(world))]
    for at, name in enumerate(Times._fields):
        speeds = [theirs[at] / ours[at] for ours, theirs in cells]
        mean = statistics.geometric_mean(speeds)
        print(f"{name}: {mean:.3f} times FlashInfer's speed, and at worst {min(speeds):.3f}")


if __name__ == "__main__":
    main()

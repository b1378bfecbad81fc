"""Times jitccl's all-reduce beside SGLang's, on ordinary bf16 tensors in CUDA graphs.

Usage: python3 tools/benchmarks/all_reduce_sglang.py [RANKS...] > docs/all-reduce.json

It needs an NVIDIA GPU, nvcc and `pip install sglang==0.5.23 cuda-bindings`. docs/performance.md has
the method.
"""

import ctypes
import itertools
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Ranks must not share a hardware queue. The imports start the driver, which reads this once.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

import torch
from cuda.bindings import driver, nvrtc
from sglang.kernels.ops.communication import all_reduce as sglang

import jitccl
from green_ranks import Enqueue, GreenRanks, checked

MIB = 1 << 20
SIZES = (8 << 10, 64 << 10, 256 << 10, MIB, 8 * MIB, 64 * MIB)
PACK = 16
MOST_BLOCKS = 1024
FINALISTS = 3

# It depends on the call before it and feeds the one after it, but leaves the values as they are.
BETWEEN = b"""
extern "C" __global__ void between(uint4* input, const uint4* output, unsigned packs, int zero) {
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < packs; i += gridDim.x * blockDim.x) {
    uint4 pack = input[i];
    pack.x |= output[i].x & zero;
    input[i] = pack;
  }
}"""


@dataclass
class Candidate:
    name: str
    enqueue: Enqueue
    outputs: list[torch.Tensor]


def compile_between() -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(BETWEEN, b"between.cu", 0, [], []))
    target = "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())
    checked(nvrtc.nvrtcCompileProgram(program, 1, [target.encode()]))
    image = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, image))
    return bytes(image)


class Cell:
    """One size on some ranks."""

    def __init__(self, ranks: GreenRanks, between: list[Any], size: int) -> None:
        self.ranks, self.between, self.size = ranks, between, size
        self.values = torch.randn(ranks.world, size // 2, device="cuda").bfloat16()
        self.sum = self.values.float().sum(0).bfloat16()
        self.inputs = [it.clone() for it in self.values]
        self.scratch: list[torch.Tensor] = []
        """It is cleared before each candidate."""

    def reset(self) -> None:
        torch.cuda.synchronize()
        torch._foreach_copy_(self.inputs, list(self.values))
        if self.scratch:
            torch._foreach_zero_(self.scratch)

    def time(self, candidate: Candidate, has_between: bool, *, is_final: bool) -> float:
        calls = 200 if self.size <= MIB else 20
        enqueue = self._with_between(candidate) if has_between else candidate.enqueue
        self.reset()
        if not is_final:
            return self.ranks.time(enqueue, calls // 5, 1)
        time = self.ranks.time(enqueue, calls, 5)
        self.reset()
        self.ranks.replay_once(candidate.enqueue)
        for output in candidate.outputs:
            torch.testing.assert_close(output, self.sum, msg=f"{candidate.name} is wrong")
        return time

    def _with_between(self, candidate: Candidate) -> Enqueue:
        packs = self.size // PACK
        blocks = min(packs // 256, 4 * self.ranks.multiprocessors)
        launch = [
            self.ranks.launcher(rank, kernel, blocks, 256, pdl=False)
            for rank, kernel in enumerate(self.between)
        ]
        types = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_int)

        def enqueue(rank: int) -> None:
            candidate.enqueue(rank)
            pointers = self.inputs[rank].data_ptr(), candidate.outputs[rank].data_ptr()
            launch[rank](((*pointers, packs, 0), types))

        return enqueue

    def of_jitccl(self, comms: list[jitccl.Communicator]) -> Iterator[Candidate]:
        for name, outputs in (
            ("out of place", [torch.empty_like(it) for it in self.inputs]),
            ("in place", self.inputs),
        ):
            yield Candidate(name, _of_jitccl(comms, self.inputs, outputs), outputs)

    def of_sglang(self) -> Iterator[Candidate]:
        """Its four algorithms, with many launch shapes. Its own shapes are for a whole GPU."""
        world = self.ranks.world
        is_pushed = self.size <= 8 * MIB

        def scratch(*shape: int) -> list[torch.Tensor]:
            made = [torch.zeros(shape, dtype=torch.uint8, device="cuda") for _ in range(world)]
            self.scratch += made
            return made

        slots = scratch(2 * world, self.size if is_pushed else PACK)
        counters, semaphores = scratch(MOST_BLOCKS, 4), scratch(MOST_BLOCKS, 128)
        comms = [
            sglang.Communicator(
                sglang.PushPlane(rank, world, workspaces=slots, counter=counters[rank]),
                sglang.PullPlane(rank, world, semaphores=semaphores),
            )
            for rank in range(world)
        ]
        self._pointers = torch.tensor([it.data_ptr() for it in self.inputs], device="cuda")
        for algorithm in sglang.AllReduceAlgo:
            if is_pushed or not algorithm.is_push():
                yield from self._shapes_of(comms, algorithm)

    def _shapes_of(self, comms: list[Any], algorithm: Any) -> Iterator[Candidate]:
        ranks = self.ranks
        outputs = list(self.inputs)

        def call(rank: int) -> None:
            pointers = None if algorithm.is_push() else self._pointers
            outputs[rank] = sglang.custom_all_reduce(
                comms[rank], self.inputs[rank], algorithm, graph_params=pointers
            )

        nodes = [launches[0] for launches in ranks.launches_of(call)]
        is_sliced = algorithm is sglang.AllReduceAlgo.TWO_SHOT_PULL
        packs = self.size // PACK // (ranks.world if is_sliced else 1)
        units = ranks.multiprocessors
        for threads in (128, 256, 512, 1024) if self.size <= MIB else (256, 512, 1024):
            fit = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(nodes[0].func, threads, 0)
            needed = -(-packs // threads)
            grids = {units, *(min(needed, units * halves // 2) for halves in (1, 2, 4, 8))}
            # Its blocks wait for each other with no deadline, so all must be resident.
            for blocks in sorted(it for it in grids if it <= checked(fit) * units):
                if blocks * threads >= 32 * (ranks.world - 1):
                    name = f"{algorithm.algo_name}, {blocks} x {threads}"
                    yield Candidate(name, _relaunch(ranks, nodes, blocks, threads), outputs)


def _of_jitccl(comms: list[jitccl.Communicator], inputs: list[Any], outputs: list[Any]) -> Enqueue:
    return lambda rank: comms[rank].all_reduce(inputs[rank], outputs[rank])


def _relaunch(ranks: GreenRanks, nodes: list[Any], blocks: int, threads: int) -> Enqueue:
    launch = [
        ranks.launcher(rank, node.func, blocks, threads, pdl=True)
        for rank, node in enumerate(nodes)
    ]
    return lambda rank: launch[rank](nodes[rank].kernelParams)


def fastest(cell: Cell, candidates: list[Candidate], has_between: bool) -> tuple[float, str]:
    if len(candidates) > FINALISTS:
        candidates = sorted(candidates, key=lambda it: cell.time(it, has_between, is_final=False))
    return min(
        (round(cell.time(it, has_between, is_final=True), 3), it.name)
        for it in candidates[:FINALISTS]
    )


def compare(world: int, image: bytes) -> Iterator[dict[str, object]]:
    ranks = GreenRanks(world)
    modules = ranks.each(lambda _: checked(driver.cuModuleLoadData(image)))
    between = [checked(driver.cuModuleGetFunction(it, b"between")) for it in modules]
    sglang.get_all_reduce_module(torch.bfloat16, world)
    group = jitccl.Communicator.unique_group()
    comms = ranks.each(lambda rank: jitccl.Communicator.join(group, rank, world, device_index=0))
    ranks.each(lambda rank: comms[rank].prepare("all_reduce", torch.bfloat16))
    for size in SIZES:
        cell = Cell(ranks, between, size)
        rivals = {"jitccl": list(cell.of_jitccl(comms)), "sglang": list(cell.of_sglang())}
        for has_between in (False, True):
            row: dict[str, object] = {"world": world, "bytes": size, "kernel_between": has_between}
            for name, candidates in rivals.items():
                row[f"{name}_us"], row[f"{name}_form"] = fastest(cell, candidates, has_between)
            print(row, file=sys.stderr)
            yield row
    ranks.each(lambda rank: comms[rank].close())


def main() -> None:
    if not all(it in ("2", "4", "8") for it in sys.argv[1:]):
        sys.exit(__doc__)
    image = compile_between()
    worlds = [int(it) for it in sys.argv[1:]] or [2, 4, 8]
    rows = itertools.chain.from_iterable(compare(world, image) for world in worlds)
    device = {"device": torch.cuda.get_device_name()}
    print("[", ",\n".join(json.dumps(row | device) for row in rows), "]", sep="\n")


if __name__ == "__main__":
    main()

"""The back end's collectives for a call whose own kernel cannot be loaded yet."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .communicator import Communicator


def _maximum(a: Tensor, b: Tensor) -> Tensor:
    """As in the kernels, +0 is above -0."""
    return torch.where((a == 0) & (b == 0), a + b, torch.maximum(a, b))


_COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": _maximum,
    "min": lambda a, b: -_maximum(-a, -b) if a.is_floating_point() else torch.minimum(a, b),
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
}


def reduce_in_rank_order(terms: Tensor, op: str) -> Tensor:
    """Reduces the rows of a CPU tensor to the bits that collectives/reduce.cuh gives."""
    world = len(terms)
    if terms.is_floating_point():
        wide = terms.to(torch.promote_types(terms.dtype, torch.float32))
        total = functools.reduce(_COMBINE[op], wide)
        return (total / world if op == "avg" else total).to(terms.dtype)
    # With this bit flipped, uint64 has the order of int64.
    flip = -(2**63) if terms.dtype == torch.uint64 and op in ("max", "min", "avg") else 0
    wide = terms.to(torch.int64) ^ flip
    if op != "avg":
        return (functools.reduce(_COMBINE[op], wide) ^ flip).to(terms.dtype)
    # The sum may not fit in 64 bits, and the mean rounds towards zero.
    rest = (wide % world).sum(0)
    floor = ((wide // world).sum(0) + rest // world) ^ flip
    return (floor + ((floor < 0) & (rest % world != 0) & (flip == 0))).to(terms.dtype)


class Detour:
    """Stands in for a communicator in the functions of `_steps`, and gives the same results.

    It moves data with the kernels that send, which are always loaded. It reduces on the CPU, since
    PyTorch loads its own kernels at their first use too.
    """

    def __init__(self, comm: Communicator) -> None:
        self._comm = comm

    def __getattr__(self, name: str) -> Any:
        """The other calls need no further kernel."""
        return getattr(self._comm, name)

    def all_gather(self, input: Tensor, out: Tensor) -> Tensor:
        return self._comm.all_gather_v(input, out, sizes=self._shares(len(out)))

    def all_to_all(self, input: Tensor, out: Tensor) -> Tensor:
        sizes = self._shares(len(input))
        if input.data_ptr() == out.data_ptr():
            input = input.clone()
        return self._comm.all_to_all_v(input, out, input_sizes=sizes, out_sizes=sizes)

    def broadcast(self, input: Tensor, out: Tensor, *, root: int) -> Tensor:
        sizes = [out.numel() * (rank == root) for rank in range(self._comm.world_size)]
        self._comm.all_gather_v(input.view(-1)[: sizes[self._comm.rank]], out.view(-1), sizes=sizes)
        return out

    def reduce_scatter_v(
        self, input: Tensor, out: Tensor, *, sizes: Sequence[int], op: str
    ) -> Tensor:
        world = self._comm.world_size
        parts = self._comm.all_to_all_v(input, input_sizes=sizes, out_sizes=[len(out)] * world)
        terms = parts.cpu()
        self._comm.check()  # Otherwise the poison of integers could add up to a plausible number.
        return out.copy_(reduce_in_rank_order(terms.view(world, len(out)), op))

    def reduce_scatter(self, input: Tensor, out: Tensor, *, op: str) -> Tensor:
        return self.reduce_scatter_v(input, out, sizes=self._shares(len(input)), op=op)

    def all_reduce(self, input: Tensor, out: Tensor, *, op: str) -> Tensor:
        sizes = self._shares(out.numel())
        own = out.view(-1).split(sizes)[self._comm.rank]
        self.reduce_scatter_v(input.view(-1), own, sizes=sizes, op=op)
        self._comm.all_gather_v(own, out.view(-1), sizes=sizes)
        return out

    def reduce(self, input: Tensor, *, root: int, op: str) -> Tensor | None:
        total = self.all_reduce(input, torch.empty_like(input), op=op)
        return total if self._comm.rank == root else None

    def _shares(self, count: int) -> list[int]:
        world = self._comm.world_size
        return [(count + rank) // world for rank in range(world)]

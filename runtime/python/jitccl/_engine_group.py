"""One group of an inference engine, on a communicator. The plugins of vLLM and SGLang share it."""

import math
import os
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _engine_trial, _watchdog
from ._engine_trial import Collective
from ._member import Options
from ._plugins import report
from .communicator import Communicator
from .errors import Error

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
ALONE = "has one rank, so jitccl has nothing to do for it"
ELASTIC = "stays with the engine, since it is elastic"
_OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter")
_groups: weakref.WeakValueDictionary[str, "EngineGroup"] = weakref.WeakValueDictionary()


class Engine(NamedTuple):
    """How the engine is set up, and the collectives that it would use without jitccl."""

    all_reduce: Collective
    all_gather: Collective
    reduce_scatter: Collective
    overwrites: bool
    """Whether `all_reduce` may leave the sum in its argument."""
    dtype: torch.dtype
    """It is the model's."""
    is_batch_invariant: bool
    may_sleep: bool


def find(name: str) -> "EngineGroup | None":
    return _groups.get(name)


def named(name: str) -> "EngineGroup":
    """The group of an operator in a compiled graph."""
    group = find(name)
    if group is None:
        raise RuntimeError(f"jitccl: the group {name} has been destroyed")
    return group


def check_all() -> None:
    """A graph's replay raises nothing, so an engine calls this before it hands tokens on."""
    for group in list(_groups.values()):
        group.comm.check()


def suspend_within(ranks: Collection[int]) -> None:
    """Collective among `ranks`, which fall asleep together. A group with others stays awake."""
    for group in list(_groups.values()):
        if group.ranks.issubset(ranks):
            group.suspend()


def resume_within(ranks: Collection[int]) -> None:
    for group in list(_groups.values()):
        if group.ranks.issubset(ranks):
            group.resume()


def tell(name: str, cpu_group: Any, line: str) -> None:
    """The group's first rank speaks for it."""
    if cpu_group.rank() == 0:
        report(f"group {name} {line}")


def join(name: str, cpu_group: Any, device: torch.device, engine: Engine) -> "EngineGroup | None":
    """Collective. If it may, the engine keeps the large sizes at which it is faster."""
    options = Options() if device.type == "cpu" else Options(device_index=device.index)
    if engine.may_sleep and os.environ.get("JITCCL_TRANSPORT", "").strip() in ("", "auto"):
        options["transport"] = "vmm"
    try:
        comm = Communicator.from_process_group(cpu_group, **options)
    except Error as error:
        tell(name, cpu_group, f"stays with the engine: {error}")
        return None
    if comm.node_size != comm.world_size:
        comm.close()
        tell(name, cpu_group, "stays with the engine, since it spans nodes")
        return None
    group = _groups[name] = EngineGroup(comm, cpu_group, engine)
    tell(name, cpu_group, group.summary())
    return group


class EngineGroup:
    def __init__(self, comm: Communicator, cpu_group: Any, engine: Engine) -> None:
        self.comm = comm
        self.engine = engine
        self.ranks = frozenset(dist.get_process_group_ranks(cpu_group))
        self.limits = dict.fromkeys(_OPERATIONS, math.inf)
        """The engine keeps a call whose larger tensor has this many bytes or more."""
        self._device = torch.device(comm.device)
        self._prepared: set[torch.dtype] = set()
        self._can_suspend = comm.transport == "vmm"
        self._is_suspended = False
        _watchdog.watch(comm)

        for operation in ("all_gather", "send_recv", "barrier"):
            comm.prepare(operation, torch.uint8)
        # Models and samplers add their statistics in f32, which a warm-up may never do.
        for dtype in (engine.dtype, torch.float32):
            self.ready_for(dtype)
        if not engine.is_batch_invariant:
            for operation in _OPERATIONS:
                self.limits[operation] = _engine_trial.first_lost_size(
                    comm, cpu_group, operation, getattr(engine, operation), engine.dtype
                )

    def summary(self) -> str:
        taken = [
            name.replace("_", "-") + ("" if limit == math.inf else f" below {limit / 2**20:g} MiB")
            for name, limit in self.limits.items()
        ]
        line = f"on {self.comm.device_name} uses jitccl for {taken[0]}, {taken[1]} and {taken[2]}"
        if self.engine.may_sleep and not self._can_suspend:
            line += (
                f", and keeps its memory while asleep, as the transport is {self.comm.transport}"
            )
        return line

    def close(self) -> None:
        for name in [name for name, group in _groups.items() if group is self]:
            del _groups[name]
        _watchdog.forget(self.comm)
        self.comm.close()

    # The engines may ask for either of these twice, and only the first time meets the peers.
    def suspend(self) -> None:
        if self._can_suspend and not self._is_suspended:
            self.comm.suspend()
            self._is_suspended = True

    def resume(self) -> None:
        if self._is_suspended:
            self.comm.resume()
            self._is_suspended = False

    def reduces(self, input: Tensor) -> bool:
        """Whether jitccl can add such tensors. The next three also look at the size."""
        return bool(input.device == self._device and input.dtype in FLOATS)

    def all_reduces(self, input: Tensor) -> bool:
        return self.reduces(input) and self._is_within("all_reduce", input.numel(), input)

    def reduce_scatters(self, input: Tensor) -> bool:
        return self.reduces(input) and self._is_within("reduce_scatter", input.numel(), input)

    def all_gathers(self, input: Tensor, sizes: Sequence[int] | None = None) -> bool:
        """It goes by the result's size, on which ranks with different parts agree."""
        if sizes is None:
            count = input.numel() * self.comm.world_size
        else:
            count = sum(sizes) * math.prod(input.shape[1:])
        return input.device == self._device and self._is_within("all_gather", count, input)

    def takes_sum_of(self, input: Tensor) -> bool:
        """A compiled graph serves all sizes, so there an operator looks at the size as it runs."""
        return self.reduces(input) if torch.compiler.is_compiling() else self.all_reduces(input)

    def _is_within(self, operation: str, count: int, like: Tensor) -> bool:
        """With no limit it does not look at the count, on which a compiler would then depend."""
        limit = self.limits[operation]
        return limit == math.inf or bool(count * like.element_size() < limit)

    def all_reduce(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return self.ready_for(input.dtype).all_reduce(input.data.contiguous(), out)

    def all_gather(
        self, input: Tensor, sizes: Sequence[int] | None, out: Tensor | None = None
    ) -> Tensor:
        """Along dimension 0. Without `sizes`, the parts are equal."""
        input = input.data.contiguous()
        if sizes is None or len(set(sizes)) == 1:
            return self.comm.all_gather(input, out)
        return self.comm.all_gather_v(input, out, sizes=sizes)

    def reduce_scatter(
        self, input: Tensor, sizes: Sequence[int] | None, out: Tensor | None = None
    ) -> Tensor:
        comm, input = self.ready_for(input.dtype), input.data.contiguous()
        if sizes is None or len(set(sizes)) == 1:
            return comm.reduce_scatter(input, out)
        return comm.reduce_scatter_v(input, out, sizes=sizes)

    def ready_for(self, dtype: torch.dtype) -> Communicator:
        """Loads and tunes the kernels that add `dtype`, the first time that it is asked for."""
        if dtype not in self._prepared:
            # The norm's kernels also serve all its forms with fp8.
            for operation in ("all_reduce", "reduce_scatter", "all_reduce_rmsnorm"):
                self.comm.prepare(operation, dtype)
            # Uneven reductions get their memory at a first call, which a capture could not make.
            self.comm.reduce(torch.zeros(1, dtype=dtype, device=self._device))
            self._prepared.add(dtype)
        return self.comm

"""One group of an inference engine, on a communicator. The plugins of vLLM and SGLang share it."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _watchdog
from ._plugins import report
from .communicator import Communicator
from .errors import Error

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_TRIAL_BYTES = (64 << 20, 16 << 20, 4 << 20)
"""At smaller sizes, an eager trial would time the host and not the links."""
_TRIAL_CALLS = 10
_CLEAR_LEAD = 0.95
_LARGEST_HIDDEN = 16384

AllReduce = Callable[[Tensor], object]
_groups: weakref.WeakValueDictionary[str, "EngineGroup"] = weakref.WeakValueDictionary()


def find(name: str) -> "EngineGroup | None":
    return _groups.get(name)


def check_all() -> None:
    """A graph's replay raises nothing, so an engine calls this before it hands tokens on."""
    for group in list(_groups.values()):
        group.comm.check()


def can_fuse(input: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    """Whether the fused norm takes these. It reads only their dtypes and shapes."""
    hidden = input.shape[-1]
    return bool(
        input.dtype in FLOATS
        and weight.dtype == input.dtype
        and weight.dim() == 1
        and (residual is None or (residual.dtype, residual.dim()) == (input.dtype, input.dim()))
        and hidden % 8 == 0
        and hidden <= _LARGEST_HIDDEN
    )


def join(
    name: str, cpu_group: Any, device: torch.device, engines_all_reduce: AllReduce | None
) -> "EngineGroup | None":
    """Collective. It keeps the large sizes at which `engines_all_reduce`, if given, is faster."""

    def tell(line: str) -> None:
        if dist.get_rank(cpu_group) == 0:
            report(f"group {name} {line}")

    try:
        if device.type == "cpu":
            comm = Communicator.from_process_group(cpu_group)
        else:
            comm = Communicator.from_process_group(cpu_group, device_index=device.index)
    except Error as error:
        tell(f"stays with the engine: {error}")
        return None
    if comm.node_size != comm.world_size:
        comm.close()
        tell("stays with the engine, since it spans nodes")
        return None
    group = _groups[name] = EngineGroup(comm)
    # The simulator's times say nothing.
    if engines_all_reduce is not None and device.type != "cpu":
        group.limit = first_lost_size(comm, cpu_group, engines_all_reduce, _TRIAL_BYTES)
    sizes = "" if group.limit == math.inf else f" below {int(group.limit) >> 20} MiB"
    tell(f"on {comm.device_name} uses jitccl for all-reduce{sizes}, all-gather and reduce-scatter")
    return group


def first_lost_size(
    comm: Communicator, cpu_group: Any, theirs: AllReduce, sizes: Sequence[int]
) -> float:
    """Collective: the least of the falling `sizes` from which on `theirs` is clearly faster."""

    def seconds(all_reduce: AllReduce, tensor: Tensor) -> float:
        for calls in (1, _TRIAL_CALLS):  # The first round loads the kernels.
            dist.barrier(cpu_group)
            start = time.perf_counter()
            for _ in range(calls):
                all_reduce(tensor)
            comm.synchronize()
        slowest = torch.tensor(time.perf_counter() - start, dtype=torch.float64, device="cpu")
        dist.all_reduce(slowest, dist.ReduceOp.MAX, cpu_group)
        return float(slowest)

    limit = math.inf
    for size in sizes:
        tensor = torch.zeros(size // 2, dtype=torch.bfloat16, device=comm.device)
        if seconds(theirs, tensor) > _CLEAR_LEAD * seconds(comm.all_reduce, tensor):
            break
        limit = size
    return limit


class EngineGroup:
    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.limit = math.inf
        """The engine keeps the all-reduces of this many bytes or more."""
        self._device = torch.device(comm.device)
        self._prepared: set[torch.dtype] = set()
        for operation in ("all_gather", "send_recv", "barrier"):
            comm.prepare(operation, torch.uint8)
        _watchdog.watch(comm)

    def close(self) -> None:
        for name in [name for name, group in _groups.items() if group is self]:
            del _groups[name]
        _watchdog.forget(self.comm)
        self.comm.close()

    def moves(self, input: Tensor) -> bool:
        return bool(input.device == self._device)

    def reduces(self, input: Tensor) -> bool:
        return self.moves(input) and input.dtype in FLOATS

    def all_reduces(self, input: Tensor) -> bool:
        # Without a limit, a compiler needs no guard on the size.
        return self.reduces(input) and (self.limit == math.inf or input.nbytes < self.limit)

    def all_reduce(self, input: Tensor, out: Tensor | None = None) -> Tensor:
        return self._ready_for(input).all_reduce(input.data.contiguous(), out)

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
        comm, input = self._ready_for(input), input.data.contiguous()
        if sizes is None or len(set(sizes)) == 1:
            return comm.reduce_scatter(input, out)
        return comm.reduce_scatter_v(input, out, sizes=sizes)

    def all_reduce_rmsnorm(
        self, input: Tensor, residual: Tensor | None, weight: Tensor, eps: float, **more: Any
    ) -> tuple[Tensor, Tensor]:
        """The norm's result, and the new residual."""
        input = input.data.contiguous()
        residual = None if residual is None else residual.data.contiguous()
        total = torch.empty_like(input)
        out = self._ready_for(input).all_reduce_rmsnorm(
            input, weight.data, residual=residual, residual_out=total, eps=eps, **more
        )
        return out, total

    def _ready_for(self, input: Tensor) -> Communicator:
        """The engine's warm-up is the first to use a dtype, so no request waits for a compile."""
        if input.dtype not in self._prepared:
            for operation in ("all_reduce", "reduce_scatter", "all_reduce_rmsnorm"):
                self.comm.prepare(operation, input.dtype)
            self.comm.reduce(
                input.new_zeros(1)
            )  # Uneven reductions get their memory at a first call.
            self._prepared.add(input.dtype)
        return self.comm

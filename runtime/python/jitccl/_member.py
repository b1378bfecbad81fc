"""A communicator apart from its operations: how it starts and ends, and its memory."""

from __future__ import annotations

import math
import operator
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from os import PathLike
from typing import TYPE_CHECKING, Any, TypedDict

from . import _arrays, _calls, _core
from .custom import CustomKernel, Epilogue, code_of
from .errors import ArgumentError, Error

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack  # `typing` lacks them in Python 3.10.

    from ._rank import Rank

LONGEST_TIMEOUT = timedelta(days=365)


class Options(TypedDict, total=False):
    """As in communicator.hpp. What is left out comes from the JITCCL_* variables."""

    device: str
    device_index: int
    transport: str
    workspace_bytes: int
    timeout: float
    """In seconds."""
    max_blocks: int
    tuning_file: str | PathLike[str]
    node: str
    trace: bool


def _read(options: Options) -> _core.Options:
    for name in options.keys() - Options.__annotations__.keys():
        raise TypeError(
            f"unknown option '{name}'. Valid ones: {', '.join(Options.__annotations__)}"
        )
    torch = sys.modules.get("torch")
    # PyTorch may have chosen its device with no context that would show it.
    has_device = torch is not None and torch.cuda.is_initialized()
    current = torch.cuda.current_device() if torch is not None and has_device else None
    return _core.Options(**options, current_device=current)


def _connect(join: Callable[[_core.Options], _core.Core], options: Options) -> _core.Core:
    try:
        read = _read(options)
    except Exception as error:
        # This rank still meets the others, so that they fail at once.
        node = options.get("node")
        with suppress(Error):
            join(_core.Options(node=node if isinstance(node, str) else None, refusal=ascii(error)))
        raise
    return join(read)


@cache
def _announce_exit_of(_process_id: int) -> None:
    """A forked worker of multiprocessing ends without the C library's handlers for exit."""
    util = sys.modules.get("multiprocessing.util")
    if util is not None:
        util.Finalize(None, _core.announce_exit, exitpriority=0)


def takes_group_timeout(options: Options) -> bool:
    """A process group's deadline holds unless the option or JITCCL_TIMEOUT sets one."""
    return options.get("timeout") is None and not os.environ.get("JITCCL_TIMEOUT", "").strip()


def _timeout_of(group: Any, device: Any) -> float:
    """In seconds. PyTorch has no public way to ask."""
    timeout: timedelta = group._get_backend(device).options._timeout
    return min(timeout, LONGEST_TIMEOUT).total_seconds()


def _c_int(role: str, value: int) -> int:
    if not -(2**31) <= operator.index(value) < 2**31:
        raise ArgumentError(f"split: the {role} {value} does not fit in 32 bits")
    return operator.index(value)


class Member:
    rank: int
    world_size: int
    node_size: int
    device_name: str
    transport: str

    def __init__(self, core: _core.Core) -> None:
        """Use one of the class methods."""
        self._core = core
        _announce_exit_of(os.getpid())
        *facts, self._device_index = core.describe()
        self.rank, self.world_size, self.node_size, self.device_name, self.transport = facts  # type: ignore[assignment]
        self._torch_rank: Rank | None = None
        # torch.compile cannot import, so this may not wait for the first call.
        if "torch" in sys.modules:
            self._for_torch()

    @classmethod
    def from_process_group(cls, group: Any = None, **options: Unpack[Options]) -> Self:
        """Joins the ranks of a gloo or NCCL group, by default the world, on any hosts.

        The deadline is the group's, unless `timeout` or JITCCL_TIMEOUT sets one.
        """
        import torch
        import torch.distributed as dist

        if not dist.is_initialized() or dist.get_rank(group) < 0:
            raise ArgumentError("from_process_group needs a group that this process belongs to")
        world = dist.get_world_size(group)
        device = torch.device("cpu")
        if "gloo" not in str(dist.get_backend(group)) and "cpu:" not in dist.get_backend_config(
            group
        ):
            device = torch.device("cuda", options.get("device_index", torch.cuda.current_device()))

        if takes_group_timeout(options):
            options["timeout"] = _timeout_of(dist.group.WORLD if group is None else group, device)

        def all_gather(mine: bytes) -> bytes:
            # gloo writes on a thread of its own, which may not touch inference tensors.
            with torch.inference_mode(False):
                own = torch.tensor(list(mine), dtype=torch.uint8, device=device)
                parts = [torch.empty_like(own) for _ in range(world)]
                dist.all_gather(parts, own, group)
                return bytes(torch.cat(parts).tolist())

        return cls.from_all_gather(dist.get_rank(group), world, all_gather, **options)

    @classmethod
    def from_env(cls, **options: Unpack[Options]) -> Self:
        """Joins the other processes that torchrun, mpirun or srun started on this host."""
        return cls(_connect(_core.Core.from_env, options))

    @classmethod
    def from_all_gather(
        cls,
        rank: int,
        world_size: int,
        all_gather: Callable[[bytes], bytes],
        **options: Unpack[Options],
    ) -> Self:
        """`all_gather` takes this rank's bytes, and returns those of all ranks joined."""
        return cls(
            _connect(partial(_core.Core.from_all_gather, rank, world_size, all_gather), options)
        )

    @classmethod
    def join(cls, group: str, rank: int, world_size: int, **options: Unpack[Options]) -> Self:
        """Joins the threads or processes of this user that give the same `group`."""
        return cls(_connect(partial(_core.Core.join, group, rank, world_size), options))

    @staticmethod
    def unique_group() -> str:
        """A name for `join` that nobody else has."""
        return _core.unique_group()

    @_calls.host_step("split")
    def split(self, color: int | None, key: int = 0) -> Self | None:
        """Collective: the ranks of one `color` form a new communicator, in the order of `key`.

        Within a node it takes no device memory until its first call, which waits for all its ranks.
        """
        core = self._core.split(-1 if color is None else _c_int("color", color), _c_int("key", key))
        return None if core is None else type(self)(core)

    def close(self) -> None:
        """Waits for the work on the device, and raises a failure that nothing else has raised.

        Tensors from `empty` stay valid.
        """
        self._core.close(True)

    def abort(self) -> None:
        """Fails the communicator on all ranks, which ends every wait. Any thread may call it."""
        self._core.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failure must not hide the exception that is on its way, so then it is only logged.
        self._core.close(kind is None)

    @property
    def device(self) -> str:
        """Where tensors have to be: "cuda:0", or "cpu" on the simulator."""
        return "cpu" if self._device_index < 0 else f"cuda:{self._device_index}"

    @_calls.host_step("allocate")
    def empty(self, *shape: int | Sequence[int], dtype: Any = None) -> Any:
        """Collective: a registered tensor, which peers reach with no copy.

        With a NumPy dtype it is an array. Its memory goes back once all ranks have dropped it.
        """
        given: Any = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        extents = [operator.index(extent) for extent in given]
        dtype = _arrays.usual_dtype() if dtype is None else dtype
        size = math.prod(extents) * _arrays.item_size(dtype)
        if min(extents, default=0) < 0 or size >= 2**63:
            raise ArgumentError(f"empty: {tuple(extents)} is not the shape of any tensor")
        if self._device_index >= 0 and not _arrays.is_torch(dtype):
            raise ArgumentError("empty: a NumPy array cannot be on a GPU; give a PyTorch dtype")
        return _arrays.view(self._core.allocate(size), extents, dtype)

    @_calls.host_step("register_buffer")
    def register(self, tensor: Any) -> Any:
        """Collective: the same memory as a registered tensor, for as long as the result is kept.

        The tensor's memory is held until all ranks have dropped the result and reclaimed it.
        Memory that peers cannot map stays plain, and works all the same.
        """
        # The method is unbound for Dynamo's sake, as in _operators.py.
        memory = _core.Core.register(self._core, _arrays.exported(tensor))
        view = _arrays.view(memory, tensor.shape, tensor.dtype)
        if hasattr(tensor, "flags"):
            view.flags.writeable = tensor.flags.writeable
        return view

    @_calls.host_step("reclaim")
    def reclaim(self) -> None:
        """Collective: gives back what all ranks have dropped. `empty` does so too."""
        self._core.reclaim()

    def suspend(self) -> None:
        """Collective: gives back the communicator's own device memory. It needs `transport="vmm"`.

        Until `resume`, calls raise and no graph that holds one may be replayed.
        """
        self._core.suspend()

    def resume(self) -> None:
        """Collective: takes new memory at the old addresses, so graphs work again."""
        self._core.resume()

    @_calls.host_step("prepare")
    def prepare(
        self,
        operation: str | CustomKernel,
        dtype: Any,
        *,
        op: str = "sum",
        shape: tuple[int, int, int] | None = None,
        epilogue: Epilogue | None = None,
    ) -> None:
        """Collective: loads an operation's kernels, and for a GEMM makes room for (m, n, k)."""
        if isinstance(operation, CustomKernel):
            name, code = "", code_of(operation, CustomKernel)
        else:
            name, code = operation, code_of(epilogue, Epilogue)
        self._core.prepare(name, _arrays.dtype_name(dtype), op, shape, code)

    def synchronize(self) -> None:
        """Waits for the current stream, then checks."""
        self._core.synchronize(0 if self._torch_rank is None else self._torch_rank.stream())

    def check(self) -> None:
        """Raises if a rank was late, gone or in disagreement. It never waits."""
        self._core.check()

    def counters(self) -> dict[str, int]:
        """What this rank has done to get its kernels."""
        names = ("compiles", "cache_hits", "damaged_entries", "failed_stores")
        return dict(zip(names, self._core.counters(), strict=True))

    @_calls.host_step("write_trace")
    def write_trace(self, path: str | PathLike[str]) -> str:
        """Collective, with `trace=True`: writes a Perfetto trace, and returns a summary."""
        return self._core.write_trace(path)

    def _for_torch(self) -> Rank:
        if self._torch_rank is None:
            from ._rank import Rank

            self._torch_rank = Rank(self._core, self.world_size, self._device_index)
        return self._torch_rank

    def _needs_gradient(self, *tensors: Any) -> bool:
        return _arrays.is_torch(tensors[0]) and self._for_torch().needs_gradient(tensors)

    def _run(self, name: str, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        if "torch" in sys.modules:
            (self._torch_rank or self._for_torch()).run(name, arguments, outputs)
        else:
            getattr(self._core, name)(0, *arguments)

    def _run_with(
        self,
        name: str,
        arguments: tuple[Any, ...],
        outputs: tuple[Any, ...],
        factor: float,
        code: Epilogue | CustomKernel | None,
    ) -> None:
        """For a call that may have a factor or the caller's own code, which no operator takes."""
        if code is None and factor == 1:
            self._run(name, arguments, outputs)
            return
        run = _calls.uncompiled(Member._run_with_extras, sys.modules.get("torch"))
        run(self, name, arguments, outputs, factor, code)

    def _run_with_extras(
        self,
        name: str,
        arguments: tuple[Any, ...],
        outputs: tuple[Any, ...],
        factor: float,
        code: Any,
    ) -> None:
        text = code_of(code, CustomKernel if name == "launch" else Epilogue)
        given, written = ((), ()) if code is None else code._admitted(name)
        if "torch" in sys.modules:
            self._for_torch().refuse_gradient(name, (*arguments, *given))
        extras = _core.Extras(factor, text, tuple(map(_arrays.exported, given)))
        self._run(f"{name}_with", (*arguments, extras), (*outputs, *written))

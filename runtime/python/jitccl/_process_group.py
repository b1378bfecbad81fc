"""The torch.distributed back end. docs/distributed.md is the manual.

It is a ProcessGroup, since Python can make a Backend only from PyTorch 2.14 on.
"""

# PyTorch is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any, allow-untyped-decorators

import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.distributed.algorithms.join import Join

from . import _calls, _functional, _steps
from ._lane import FINISHED, Lane, Step, Work, is_simulated
from ._routes import Routes, attach_gloo
from ._short_forms import SHORT_FORMS
from ._steps import plain
from .communicator import Communicator
from .errors import ArgumentError

_CPU = torch.device("cpu")
Plan = tuple[Sequence[Step], list[Tensor]]
"""A call's steps, and its outputs."""


def _first_tensor(value: Any) -> Tensor:
    while isinstance(value, list):
        if not value:
            raise ArgumentError("a list of tensors is empty")
        value = value[0]
    tensor: Tensor = value
    return tensor


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return plain(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _each(step: Callable[..., None], outs: list[Any], inputs: list[Any], *more: Any) -> list[Step]:
    return [partial(step, out, input, *more) for out, input in zip(outs, inputs, strict=True)]


def _collective(options: Any, *old_names: str, own: int = 0) -> Callable[..., Any]:
    """Makes a method of a function that plans it. Every rank has a tensor in argument `own`."""

    def decorate(plan: Callable[..., Plan]) -> Callable[..., Any]:
        arity = plan.__code__.co_argcount - 2
        short_form = SHORT_FORMS.get(plan.__name__)
        label = "jitccl:" + re.sub("^all(?=[rg])", "all_", plan.__name__)
        names = (plan.__name__, *old_names)
        on_gloo = next(
            (getattr(dist.ProcessGroup, it) for it in names if hasattr(dist.ProcessGroup, it)), None
        )

        @functools.wraps(plan)
        def method(group: "ProcessGroupJitccl", *args: Any, **keywords: Any) -> Any:
            opts: Any = args[arity] if len(args) > arity else keywords.get("opts")
            if not isinstance(opts, options):
                fields: dict[str, Any] = {}
                is_short = opts is not None or keywords or isinstance(args[own], Tensor)
                if short_form is not None and is_short:
                    args, fields = short_form(*args, **keywords)
                opts = options()
                for name, value in fields.items():
                    setattr(opts, name, value)
            device = _first_tensor(args[own]).device
            if group._is_for_gloo(device) and on_gloo is not None:
                return on_gloo(group.routes.gloo, *args[:arity], opts)
            steps, outputs = plan(group, *map(_plain, args[:arity]), opts)
            lane = group.routes.lane(device)
            if not profiler._is_profiler_enabled:
                return _make(lane, steps, outputs, opts.asyncOp)
            with profiler.record_function(label):
                return _make(lane, steps, outputs, opts.asyncOp)

        return torch.compiler.disable(method)  # type: ignore[no-any-return]

    return decorate


@dataclass
class _Batch:
    source: object = None
    """The list that batch_isend_irecv is going through, unless PyTorch marks the batch's end."""
    sends: list[tuple[Tensor, int]] = field(default_factory=list)
    receives: list[tuple[Tensor, int]] = field(default_factory=list)

    def add(self, tensor: Tensor, peer: int, is_send: bool) -> None:
        (self.sends if is_send else self.receives).append((plain(tensor), peer))

    def start(self, lane: Lane) -> Work:
        def count(comm: Communicator) -> None:
            _calls.count_operation(comm._core, comm.world_size, "send_recv_batch", vars(self))

        step = partial(_steps.send_and_receive, self.sends, self.receives)
        return lane.start([step], [tensor for tensor, _ in self.receives], count)


def _locals_of_caller(function: Callable[..., Any]) -> dict[str, Any] | None:
    """For the two functions of PyTorch that do not tell a Python group what they need of it."""
    code = inspect.unwrap(function).__code__
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is code:
            return frame.f_locals
    return None


def _make(lane: Lane, steps: Sequence[Step], outputs: list[Tensor], is_async: bool) -> Any:
    if not is_async:
        lane.run(steps)
        return FINISHED
    work = lane.start(steps, outputs)
    # DDP's join() hands the work to C++, which cannot ask a Python one for its result.
    if outputs and outputs[0].numel() == 1 and _locals_of_caller(Join.notify_join_context):
        return torch._C._distributed_c10d._create_work_from_future(work.get_future())
    return work


class _Backend:
    """What PyTorch asks of a group's back end for a device."""

    supports_coalescing = True
    supports_splitting = True
    supports_shrinking = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._splits = 0

    @property
    def options(self) -> Any:
        return SimpleNamespace(_timeout=self._routes.timeout)

    def name(self) -> str:
        return "jitccl"

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return False

    def comm_split_count(self) -> int:
        return self._splits

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """A group is made without the ranks outside it."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Only the default group is set up at once, so that an unused one takes no memory."""
        if not dist.is_initialized():
            self._routes.lane(device).communicator()

    def _set_sequence_number_for_group(self) -> None:
        """Communicators count their own calls."""


class ProcessGroupJitccl(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self.is_simulated = is_simulated()
        self.routes = Routes(store, rank, size, timeout)
        self._backend = _Backend(self.routes)
        self._batch: _Batch | None = None
        # The base class keeps its name in a back end, and PyTorch's hooks ask for one. In the
        # simulator, a call that bypasses this class must fail as it would on a GPU.
        attach_gloo(
            self, self.routes.gloo._get_backend(_CPU), "meta" if self.is_simulated else "cpu"
        )
        _functional.take_over(ProcessGroupJitccl, "CPU" if self.is_simulated else "CUDA")

    def getBackendName(self) -> str:
        return "jitccl"

    name = _get_backend_name = getBackendName

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU] if self.is_simulated else [torch.device("cuda"), _CPU]

    def _get_backend(self, device: torch.device) -> Any:
        return self.routes.gloo._get_backend(_CPU) if self._is_for_gloo(device) else self._backend

    get_backend = _get_backend

    def get_group_store(self) -> dist.Store:
        return self.routes.store

    def set_timeout(self, timeout: timedelta) -> None:
        """A communicator that has been set up keeps its deadline."""
        self.routes.gloo.set_timeout(timeout)
        self.routes.timeout = timeout

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        **_: object,
    ) -> "ProcessGroupJitccl | None":
        self._backend._splits += 1
        if self.rank() not in ranks:
            return None
        store = dist.PrefixStore(f"split {self._backend._splits} {ranks}", self.routes.store)
        part = ProcessGroupJitccl(
            store, ranks.index(self.rank()), len(ranks), timeout or self.routes.timeout
        )
        part._set_group_name(group_name or "")
        part._set_group_desc(group_desc or "")
        return part

    def shutdown(self) -> None:
        self.routes.close()

    def abort(self) -> None:
        self.routes.abort()

    @_collective(dist.AllreduceOptions)
    def allreduce(self, tensors: list[Tensor], opts: Any) -> Plan:
        return [partial(_steps.all_reduce, tensor, opts.reduceOp) for tensor in tensors], tensors

    @_collective(dist.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any) -> Plan:
        return [partial(_steps.all_reduce, tensor, opts.reduceOp) for tensor in tensors], tensors

    @_collective(dist.ReduceOptions)
    def reduce(self, tensors: list[Tensor], opts: Any) -> Plan:
        return [partial(_steps.reduce, it, opts.reduceOp, opts.rootRank) for it in tensors], tensors

    @_collective(dist.BroadcastOptions)
    def broadcast(self, tensors: list[Tensor], opts: Any) -> Plan:
        return [partial(_steps.broadcast, tensor, opts.rootRank) for tensor in tensors], tensors

    @_collective(distributed_c10d.AllgatherOptions, own=1)
    def allgather(self, outs: list[list[Tensor]], inputs: list[Tensor], _opts: Any) -> Plan:
        return _each(_steps.all_gather, outs, inputs), [out for some in outs for out in some]

    @_collective(distributed_c10d.AllgatherOptions, own=1)
    def allgather_coalesced(
        self, outs: list[list[Tensor]], inputs: list[Tensor], _opts: Any
    ) -> Plan:
        by_input = [list(some) for some in zip(*outs, strict=True)]
        return _each(_steps.all_gather, by_input, inputs), [out for some in outs for out in some]

    @_collective(distributed_c10d.AllgatherOptions, "_allgather_base")
    def all_gather_single(self, out: Tensor, input: Tensor, _opts: Any) -> Plan:
        return [partial(_steps.all_gather_single, out, input)], [out]

    @_collective(distributed_c10d.AllgatherOptions, "allgather_into_tensor_coalesced")
    def all_gather_single_coalesced(
        self, outs: list[Tensor], inputs: list[Tensor], _opts: Any
    ) -> Plan:
        return _each(_steps.all_gather_single, outs, inputs), outs

    @_collective(dist.ReduceScatterOptions)
    def reduce_scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Plan:
        return _each(_steps.reduce_scatter, outs, inputs, opts.reduceOp), outs

    @_collective(dist.ReduceScatterOptions, "_reduce_scatter_base")
    def reduce_scatter_single(self, out: Tensor, input: Tensor, opts: Any) -> Plan:
        return [partial(_steps.reduce_scatter_single, out, input, opts.reduceOp)], [out]

    @_collective(dist.ReduceScatterOptions, "reduce_scatter_tensor_coalesced")
    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], inputs: list[Tensor], opts: Any
    ) -> Plan:
        return _each(_steps.reduce_scatter_single, outs, inputs, opts.reduceOp), outs

    @_collective(dist.AllToAllOptions, "alltoall_base")
    def all_to_all_single(
        self, out: Tensor, input: Tensor, out_splits: list[int], input_splits: list[int], _opts: Any
    ) -> Plan:
        return [partial(_steps.all_to_all_single, out, input, out_splits, input_splits)], [out]

    @_collective(dist.AllToAllOptions)
    def alltoall(self, outs: list[Tensor], inputs: list[Tensor], _opts: Any) -> Plan:
        return [partial(_steps.all_to_all, outs, inputs)], outs

    @_collective(dist.GatherOptions, own=1)
    def gather(self, outs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Plan:
        parts = outs[0] if outs else []
        return [partial(_steps.gather, parts, inputs[0], opts.rootRank)], parts

    @_collective(dist.GatherOptions, own=1)
    def gather_single(self, out: Tensor, input: Tensor, opts: Any) -> Plan:
        return [partial(_steps.gather_single, out, input, opts.rootRank)], [out]

    @_collective(dist.ScatterOptions)
    def scatter(self, outs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Plan:
        return [partial(_steps.scatter, outs[0], inputs[0] if inputs else [], opts.rootRank)], outs

    # These are the names of PyTorch 2.12 and before.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    @torch.compiler.disable
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Any:
        """As with NCCL, it ends once all ranks' earlier calls have, and it sets the group up."""
        if self.routes.lane_in_use() is None and (device := self._device_for_barrier(opts)):
            self.routes.lane(device)
        self.routes.synchronize()
        own = dist.BarrierOptions()
        if timeout := timeout or getattr(opts, "timeout", opts):
            own.timeout = timeout
        work = self.routes.gloo._get_backend(_CPU).barrier(own)
        if not getattr(opts, "asyncOp", True):
            work.wait()
        return work

    @torch.compiler.disable
    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        if self._is_for_gloo(tensors[0].device):
            return self.routes.gloo.send(tensors, peer, tag)
        return self._message(tensors[0], peer, is_send=True)

    @torch.compiler.disable
    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> Any:
        if self._is_for_gloo(tensors[0].device):
            return self.routes.gloo.recv(tensors, peer, tag)
        return self._message(tensors[0], peer, is_send=False)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Any:
        if self._is_for_gloo(tensors[0].device):
            return self.routes.gloo.recv_anysource(tensors, tag)
        raise ArgumentError("recv needs the rank that sends, as it does with NCCL")

    def _start_coalescing(self, device: torch.device) -> None:
        if self._is_for_gloo(device):
            self.routes.gloo._start_coalescing(device)
        self._batch = _Batch()

    def _end_coalescing(self, _device: torch.device) -> Any:
        batch, self._batch = self._batch or _Batch(), None
        if messages := batch.sends or batch.receives:
            return batch.start(self.routes.lane(messages[0][0].device))
        # Collectives have started at once, and this comes after them.
        lane = self.routes.lane_in_use()
        return FINISHED if lane is None else lane.start([], [])

    def _device_for_barrier(self, opts: Any) -> torch.device | None:
        """Collective. There is none if all ranks are on GPU 0 of several, as none has chosen."""
        if self.is_simulated:
            return _CPU
        if not torch.cuda.is_available():
            return None
        named = getattr(opts, "device_ids", None) or [getattr(self.bound_device_id, "index", None)]
        index = torch.cuda.current_device() if named[0] is None else named[0]
        votes = torch.tensor(
            int(index != 0 or named[0] is not None or torch.cuda.device_count() == 1), device=_CPU
        )
        self.routes.gloo.allreduce([votes]).wait()
        return torch.device("cuda", index) if votes else None

    def _is_for_gloo(self, device: torch.device) -> bool:
        return device.type == "cpu" and not self.is_simulated

    def _message(self, tensor: Tensor, peer: int, *, is_send: bool) -> Work | None:
        """A batch has one result, which its last message gives."""
        if self._batch is not None and self._batch.source is None:
            self._batch.add(tensor, peer, is_send)
            return None
        # Older releases of PyTorch pass on the messages of a batch as if each were alone.
        caller = _locals_of_caller(distributed_c10d.batch_isend_irecv)
        if caller is None:
            single = _Batch()
            single.add(tensor, 1 if is_send else 0, is_send)
            link = (self.rank(), peer) if is_send else (peer, self.rank())
            return single.start(self.routes.lane(tensor.device, link))
        source = caller["p2p_op_list"]
        if self._batch is None or self._batch.source is not source:
            self._batch = _Batch(source)
        self._batch.add(tensor, peer, is_send)
        is_last = len(self._batch.sends) + len(self._batch.receives) == len(source)
        return self._end_coalescing(tensor.device) if is_last else None

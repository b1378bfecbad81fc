"""The calls of torch.distributed as steps on a communicator, for tensors of any strides."""

import collections
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .communicator import Communicator
from .errors import ArgumentError

_OPS = dist.ReduceOp.RedOpType
_REDUCTIONS = {
    _OPS.SUM: "sum",
    _OPS.AVG: "avg",
    _OPS.MAX: "max",
    _OPS.MIN: "min",
    _OPS.PRODUCT: "product",
    _OPS.BAND: "bit_and",
    _OPS.BOR: "bit_or",
    _OPS.BXOR: "bit_xor",
    _OPS.PREMUL_SUM: "sum",
}


def plain(tensor: Tensor) -> Tensor:
    """The same memory, out of autograd's sight, as PyTorch's own back ends treat it."""
    if type(tensor) is not Tensor:
        functional = sys.modules.get("torch.distributed._functional_collectives")
        if functional and isinstance(tensor, functional.AsyncCollectiveTensor):
            tensor = tensor.trigger_wait()
    return tensor.data


def _read(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        raise ArgumentError(f"a tensor has the layout {tensor.layout}, and needs torch.strided")
    return tensor.contiguous()


def _room_for(out: Tensor) -> Tensor:
    """`out`, if a call can write it. `_finish` takes the result there."""
    if out.is_contiguous() and not out.is_conj() and not out.is_neg():
        return out
    return torch.empty_like(out, memory_format=torch.contiguous_format)


def _finish(out: Tensor, result: Tensor) -> None:
    if result is not out:
        out.copy_(result.view(out.shape))


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    _check_dtypes(tensors[0], tensors)
    # Unlike torch.cat, these copies have no kernel to load, which would wait for pending messages.
    sizes = [tensor.numel() for tensor in tensors]
    joined = tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(joined.split(sizes), tensors, strict=True):
        part.copy_(_read(tensor).view(-1))
    return joined


def _spread(joined: Tensor, outs: Sequence[Tensor]) -> None:
    for out, part in zip(outs, joined.split([out.numel() for out in outs]), strict=True):
        _finish(out, part)


def _check_dtypes(first: Tensor, tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype != first.dtype:
            raise ArgumentError(
                f"the tensors need one dtype, and have {first.dtype} and {tensor.dtype}"
            )


def _sizes(comm: Communicator, tensors: Sequence[Tensor], own: Tensor) -> list[int]:
    if len(tensors) != comm.world_size:
        raise ArgumentError(f"the list needs {comm.world_size} tensors, and has {len(tensors)}")
    _check_dtypes(own, tensors)
    return [tensor.numel() for tensor in tensors]


def _as_real(tensor: Tensor, op: Any) -> Tensor:
    """A complex tensor's parts, which only sums reduce apart."""
    if not tensor.is_complex():
        return tensor
    if (name := _REDUCTIONS[op.op]) not in ("sum", "avg"):
        raise ArgumentError(f"complex tensors have no reduction {name}, only sums and averages")
    return torch.view_as_real(tensor)


def _terms(input: Tensor, op: Any) -> tuple[Tensor, str]:
    """What a rank adds to a reduction, and the reduction's name."""
    terms = _read(input)
    kind = op.op
    if terms.itemsize == 1 and terms.is_floating_point():
        terms = terms.float()  # The communicator does not reduce fp8.
    if kind == _OPS.PREMUL_SUM:
        # Here the factor may be a tensor, and may differ between ranks.
        if not terms.is_floating_point():
            raise ArgumentError(f"a pre-multiplied sum needs floats, not {terms.dtype}")
        factor = op.__getstate__()[1]
        terms = terms * (factor.reshape(()) if isinstance(factor, Tensor) else factor)
    return terms, _REDUCTIONS[kind]


def _room_like(terms: Tensor, input: Tensor, out: Tensor) -> Tensor:
    _check_dtypes(input, [out])
    return _room_for(out) if terms.dtype == out.dtype else terms.new_empty(out.shape)


def all_reduce(tensor: Tensor, op: Any, comm: Communicator) -> None:
    tensor = _as_real(tensor, op)
    terms, name = _terms(tensor, op)
    _finish(tensor, comm.all_reduce(terms, terms, op=name))


def reduce(tensor: Tensor, op: Any, root: int, comm: Communicator) -> None:
    tensor = _as_real(tensor, op)
    terms, name = _terms(tensor, op)
    # It is not in place, as a later piece's first use of a kernel has the whole call made again.
    if (total := comm.reduce(terms, root=root, op=name)) is not None:
        _finish(tensor, total)


def broadcast(tensor: Tensor, root: int, comm: Communicator) -> None:
    if comm.rank == root:
        data = _read(tensor).resolve_conj().resolve_neg()
        comm.broadcast(data, data, root=root)
    else:
        room = _room_for(tensor)
        _finish(tensor, comm.broadcast(room, room, root=root))


def all_gather_single(out: Tensor, input: Tensor, comm: Communicator) -> None:
    room = _room_for(out)
    comm.all_gather(_read(input).view(-1), room.view(-1))
    _finish(out, room)


def all_gather(outs: Sequence[Tensor], input: Tensor, comm: Communicator) -> None:
    sizes = _sizes(comm, outs, input)
    own, joined = _read(input).view(-1), input.new_empty(sum(sizes))
    if len(set(sizes)) == 1:
        comm.all_gather(own, joined)
    else:
        comm.all_gather_v(own, joined, sizes=sizes)
    _spread(joined, outs)


def reduce_scatter_single(out: Tensor, input: Tensor, op: Any, comm: Communicator) -> None:
    out, input = _as_real(out, op), _as_real(input, op)
    terms, name = _terms(input, op)
    room = _room_like(terms, input, out)
    comm.reduce_scatter(terms.view(-1), room.view(-1), op=name)
    _finish(out, room)


def reduce_scatter(out: Tensor, inputs: Sequence[Tensor], op: Any, comm: Communicator) -> None:
    out, inputs = _as_real(out, op), [_as_real(input, op) for input in inputs]
    sizes = _sizes(comm, inputs, out)
    if len(set(sizes)) == 1:
        reduce_scatter_single(out, _joined(inputs), op, comm)
        return
    terms, name = _terms(_joined(inputs), op)
    room = _room_like(terms, inputs[0], out)
    comm.reduce_scatter_v(terms, room.view(-1), sizes=sizes, op=name)
    _finish(out, room)


def _counts(comm: Communicator, tensor: Tensor, splits: Sequence[int]) -> list[int]:
    """The elements of each rank's part, from its rows. With no splits, the parts are equal."""
    rows = tensor.shape[0] if tensor.dim() != 0 else 1
    splits = splits or [rows // comm.world_size] * comm.world_size
    if len(splits) != comm.world_size or sum(splits) != rows:
        raise ArgumentError(f"{comm.world_size} ranks cannot share {rows} rows as {list(splits)}")
    return [split * (tensor.numel() // max(rows, 1)) for split in splits]


def all_to_all_single(
    out: Tensor,
    input: Tensor,
    out_splits: Sequence[int],
    input_splits: Sequence[int],
    comm: Communicator,
) -> None:
    sent, received = _counts(comm, input, input_splits), _counts(comm, out, out_splits)
    data, room = _read(input).view(-1), _room_for(out)
    if out_splits or input_splits:
        comm.all_to_all_v(data, room.view(-1), input_sizes=sent, out_sizes=received)
    else:
        comm.all_to_all(data, room.view(-1))
    _finish(out, room)


def all_to_all(outs: Sequence[Tensor], inputs: Sequence[Tensor], comm: Communicator) -> None:
    sent, received = _sizes(comm, inputs, inputs[0]), _sizes(comm, outs, inputs[0])
    _spread(comm.all_to_all_v(_joined(inputs), input_sizes=sent, out_sizes=received), outs)


def gather_single(out: Tensor, input: Tensor, root: int, comm: Communicator) -> None:
    room = _room_for(out)
    if comm.gather(_read(input).view(-1), room.view(-1), root=root) is not None:
        _finish(out, room)


def gather(outs: Sequence[Tensor], input: Tensor, root: int, comm: Communicator) -> None:
    if comm.rank == root:
        _check_like(comm, outs, input)
    if (joined := comm.gather(_read(input).view(-1), root=root)) is not None:
        _spread(joined, outs)


def scatter(out: Tensor, inputs: Sequence[Tensor], root: int, comm: Communicator) -> None:
    if comm.rank == root:
        _check_like(comm, inputs, out)
    room = _room_for(out)
    comm.scatter(_joined(inputs) if comm.rank == root else None, room.view(-1), root=root)
    _finish(out, room)


def _check_like(comm: Communicator, tensors: Sequence[Tensor], own: Tensor) -> None:
    if set(sizes := _sizes(comm, tensors, own)) != {own.numel()}:
        raise ArgumentError(
            f"the list's tensors need {own.numel()} elements each, and have {sizes}"
        )


def send_and_receive(
    sends: Sequence[tuple[Tensor, int]], receives: Sequence[tuple[Tensor, int]], comm: Communicator
) -> None:
    # PyTorch's pipelines receive twice into one tensor, which the communicator would refuse.
    uses = collections.Counter(tensor.data_ptr() for tensor, _ in (*sends, *receives))
    rooms = [
        (_room_for(out) if uses[out.data_ptr()] == 1 else out.new_empty(out.shape), source)
        for out, source in receives
    ]
    comm.send_recv_batch([(_read(input), to) for input, to in sends], rooms)
    for (out, _), (room, _) in zip(receives, rooms, strict=True):
        _finish(out, room)

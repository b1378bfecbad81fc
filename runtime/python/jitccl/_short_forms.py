"""A process group's methods also take bare tensors, with keywords in place of their options.

Each function gives the usual arguments, and the fields of the options. A timeout is the group's.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

Usual = tuple[tuple[Any, ...], dict[str, Any]]


def _allreduce(tensor: Any, op: Any = ReduceOp.SUM, timeout: object = None) -> Usual:
    return ([tensor] if isinstance(tensor, Tensor) else tensor,), {"reduceOp": op}


def _reduce(tensor: Tensor, root: int, op: Any = ReduceOp.SUM, timeout: object = None) -> Usual:
    return ([tensor],), {"rootRank": root, "reduceOp": op}


def _broadcast(tensor: Tensor, root: int, timeout: object = None) -> Usual:
    return ([tensor],), {"rootRank": root}


def _allgather(output_tensors: list[Tensor], input_tensor: Tensor, timeout: object = None) -> Usual:
    return ([output_tensors], [input_tensor]), {}


def _reduce_scatter(
    output: Tensor, input: list[Tensor], op: Any = ReduceOp.SUM, timeout: object = None
) -> Usual:
    return ([output], [input]), {"reduceOp": op}


def _gather(
    output_tensors: list[Tensor], input_tensor: Tensor, root: int, timeout: object = None
) -> Usual:
    return ([output_tensors], [input_tensor]), {"rootRank": root}


def _scatter(
    output_tensor: Tensor, input_tensors: list[Tensor], root: int, timeout: object = None
) -> Usual:
    return ([output_tensor], [input_tensors]), {"rootRank": root}


SHORT_FORMS: dict[str, Callable[..., Usual]] = {
    "allreduce": _allreduce,
    "reduce": _reduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "reduce_scatter": _reduce_scatter,
    "gather": _gather,
    "scatter": _scatter,
}

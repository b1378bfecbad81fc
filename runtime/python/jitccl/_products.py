"""How the GEMMs' rows are shared among the ranks, along any of a tensor's leading dimensions."""

from collections.abc import Callable
from typing import Any

from . import _arrays
from .errors import ArgumentError

_WRITTEN = ("out", "gathered", "gathered_scale")


def first_extent(name: str, input: Any, total: int | None, rank: int, world: int) -> int | None:
    """That of the result along dimension 0, or None if the operation keeps the input's."""
    if total is not None and name != "all_gather_gemm":
        raise ArgumentError(f"{name}: only all_gather_gemm takes a total")
    first = (_arrays.leading_extents(input) or [1])[0]

    def own_part(whole: int) -> int:
        shard = -(-whole // world)
        return min(whole, (rank + 1) * shard) - min(whole, rank * shard)

    if name == "all_gather_gemm":
        if total is not None and own_part(total) != first:
            share = f"rank {rank}'s part of a total of {total} is {own_part(total)}"
            raise ArgumentError(f"{name}: {share}, but its input has {first}")
        return first * world if total is None else total
    if name == "gemm_reduce_scatter":
        return own_part(first)
    return world * own_part(first) if name == "gemm_all_to_all" and first % world != 0 else None


def along(name: str, dim: int, multiply: Callable[..., Any], input: Any, **options: Any) -> Any:
    """Calls `multiply`, which shares dimension 0, with `dim` moved there."""
    dims = len(_arrays.leading_extents(input)) + 1
    if not -dims <= dim < dims or dim % dims == dims - 1:
        raise ArgumentError(
            f"{name}: dim is {dim}, which is none of the input's leading dimensions"
        )
    if options["epilogue"] is not None:
        raise ArgumentError(f"{name}: an epilogue goes only with dim=0")
    dim %= dims
    moved = dict(options)
    for role in (*_WRITTEN, "input_scale"):
        if (tensor := options[role]) is None or (
            role == "input_scale" and _arrays.count(tensor) == 1
        ):
            continue
        # A scale for each row need not have the last dimension.
        if tensor.ndim != dims and (role != "input_scale" or tensor.ndim != dims - 1):
            raise ArgumentError(
                f"{name}: with dim={dim}, {role} needs the input's {dims} dimensions"
            )
        moved[role] = _arrays.dense(_arrays.moved(tensor, dim, 0))
    result = multiply(_arrays.dense(_arrays.moved(input, dim, 0)), **moved)
    for role in _WRITTEN:
        if options[role] is not None:
            options[role][...] = _arrays.moved(moved[role], 0, dim)
    out = options["out"]
    return _arrays.dense(_arrays.moved(result, 0, dim)) if out is None else out

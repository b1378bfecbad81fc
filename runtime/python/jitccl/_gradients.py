"""The gradients of the operators that return new tensors.

Each function gives those of the operator's arguments that follow the communicator and its size.
`ctx.options` has the ones that are no tensors. For a GEMM those are the layout and the input's
first extent, and `saved` has the whole input and the weight.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _arrays
from .errors import ArgumentError

Saved = tuple[Tensor, ...]


def _call(ctx: Any, name: str, grad: Tensor, *arguments: Any) -> Any:
    backward = getattr(torch.ops.jitccl, f"{name}_in_backward")
    return backward(*ctx.comm, grad.contiguous(), *arguments)


def all_reduce(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    return _call(ctx, "all_reduce", grad, *ctx.options), None


def all_gather(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    return _call(ctx, "reduce_scatter", grad, "sum", *ctx.options), None


def reduce_scatter(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    op, dim = ctx.options
    return _call(ctx, "all_gather", grad if op == "sum" else grad / ctx.comm[1], dim), None, None


def _of_input(ctx: Any, name: str, grad: Tensor, weight: Tensor) -> Any:
    layout, first = ctx.options
    if _arrays.is_transposed(layout):
        return _call(ctx, name, grad, weight, None, "nk", first)
    # The product's columns are now the depth, which has to be a multiple of 8.
    if lack := -weight.shape[0] % 8:
        grad, weight = pad(grad, (0, lack)), pad(weight, (0, 0, 0, lack))
    return _call(ctx, name, grad, weight, None, "kn", first)


def _of_weight(ctx: Any, input: Tensor, whole_grad: Tensor, own_grad: Tensor) -> tuple[Any, ...]:
    """Of the weight, the bias and the two options."""
    rows = input.flatten(0, -2)
    grads = whole_grad[..., : own_grad.shape[-1]].flatten(0, -2)  # It may have been padded.
    first, second = (rows, grads) if _arrays.is_transposed(ctx.options[0]) else (grads, rows)
    needs_weight, needs_bias = ctx.needs_input_grad[3:5]
    return (
        first.t() @ second if needs_weight else None,
        own_grad.flatten(0, -2).sum(0) if needs_bias else None,
        None,
        None,
    )


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise ArgumentError("the GEMM operations have no gradients of second order")


def all_gather_gemm(ctx: Any, saved: Saved, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    _refuse_second_order()
    gathered, weight = saved
    is_needed = ctx.needs_input_grad[2]
    of_input = _of_input(ctx, "gemm_reduce_scatter", grad, weight) if is_needed else None
    return of_input, *_of_weight(ctx, gathered, grad, grad)


def gemm_reduce_scatter(ctx: Any, saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    _refuse_second_order()
    input, weight = saved
    of_input, whole = _of_input(ctx, "all_gather_gemm", grad, weight)
    return of_input, *_of_weight(ctx, input, whole, grad)

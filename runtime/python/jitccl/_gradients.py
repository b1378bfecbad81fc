"""The gradients of the operators that return new tensors.

Each function gives those of the operator's arguments that follow the communicator and its size.
A `keep` function has saved the tensors that it needs, and put the rest in `ctx.options`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import _arrays
from .errors import ArgumentError

Saved = tuple[Any, ...]


def _call(ctx: Any, name: str, grad: Tensor, *arguments: Any) -> Any:
    backward = getattr(torch.ops.jitccl, f"{name}_in_backward")
    return backward(*ctx.comm, grad.contiguous(), *arguments)


def keep_options(ctx: Any, _result: Any, _input: Tensor, *options: Any) -> None:
    ctx.options = options


def all_reduce(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    return _call(ctx, "all_reduce", grad, *ctx.options), None


def all_gather(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    return _call(ctx, "reduce_scatter", grad, "sum", *ctx.options), None


def reduce_scatter(ctx: Any, _saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    op, dim = ctx.options
    return _call(ctx, "all_gather", grad if op == "sum" else grad / ctx.comm[1], dim), None, None


def keep_factors(ctx: Any, _result: Any, input: Tensor, weight: Tensor, *rest: Any) -> None:
    """The options are the layout and the input's first extent."""
    ctx.options = rest[1], input.shape[0]
    ctx.save_for_backward(input, weight)


def keep_gathered(ctx: Any, results: Any, input: Tensor, weight: Tensor, *rest: Any) -> None:
    ctx.mark_non_differentiable(results[1])
    ctx.options = rest[1], input.shape[0]
    ctx.save_for_backward(results[1], weight)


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


def keep_dispatch(ctx: Any, results: Any, input: Tensor, ids: Tensor, *rest: Any) -> None:
    weights, _slots, grouped_rows, local_experts, experts, alignment = rest
    ctx.options = experts, alignment, local_experts
    ctx.input_shape = input.shape
    if weights is None or not weights.requires_grad:
        ctx.mark_non_differentiable(results[2])
    ctx.save_for_backward(results[1], None if grouped_rows is None else results[3], ids)


def moe_dispatch(ctx: Any, saved: Saved, *grads: Tensor) -> tuple[Any, ...]:
    """A token's gradient is the sum of its copies', which is a combine. So is a weight's."""
    received_ids, rows, ids = saved
    needs_input, _, needs_weights = ctx.needs_input_grad[2:5]
    of_input = of_weights = None
    if needs_input:
        sums = _call(ctx, "moe_combine", grads[0], received_ids, rows, None, ids, *ctx.options)
        of_input = sums.view(ctx.input_shape)
    if needs_weights:
        own = grads[2].where(received_ids >= 0, 0)
        of_weights = _call(ctx, "moe_combine", own, received_ids, None, None, ids, *ctx.options)
    return of_input, None, of_weights, None, None, None, None, None


def keep_combine(ctx: Any, _result: Tensor, input: Tensor, *rest: Any) -> None:
    received_ids, rows, weights, ids, *ctx.options = rest
    ctx.input_shape = input.shape
    needs_input = weights is not None and weights.requires_grad
    ctx.save_for_backward(input if needs_input else None, received_ids, rows, weights, ids)


def moe_combine(ctx: Any, saved: Saved, grad: Tensor) -> tuple[Any, ...]:
    """A token's gradient goes where the token went, which is a dispatch."""
    input, received_ids, rows, weights, ids = saved
    experts, alignment, local_experts = ctx.options
    count = math.prod(ctx.input_shape[:-1])
    # The input may lack the last expert's padding.
    sizes = received_ids.shape[0], None if rows is None else count + alignment - 1, local_experts
    spread = _call(ctx, "moe_dispatch", grad, ids, None, *sizes, experts, alignment)[0][:count]
    of_weights = None
    # A row of -1 stands for one more row at the end, which is zero or is dropped.
    if input is not None:
        products = (input.flatten(0, -2).float() * spread.float()).sum(-1)
        of_weights = pad(products, (0, 1))[rows]
    if weights is not None:
        of_rows = weights.new_zeros(count + 1).index_put((rows,), weights)[:-1]
        spread = (spread * of_rows[:, None]).to(grad.dtype)
    return spread.view(ctx.input_shape), None, None, of_weights, None, None, None, None

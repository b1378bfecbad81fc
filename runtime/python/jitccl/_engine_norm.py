"""All-reduce, residual, RMSNorm and quantisation as one operator, which both engines use."""

# PyTorch is no dependency, so mypy does not know its types.
# mypy: allow-untyped-decorators

import functools
from typing import Any, TypeGuard

import torch
from torch import Tensor

from . import _engine_group

SCALE_BLOCK = 128
LEAST_MAGNITUDE = 1 / 512
"""A row or block with only smaller values gets the scale of this one."""
_LARGEST_HIDDEN = 32768


def can_fuse(input: Tensor, residual: Tensor | None, weight: Tensor) -> bool:
    """Whether the operator takes these. It reads none of their values."""
    hidden = input.shape[-1]
    return bool(
        input.dtype in _engine_group.FLOATS
        and weight.dtype == input.dtype
        and weight.dim() == 1
        and weight.device == input.device
        and (residual is None or (residual.dtype, residual.dim()) == (input.dtype, input.dim()))
        and hidden % 8 == 0
        and hidden <= _LARGEST_HIDDEN
    )


def is_offered(group: _engine_group.EngineGroup | None) -> TypeGuard[_engine_group.EngineGroup]:
    """The order of the norm's own sums depends on the batch, which batch invariance rules out."""
    return group is not None and not group.engine.is_batch_invariant


def takes(
    group: _engine_group.EngineGroup | None, input: Tensor, residual: Tensor | None, weight: Tensor
) -> bool:
    """Whether a layer's call goes to the operator."""
    return is_offered(group) and group.takes_sum_of(input) and can_fuse(input, residual, weight)


@torch.library.custom_op("jitccl::engine_all_reduce_rmsnorm", mutates_args=())
def all_reduce_rmsnorm(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    group_name: str,
    fp8: torch.dtype | None = None,
    static_scale: Tensor | None = None,
    per_block: bool = False,
    column_alignment: int = 0,
) -> list[Tensor]:
    """The norm's result and the new residual, then any result in `fp8`, then any scales.

    Without `static_scale`, each row has a scale, or each block of one. The scales form a matrix. It
    is row-major, or else each of its columns starts at a multiple of `column_alignment` elements.
    """
    group = _engine_group.named(group_name)
    # The aliases need no gradient, and keep the compiler's marks off the caller's tensors.
    input, weight = input.data.contiguous(), weight.data
    residual = None if residual is None else residual.data.contiguous()
    static_scale = None if static_scale is None else static_scale.data
    run = _by_one_kernel if group.all_reduces(input) else _after_the_engines_sum
    results = run(
        group, input, residual, weight, eps, one_plus_weight, fp8, static_scale, per_block
    )
    if column_alignment:
        # The kernel writes its scales only by rows, so this layout costs a small copy.
        results[-1] = _empty_columns(results[-1], column_alignment).copy_(results[-1])
    return results


@all_reduce_rmsnorm.register_fake
def _shapes(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    group_name: str,
    fp8: torch.dtype | None = None,
    static_scale: Tensor | None = None,
    per_block: bool = False,
    column_alignment: int = 0,
) -> list[Tensor]:
    results = _empty_results(input, fp8, static_scale, per_block)
    if column_alignment:
        results[-1] = _empty_columns(results[-1], column_alignment)
    return results


def _empty_results(
    input: Tensor, fp8: torch.dtype | None, static_scale: Tensor | None, per_block: bool
) -> list[Tensor]:
    results = [input.new_empty(input.shape), input.new_empty(input.shape)]
    if fp8 is not None:
        results.append(input.new_empty(input.shape, dtype=fp8))
        if static_scale is None:
            hidden = input.shape[-1]
            shape = (input.numel() // hidden, hidden // SCALE_BLOCK if per_block else 1)
            results.append(input.new_empty(shape, dtype=torch.float32))
    return results


def _empty_columns(like: Tensor, alignment: int) -> Tensor:
    stride = (like.shape[0] + alignment - 1) // alignment * alignment
    return like.new_empty_strided(like.shape, (1, stride))


def _by_one_kernel(
    group: _engine_group.EngineGroup,
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    fp8: torch.dtype | None,
    static_scale: Tensor | None,
    per_block: bool,
) -> list[Tensor]:
    results = _empty_results(input, fp8, static_scale, per_block)
    outputs = dict(zip(("out", "residual_out", "fp8_out"), results, strict=False))
    for scales in results[3:]:
        role = "block_scales" if per_block else "token_scales"
        outputs[role] = scales.view(*input.shape[:-1], scales.shape[1])
    group.ready_for(input.dtype).all_reduce_rmsnorm(
        input,
        weight,
        residual=residual,
        eps=eps,
        one_plus_weight=one_plus_weight,
        static_scale=static_scale,
        **outputs,
    )
    return results


def _after_the_engines_sum(
    group: _engine_group.EngineGroup, input: Tensor, residual: Tensor | None, *more: Any
) -> list[Tensor]:
    total = group.engine.all_reduce(input.clone() if group.engine.overwrites else input)
    # One compile, in the engine's warm-up, then serves any number of tokens.
    for tensor in [total] if residual is None else [total, residual]:
        torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim() - 1)))
    # PyTorch makes a graph's first run below this key, so its second would compile the norm anew.
    with torch._C._AutoDispatchBelowADInplaceOrView():
        return list(_compiled_norm()(total, residual, *more))


@functools.cache
def _compiled_norm() -> Any:
    """Eager PyTorch would take a dozen kernels, and lose what the engine's all-reduce has won."""
    return torch.compile(_norm, dynamic=False)


def _norm(
    total: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    fp8: torch.dtype | None,
    static_scale: Tensor | None,
    per_block: bool,
) -> list[Tensor]:
    """What the kernel does after its all-reduce, for the sizes that the engine keeps."""
    total = total if residual is None else total + residual
    wide, factors = total.float(), weight.float() + 1 if one_plus_weight else weight.float()
    out = (wide * factors * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(total.dtype)
    if fp8 is None:
        return [out, total]
    largest, hidden = torch.finfo(fp8).max, out.shape[-1]
    columns = SCALE_BLOCK if per_block else hidden
    parts = out.float().view(-1, hidden // columns, columns)
    if static_scale is None:
        scales = parts.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAGNITUDE) / largest
    else:
        scales = static_scale.view(())
    quantised = (parts * scales.reciprocal()).clamp(-largest, largest).to(fp8).view(out.shape)
    return [out, total, quantised, *([scales.squeeze(-1)] if static_scale is None else [])]

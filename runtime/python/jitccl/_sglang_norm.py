"""The hooks that give SGLang's all-reduce, residual, RMSNorm and fp8 to one kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _engine_norm

Theirs = Callable[..., Any]

_VARIANTS = (
    "variance_size_override",
    "cast_x_before_out_mul",
    "fp32_residual",
    "override_orig_dtype",
    "x_pad_to_multiple",
)
"""A norm with one of these set computes something else than the kernel does."""


def _fusion_applies(theirs: Theirs, batch_size: int) -> Any:
    """By itself, SGLang offers its norms a sum only in some models, or after another option."""
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.layer_boundary.residual import add_norm
    from sglang.srt.runtime_context import get_exec, get_parallel

    stays_with_sglang = (
        not _engine_norm.is_offered(get_parallel().tp_group.jitccl)
        or get_exec().comm.enforce_disable_flashinfer_allreduce_fusion
        or add_norm.is_dp_attention_enabled()
        or add_norm.uses_cutedsl_ar_fusion()
        # With AITER, a call that goes back to SGLang is summed only if its own fusion is on.
        or layernorm._use_aiter
    )
    return theirs(batch_size) if stays_with_sglang else batch_size > 0


def _group_that_fuses(
    norm: Any, x: Tensor, residual: Tensor | None, weight: Tensor, use_attn_tp_group: bool
) -> str | None:
    from sglang.srt.layers.moe import post_experts_reduction_group
    from sglang.srt.runtime_context import get_parallel

    group = get_parallel().attn_tp_group if use_attn_tp_group else post_experts_reduction_group()
    if residual is None or any(getattr(norm, it, None) for it in _VARIANTS):
        return None
    return group.unique_name if _engine_norm.takes(group.jitccl, x, residual, weight) else None


def _all_reduce_and_norm(
    theirs: Theirs,
    norm: Any,
    x: Tensor,
    residual: Tensor | None,
    post_residual_addition: Tensor | None,
    weight: Tensor,
    use_attn_tp_group: bool = True,
) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
    from sglang.srt.layers.layernorm import _fp8_static_input_scale

    name = _group_that_fuses(norm, x, residual, weight, use_attn_tp_group)
    if name is None:
        return theirs(norm, x, residual, post_residual_addition, weight, use_attn_tp_group)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    arguments = (x, residual, weight.data, norm.variance_epsilon, False, name)
    # A model names the layer that follows, if that can take its input already in fp8.
    scale = _fp8_static_input_scale(getattr(norm, "_quant_linear", None))
    if scale is None or fp8_dtype != torch.float8_e4m3fn:
        return tuple(_engine_norm.all_reduce_rmsnorm(*arguments))
    _, total, values = _engine_norm.all_reduce_rmsnorm(*arguments, fp8_dtype, scale.data)
    return (values, scale, x.dtype), total


def _all_reduce_norm_and_quantise(
    theirs: Theirs,
    norm: Any,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    group_size: int = 128,
    use_attn_tp_group: bool = True,
    keep_bf16: bool = False,
) -> Any:
    from sglang.kernels.ops.quantization.fp8_kernel import fp8_dtype
    from sglang.srt.layers import layernorm

    name = _group_that_fuses(norm, x, residual, weight, use_attn_tp_group)
    has_blocks = group_size == _engine_norm.SCALE_BLOCK and x.shape[-1] % group_size == 0
    if name is None or not has_blocks or x.dim() != 2:
        return theirs(norm, x, residual, weight, group_size, use_attn_tp_group, keep_bf16)
    out, total, *quantised = _engine_norm.all_reduce_rmsnorm(
        x,
        residual,
        weight.data,
        norm.variance_epsilon,
        False,
        name,
        fp8_dtype,
        per_block=True,
        column_alignment=1 if layernorm._use_aiter_bpreshuffle_gfx95 else 0,
    )
    return (out, *quantised) if keep_bf16 else tuple(quantised), total


HOOKS: dict[str, Callable[..., Any]] = {
    "layers.layer_boundary.residual.add_norm.flashinfer_ar_fusion_applies": _fusion_applies,
    "layers.layernorm._forward_with_allreduce_fusion": _all_reduce_and_norm,
    "layers.layernorm._forward_with_allreduce_fusion_quant_per_group": (
        _all_reduce_norm_and_quantise
    ),
}

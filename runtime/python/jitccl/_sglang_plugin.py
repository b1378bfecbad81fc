"""Puts jitccl into SGLang, by hooks around its groups' methods, its fused norm and its output."""

# SGLang and PyTorch are no dependencies, so mypy does not know their types.
# mypy: allow-untyped-decorators

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from . import _engine_group
from ._engine_group import EngineGroup

_GROUPS = ("tp", "attention_tp", "moe_tp", "moe_ep")
Theirs = Callable[..., Any]


def install() -> None:
    group = "sglang.srt.distributed.parallel_state.GroupCoordinator"
    for target, hook in {
        f"{group}.__init__": _make_group,
        f"{group}.destroy": _destroy,
        f"{group}.all_reduce": _all_reduce,
        f"{group}._all_gather_into_tensor": _all_gather_into_tensor,
        f"{group}._reduce_scatter_tensor": _reduce_scatter_tensor,
        f"{group}.all_gatherv": _all_gatherv,
        f"{group}.reduce_scatterv": _reduce_scatterv,
        "sglang.srt.layers.layernorm._forward_with_allreduce_fusion": _all_reduce_and_norm,
        "sglang.srt.managers.scheduler_components.output_sender.SenderWrapper.send_output": _send,
    }.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _is_deterministic() -> bool:
    return bool(envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get())


def _make_group(theirs: Theirs, group: Any, *args: Any, **kwargs: Any) -> None:
    group.jitccl = None
    theirs(group, *args, **kwargs)
    # Elastic groups lose and regain ranks, which a communicator cannot.
    is_elastic = "mooncake" in str(torch.distributed.get_backend(group.device_group))
    if group.unique_name.partition(":")[0] in _GROUPS and group.world_size > 1 and not is_elastic:
        rival = None if _is_deterministic() else group.all_reduce
        group.jitccl = _engine_group.join(group.unique_name, group.cpu_group, group.device, rival)


def _destroy(theirs: Theirs, group: Any) -> None:
    own, group.jitccl = group.jitccl, None
    theirs(group)
    if own:
        own.close()


def _found(name: str) -> EngineGroup:
    own = _engine_group.find(name)
    if own is None:
        raise RuntimeError(f"jitccl: the group {name} has been destroyed")
    return own


# A compiled graph keeps these two as they are.
@torch.library.custom_op("jitccl::sglang_all_reduce", mutates_args=("tensor",))
def _all_reduce_in_place(tensor: Tensor, group_name: str) -> None:
    _found(group_name).all_reduce(tensor, tensor.data)


@torch.library.custom_op("jitccl::sglang_all_reduce_rmsnorm", mutates_args=())
def _fused(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str
) -> tuple[Tensor, Tensor]:
    return _found(group_name).all_reduce_rmsnorm(input, residual, weight, eps)


@_fused.register_fake
def _fused_shapes(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(input.shape)


def _all_reduce(theirs: Theirs, group: Any, input_: Tensor) -> Any:
    """It works in place, as SGLang's callers may expect of NCCL."""
    if not (group.jitccl and group.jitccl.all_reduces(input_) and input_.is_contiguous()):
        return theirs(group, input_)
    if torch.compiler.is_compiling():
        _all_reduce_in_place(input_, group.unique_name)
    else:
        group.jitccl.all_reduce(input_, input_.data)
    return input_


def _all_gather_into_tensor(theirs: Theirs, group: Any, output: Tensor, input: Tensor) -> Any:
    if not (group.jitccl and group.jitccl.moves(input)):
        return theirs(group, output, input)
    group.jitccl.all_gather(input.reshape(-1), None, output.data.view(-1))
    return None


def _reduce_scatter_tensor(theirs: Theirs, group: Any, output: Tensor, input: Tensor) -> Any:
    if not (group.jitccl and group.jitccl.reduces(input)):
        return theirs(group, output, input)
    group.jitccl.reduce_scatter(input.reshape(-1), None, output.data.view(-1))
    return output


def _all_gatherv(
    theirs: Theirs,
    group: Any,
    input_: Tensor | list[Tensor],
    sizes: list[int] | None = None,
    output: Tensor | None = None,
) -> Any:
    inputs = [input_] if isinstance(input_, Tensor) else input_
    is_taken = group.jitccl and all(map(group.jitccl.moves, inputs))
    if not is_taken or (output is not None and not isinstance(input_, Tensor)):
        return theirs(group, input_, sizes, output)
    return [group.jitccl.all_gather(input, sizes, output) for input in inputs]


def _reduce_scatterv(
    theirs: Theirs,
    group: Any,
    input_: Tensor,
    output: Tensor | None = None,
    sizes: list[int] | None = None,
) -> Any:
    if not (group.jitccl and group.jitccl.reduces(input_)):
        return theirs(group, input_, output, sizes)
    return group.jitccl.reduce_scatter(input_, sizes, output)


def _all_reduce_and_norm(
    theirs: Theirs,
    norm: Any,
    x: Tensor,
    residual: Tensor | None,
    post_residual_addition: Tensor | None,
    weight: Tensor,
    use_attn_tp_group: bool = True,
) -> Any:
    from sglang.srt.layers.moe import post_experts_reduction_group
    from sglang.srt.runtime_context import get_parallel

    group = get_parallel().attn_tp_group if use_attn_tp_group else post_experts_reduction_group()
    # The norm's sums are ordered by the size of the batch, which determinism rules out.
    if (
        residual is None
        or _is_deterministic()
        or not (group.jitccl and group.jitccl.all_reduces(x))
        or not _engine_group.can_fuse(x, residual, weight)
    ):
        return theirs(norm, x, residual, post_residual_addition, weight, use_attn_tp_group)
    if post_residual_addition is not None:
        residual = residual + post_residual_addition
    return _fused(x, residual, weight.data, norm.variance_epsilon, group.unique_name)


def _send(theirs: Theirs, *args: Any, **kwargs: Any) -> Any:
    _engine_group.check_all()
    return theirs(*args, **kwargs)

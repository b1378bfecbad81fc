"""Puts jitccl into SGLang, by hooks around its groups' methods, its sleep and its output."""

# SGLang and PyTorch are no dependencies, so mypy does not know their types.
# mypy: allow-untyped-decorators

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from . import _engine_group, _sglang_norm

_GROUPS = ("tp", "attention_tp", "moe_tp", "moe_ep")
Theirs = Callable[..., Any]


def install() -> None:
    group = "distributed.parallel_state.GroupCoordinator"
    weights = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
    hooks: dict[str, Callable[..., Any]] = {
        f"{group}.__init__": _make_group,
        f"{group}.destroy": _destroy,
        f"{group}.all_reduce": _all_reduce,
        f"{group}.all_gather": _all_gather,
        f"{group}._all_gather_into_tensor": _all_gather_into_tensor,
        f"{group}._reduce_scatter_tensor": _reduce_scatter_tensor,
        f"{group}.all_gatherv": _all_gatherv,
        f"{group}.reduce_scatterv": _reduce_scatterv,
        f"{weights}.release_memory_occupation": _follow_the_weights,
        f"{weights}.resume_memory_occupation": _follow_the_weights,
        "managers.scheduler_components.output_sender.SenderWrapper.send_output": _send,
    }
    for target, hook in (hooks | _sglang_norm.HOOKS).items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)


def _make_group(theirs: Theirs, group: Any, *args: Any, **kwargs: Any) -> None:
    group.jitccl = None
    theirs(group, *args, **kwargs)
    name, cpu_group = group.unique_name, group.cpu_group
    kind = name.partition(":")[0]
    if kind == "tp" and group.world_size == 1:
        _engine_group.tell(name, cpu_group, _engine_group.ALONE)
    if kind not in _GROUPS or group.world_size == 1:
        return
    # These groups lose and regain ranks, which a communicator cannot.
    if "mooncake" in str(torch.distributed.get_backend(group.device_group)):
        _engine_group.tell(name, cpu_group, _engine_group.ELASTIC)
        return
    group.jitccl = _engine_group.join(name, cpu_group, group.device, _engine_of(group))


def _engine_of(group: Any) -> _engine_group.Engine:
    from sglang.srt.runtime_context import get_exec, process_model_config

    def all_gather(input: Tensor) -> Tensor:
        group.all_gather_into_tensor(out := input.new_empty(len(input) * group.world_size), input)
        return out

    return _engine_group.Engine(
        group.all_reduce,
        all_gather,
        group.reduce_scatter_along_dim,
        overwrites=True,
        dtype=process_model_config().dtype,
        is_batch_invariant=bool(envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.get()),
        may_sleep=bool(get_exec().features.enable_memory_saver),
    )


def _destroy(theirs: Theirs, group: Any) -> None:
    own, group.jitccl = group.jitccl, None
    theirs(group)
    if own:
        own.close()


@torch.library.custom_op("jitccl::sglang_all_reduce", mutates_args=("tensor",))
def _all_reduce_in_place(tensor: Tensor, group_name: str) -> None:
    own = _engine_group.named(group_name)
    if own.all_reduces(tensor):
        own.all_reduce(tensor, tensor.data)
    else:
        tensor.copy_(own.engine.all_reduce(tensor))


def _all_reduce(theirs: Theirs, group: Any, input_: Tensor) -> Any:
    """It works in place, as SGLang's callers may expect of NCCL."""
    if not (group.jitccl and group.jitccl.takes_sum_of(input_) and input_.is_contiguous()):
        return theirs(group, input_)
    if torch.compiler.is_compiling():
        _all_reduce_in_place(input_, group.unique_name)
    else:
        group.jitccl.all_reduce(input_, input_.data)
    return input_


def _all_gather(
    theirs: Theirs,
    group: Any,
    input_: Tensor,
    dim: int = -1,
    output_tensor_list: list[Tensor] | None = None,
) -> Any:
    """It saves SGLang's copy into the order of `dim`. A compiled graph reaches the next hook."""
    is_plain = output_tensor_list is None and not torch.compiler.is_compiling()
    if not (is_plain and group.jitccl and group.jitccl.all_gathers(input_)):
        return theirs(group, input_, dim, output_tensor_list)
    return group.jitccl.comm.all_gather(input_.data.contiguous(), dim=dim)


def _all_gather_into_tensor(theirs: Theirs, group: Any, output: Tensor, input: Tensor) -> Any:
    if not (group.jitccl and group.jitccl.all_gathers(input)):
        return theirs(group, output, input)
    group.jitccl.all_gather(input.reshape(-1), None, output.data.view(-1))
    return None


def _reduce_scatter_tensor(theirs: Theirs, group: Any, output: Tensor, input: Tensor) -> Any:
    if not (group.jitccl and group.jitccl.reduce_scatters(input)):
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
    is_taken = group.jitccl and all(group.jitccl.all_gathers(it, sizes) for it in inputs)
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
    if not (group.jitccl and group.jitccl.reduce_scatters(input_)):
        return theirs(group, input_, output, sizes)
    return group.jitccl.reduce_scatter(input_, sizes, output)


def _follow_the_weights(theirs: Theirs, manager: Any, request: Any) -> Any:
    """While the weights are away, nothing can run or be loaded, so no group is needed."""
    from sglang.srt.constants import GPU_MEMORY_TYPE_WEIGHTS
    from sglang.srt.distributed.communication_op import _control_request_groups

    reply = theirs(manager, request)
    ranks = _control_request_groups()[0].ranks
    if manager.memory_saver_adapter.enabled and GPU_MEMORY_TYPE_WEIGHTS in manager.offload_tags:
        _engine_group.suspend_within(ranks)
    else:
        _engine_group.resume_within(ranks)
    return reply


def _send(theirs: Theirs, *args: Any, **kwargs: Any) -> Any:
    _engine_group.check_all()
    return theirs(*args, **kwargs)

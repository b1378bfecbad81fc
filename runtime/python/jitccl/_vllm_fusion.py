"""The compiler pass that gives vLLM's all-reduce, residual and RMSNorm to one kernel."""

# vLLM is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any, allow-untyped-decorators

import inspect
import operator
import sys
from typing import Any

import torch
import vllm.ir
from torch import Tensor
from torch.fx import Graph, Node
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.distributed import get_tp_group

from . import _engine_group

_aten = torch.ops.aten


@torch.library.custom_op("jitccl::vllm_all_reduce_rmsnorm", mutates_args=())
def _fused(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    one_plus_weight: bool,
    group_name: str,
) -> tuple[Tensor, Tensor]:
    """The norm's result, and the new residual."""
    group = _engine_group.find(group_name)
    if group and group.all_reduces(input):
        return group.all_reduce_rmsnorm(
            input, residual, weight, eps, one_plus_weight=one_plus_weight
        )
    total = torch.ops.vllm.all_reduce(input.contiguous(), group_name)
    weight = weight.float() + 1 if one_plus_weight else weight
    if residual is None:
        return vllm.ir.ops.rms_norm(total, weight, eps), total
    return vllm.ir.ops.fused_add_rms_norm(total, residual.contiguous(), weight, eps)  # type: ignore[no-any-return]


@_fused.register_fake
def _fused_shapes(input: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return input.new_empty(input.shape), input.new_empty(input.shape)


def _is(node: Any, target: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target == target


def _stored_weight(weight: Node) -> tuple[Node, bool]:
    """Gemma's norm passes `weight.float() + 1`, which the kernel works out itself."""
    if not _is(weight, _aten.add.Tensor) or weight.args[1:] != (1,) or weight.kwargs:
        return weight, False
    widened = weight.args[0]
    is_cast = _is(widened, torch.ops.prims.convert_element_type.default) or _is(
        widened, _aten._to_copy.default
    )
    return widened.args[0] if is_cast else widened, True


def _fuse(graph: Graph, norm: Node, has_residual: bool) -> None:
    names = [argument.name for argument in norm.target._schema.arguments]
    given = dict(zip(names, norm.args, strict=False)) | norm.kwargs
    total, residual = given["x"], given.get("x_residual")
    if not _is(total, torch.ops.vllm.all_reduce.default) or given["weight"] is None:
        return
    input, group_name = list(total.args) + list(total.kwargs.values())
    weight, one_plus_weight = _stored_weight(given["weight"])
    values = [None if it is None else it.meta["val"] for it in (input, residual, weight)]
    # With a residual, the fused call comes where the norm was and cannot give the sum itself.
    # Without one it comes where the sum was, so the weight has to be there by then.
    if (
        (len(total.users) > 1 if has_residual else total < weight)
        or residual is total
        or given.get("variance_size") is not None
        or not _engine_group.find(group_name)
        or not total.meta["val"].is_contiguous()
        or not _engine_group.can_fuse(*values)
    ):
        return

    def part(fused: Node, index: int) -> Node:
        node = graph.call_function(operator.getitem, (fused, index))
        node.meta["val"] = fused.meta["val"][index]
        return node

    with graph.inserting_before(norm if has_residual else total):
        arguments = (input, residual, weight, given["epsilon"], one_plus_weight, group_name)
        fused = graph.call_function(torch.ops.jitccl.vllm_all_reduce_rmsnorm.default, arguments)
        fused.meta["val"] = (
            norm.meta["val"] if has_residual else (norm.meta["val"], total.meta["val"])
        )
        norm.replace_all_uses_with(fused if has_residual else part(fused, 0))
        graph.erase_node(norm)
        if not has_residual:
            total.replace_all_uses_with(part(fused, 1))
    graph.erase_node(total)


class AllReduceNormPass(InductorPass):
    def __call__(self, graph: Graph) -> None:
        for norm in list(graph.nodes):
            if _is(norm, torch.ops.vllm_ir.fused_add_rms_norm.default):
                _fuse(graph, norm, has_residual=True)
            elif _is(norm, torch.ops.vllm_ir.rms_norm.default):
                _fuse(graph, norm, has_residual=False)

    def uuid(self) -> str:
        return str(self.hash_source(inspect.getsource(sys.modules[__name__])))


class PassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        # The norm's sums are ordered by the size of the batch, which batch invariance rules out.
        if envs.VLLM_BATCH_INVARIANT or not _engine_group.find(get_tp_group().unique_name):
            super().configure(config)
            return
        # This pass takes the place of vLLM's own, which would allocate a workspace.
        options = config.compilation_config.pass_config
        was_on, options.fuse_allreduce_rms = options.fuse_allreduce_rms, False
        try:
            super().configure(config)
        finally:
            options.fuse_allreduce_rms = was_on
        self.passes.insert(1 if options.eliminate_noops else 0, AllReduceNormPass())

"""The compiler pass that gives vLLM's all-reduce, residual, RMSNorm and fp8 to one kernel."""

# vLLM is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any

import inspect
import operator
import sys
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.distributed import get_tp_group

from . import _engine_group, _engine_norm, _vllm_quantisation
from ._vllm_quantisation import FP8, Quantisation, is_call, part_of, same_shape

_aten = torch.ops.aten


def _stored_weight(weight: Node) -> tuple[Node, bool]:
    """Gemma's norm passes `weight.float() + 1`, which the kernel works out itself."""
    if not is_call(weight, _aten.add.Tensor) or weight.args[1:] != (1,) or weight.kwargs:
        return weight, False
    widened = weight.args[0]
    is_cast = is_call(widened, torch.ops.prims.convert_element_type.default) or is_call(
        widened, _aten._to_copy.default
    )
    return widened.args[0] if is_cast else widened, True


def _is_sum(node: Any) -> bool:
    return is_call(node, torch.ops.vllm.all_reduce.default)


def _terms(x: Node) -> tuple[Node, Node | None]:
    """The sum and the residual in `x`. Models from Transformers add them apart from the norm."""
    if is_call(x, _aten.add.Tensor) and not x.kwargs:
        for total, residual in (x.args, x.args[::-1]):
            if _is_sum(total) and isinstance(residual, Node) and same_shape(total, residual):
                return total, residual
    return x, None


def _fuse(graph: Graph, norm: Node) -> None:
    names = [argument.name for argument in norm.target._schema.arguments]
    given = dict(zip(names, norm.args, strict=False)) | norm.kwargs
    # The fused call comes in place of the node that makes the new residual.
    if "x_residual" in given:
        total, residual, place = given["x"], given["x_residual"], norm
        normed, summed = part_of(norm, 0), part_of(norm, 1)
    else:
        (total, residual), place = _terms(given["x"]), given["x"]
        normed, summed = norm, place
    if not _is_sum(total) or given["weight"] is None:
        return
    input, group_name = list(total.args) + list(total.kwargs.values())
    weight, one_plus_weight = _stored_weight(given["weight"])
    values = [None if it is None else it.meta["val"] for it in (input, residual, weight)]
    if (
        # With a residual, the call cannot give the sum itself.
        (residual is not None and len(total.users) > 1)
        or residual is total
        or place < weight
        or given.get("variance_size") is not None
        or not _engine_group.find(group_name)
        or not total.meta["val"].is_contiguous()
        or (summed is not None and not summed.meta["val"].is_contiguous())
        or not _engine_norm.can_fuse(*values)
    ):
        return

    arguments = [input, residual, weight, given["epsilon"], one_plus_weight, group_name]
    replaced = [normed, summed]
    fp8 = normed and _quantisation_of(normed, place)
    if fp8:
        arguments += [FP8, fp8.static_scale, fp8.per_block, fp8.column_alignment]
        replaced += [fp8.values, fp8.scales]

    with graph.inserting_before(place):
        fused = _call(graph, torch.ops.jitccl.engine_all_reduce_rmsnorm.default, *arguments)
        for index, old in enumerate(replaced):
            if old is not None:
                new = _call(graph, operator.getitem, fused, index)
                # Scales in columns already have their shape, and must keep their strides.
                if index == 2 or (index == 3 and fp8 and not fp8.column_alignment):
                    new = _call(graph, _aten.reshape.default, new, _static_shape(old))
                old.replace_all_uses_with(new)
    # vLLM's own clean-up removes what is left of the quantisation.
    for node in dict.fromkeys((*norm.users, norm, place, total)):
        graph.erase_node(node)


def _quantisation_of(normed: Node, place: Node) -> Quantisation | None:
    """The first that a call at `place` can make."""
    for it in _vllm_quantisation.find(normed):
        results = [it.values] if it.scales is None else [it.values, it.scales]
        is_ready = it.static_scale is None or it.static_scale < place
        if is_ready and all(_static_shape(node).count(-1) <= 1 for node in results):
            return it
    return None


def _static_shape(node: Node) -> list[int]:
    """It has -1 for the number of tokens."""
    return [extent if isinstance(extent, int) else -1 for extent in node.meta["val"].shape]


def _call(graph: Graph, target: Any, *arguments: Any) -> Node:
    node = graph.call_function(target, arguments)
    values = map_arg(arguments, lambda it: it.meta["val"])
    with detect_fake_mode(values):
        node.meta["val"] = target(*values)
    return node


class AllReduceNormPass(InductorPass):
    def __call__(self, graph: Graph) -> None:
        norms = (torch.ops.vllm_ir.fused_add_rms_norm.default, torch.ops.vllm_ir.rms_norm.default)
        for norm in list(graph.nodes):
            if any(is_call(norm, target) for target in norms):
                _fuse(graph, norm)

    def uuid(self) -> str:
        modules = (sys.modules[__name__], _vllm_quantisation, _engine_norm)
        return str(self.hash_source(*map(inspect.getsource, modules)))


class PassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        group, parallel = _engine_group.find(get_tp_group().unique_name), config.parallel_config
        # Microbatches take turns at each of vLLM's own all-reduces, so those have to stay.
        overlaps = parallel.use_ubatching and parallel.dbo_schedule == "all-reduce-overlap"
        if overlaps or not _engine_norm.is_offered(group):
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

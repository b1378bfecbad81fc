"""Takes over the two functions by which vLLM's uncompiled models fuse a sum with its norm."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.ubatching import dbo_enabled

from . import _engine_group, _engine_norm

_HELPERS = (
    ("vllm.models.common.ops", "fused_allreduce_rms_norm", False),
    ("vllm.model_executor.layers", "fused_allreduce_gemma_rms_norm", True),
)
"""Each has a module of its own name in that package. The last one's norm adds 1 to its weight."""


@functools.cache
def install() -> None:
    for package, name, one_plus_weight in _HELPERS:
        theirs = getattr(importlib.import_module(f"{package}.{name}"), name)
        ours = _replacement(theirs, one_plus_weight)
        # A model that is imported already has a name of its own for the function.
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(name) is theirs:
                setattr(module, name, ours)


def _replacement(theirs: Callable[..., Any], one_plus_weight: bool) -> Callable[..., Any]:
    def helper(hidden_states: Tensor, residual: Tensor | None, norm: Any) -> Any:
        communicator = get_tp_group().device_communicator
        group: _engine_group.EngineGroup | None = getattr(communicator, "jitccl", None)
        if (
            getattr(norm, "variance_size_override", None) is not None
            # Microbatches take turns at each of vLLM's own all-reduces.
            or dbo_enabled("all-reduce-overlap")
            or not _engine_norm.takes(group, hidden_states, residual, norm.weight)
        ):
            return theirs(hidden_states, residual, norm)
        options = (norm.variance_epsilon, one_plus_weight, communicator.unique_name)
        results = _engine_norm.all_reduce_rmsnorm(hidden_states, residual, norm.weight, *options)
        return tuple(results)

    return helper

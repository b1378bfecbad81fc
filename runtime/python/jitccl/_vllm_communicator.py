"""vLLM's communicator, with jitccl ahead of its own choices."""

# vLLM is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from . import _engine_group

_GROUPS = ("tp", "dp", "ep")
"""The last two gather and scatter the tokens of a mixture of experts."""


class JitcclCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.jitccl: _engine_group.EngineGroup | None = None
        kind = self.unique_name.partition(":")[0]
        name, group = self.unique_name, self.cpu_group
        if kind not in _GROUPS:
            return
        # These groups come and go outside torch.distributed.
        if kwargs.get("tcp_store_group") is not None:
            _engine_group.tell(name, group, _engine_group.ELASTIC)
            return
        self.jitccl = _engine_group.join(name, group, self.device, self._engine())

    def _engine(self) -> _engine_group.Engine:
        config = get_current_vllm_config_or_none()
        model = config and config.model_config
        return _engine_group.Engine(
            super().all_reduce,
            partial(super().all_gather, dim=0),
            partial(super().reduce_scatter, dim=0),
            overwrites=False,
            dtype=model.dtype if model else torch.bfloat16,
            is_batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            may_sleep=bool(model and model.enable_sleep_mode),
        )

    def all_reduce(self, input_: Tensor) -> Any:
        if self.jitccl and self.jitccl.all_reduces(input_):
            return self.jitccl.all_reduce(input_)
        return super().all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if self.jitccl and self.jitccl.all_gathers(input_):
            return self.jitccl.comm.all_gather(input_.data.contiguous(), dim=dim)
        return super().all_gather(input_, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        inputs = [input_] if isinstance(input_, Tensor) else input_
        own = self.jitccl
        if not own or dim != 0 or not all(own.all_gathers(input, sizes) for input in inputs):
            return super().all_gatherv(input_, dim, sizes)
        outs = [own.all_gather(input, sizes) for input in inputs]
        return outs[0] if isinstance(input_, Tensor) else outs

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        if self.jitccl and self.jitccl.reduce_scatters(input_):
            comm = self.jitccl.ready_for(input_.dtype)
            return comm.reduce_scatter(input_.data.contiguous(), dim=dim)
        return super().reduce_scatter(input_, dim)

    def _reduce_scatterv(
        self, input_: Tensor, dim: int, sizes: list[int] | None, output: Tensor | None = None
    ) -> Any:
        if not self.jitccl or not self.jitccl.reduce_scatters(input_):
            return super()._reduce_scatterv(input_, dim, sizes, output)
        part = self.jitccl.reduce_scatter(input_.movedim(dim, 0), sizes, output)
        return part.movedim(0, dim).contiguous()

    # Models call these two for sequence parallelism.
    def custom_all_gather(self, input_: Tensor) -> Any:
        return self.all_gather(input_, 0) if self.jitccl else super().custom_all_gather(input_)

    def custom_reduce_scatter(self, input_: Tensor) -> Any:
        return (
            self.reduce_scatter(input_, 0) if self.jitccl else super().custom_reduce_scatter(input_)
        )

    # With --enable-nccl-comm-suspend, vLLM calls these two on all its groups.
    def suspend(self) -> None:
        super().suspend()
        if self.jitccl:
            self.jitccl.suspend()

    def resume(self) -> None:
        if self.jitccl:
            self.jitccl.resume()
        super().resume()

    def destroy(self) -> None:
        group, self.jitccl = self.jitccl, None
        super().destroy()
        if group:
            group.close()

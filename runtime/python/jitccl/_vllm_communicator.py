"""vLLM's communicator, with jitccl ahead of its own choices."""

# vLLM is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any

from typing import Any

from torch import Tensor
from vllm import envs
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator

from . import _engine_group

_GROUPS = ("tp", "dp", "ep")
"""The last two gather and scatter the tokens of a mixture of experts."""


class JitcclCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.jitccl: _engine_group.EngineGroup | None = None
        kind = self.unique_name.partition(":")[0]
        # The groups of elastic expert parallelism come and go outside torch.distributed.
        if kind in _GROUPS and self.world_size > 1 and kwargs.get("tcp_store_group") is None:
            may_keep_sizes = kind == "tp" and not envs.VLLM_BATCH_INVARIANT
            theirs = super().all_reduce if may_keep_sizes else None
            self.jitccl = _engine_group.join(self.unique_name, self.cpu_group, self.device, theirs)

    def all_reduce(self, input_: Tensor) -> Any:
        if self.jitccl and self.jitccl.all_reduces(input_):
            return self.jitccl.all_reduce(input_)
        return super().all_reduce(input_)

    def all_gather(self, input_: Tensor, dim: int = -1) -> Any:
        if self.jitccl and self.jitccl.moves(input_):
            return self.jitccl.comm.all_gather(input_.data.contiguous(), dim=dim)
        return super().all_gather(input_, dim)

    def all_gatherv(
        self, input_: Tensor | list[Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> Any:
        inputs = [input_] if isinstance(input_, Tensor) else input_
        if not self.jitccl or dim != 0 or not all(map(self.jitccl.moves, inputs)):
            return super().all_gatherv(input_, dim, sizes)
        outs = [self.jitccl.all_gather(input, sizes) for input in inputs]
        return outs[0] if isinstance(input_, Tensor) else outs

    def reduce_scatter(self, input_: Tensor, dim: int = -1) -> Any:
        if self.jitccl and self.jitccl.reduces(input_):
            return self._reduce_scatterv(input_, dim, None)
        return super().reduce_scatter(input_, dim)

    def _reduce_scatterv(
        self, input_: Tensor, dim: int, sizes: list[int] | None, output: Tensor | None = None
    ) -> Any:
        if not self.jitccl or not self.jitccl.reduces(input_):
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

    def destroy(self) -> None:
        group, self.jitccl = self.jitccl, None
        super().destroy()
        if group:
            group.close()

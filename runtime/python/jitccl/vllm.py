"""Stands in for vLLM's custom all-reduce. docs/engines.md says how to put it in place."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from .communicator import Communicator
from .errors import Error

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CustomAllreduce:
    """Has the interface of the class of that name in vllm.distributed.device_communicators.

    It is `disabled` for a lone rank, across nodes, and if the ranks cannot be joined; vLLM then
    uses NCCL. All ranks decide alike.
    """

    # Some models read these, to decide whether to use kernels of their own over vLLM's buffers.
    fully_connected = False
    mnnvl_lamport_ag_multicast_ptr = 0

    def __init__(
        self,
        group: Any,
        device: int | str | torch.device,
        max_size: int | None = 8 << 20,
        symm_mem_enabled: bool = False,
        **_about_vllms_buffers: object,
    ) -> None:
        """It takes tensors below `max_size` bytes, or with None all. The default is vLLM's."""
        self.group = group
        self.device = torch.device(device)
        self.max_size = max_size
        self.rank: int = dist.get_rank(group)
        self.world_size: int = dist.get_world_size(group)
        self._comm = self._join() if self.world_size > 1 else None
        self.disabled = self._comm is None

    def _join(self) -> Communicator | None:
        try:
            if self.device.index is None:
                comm = Communicator.from_process_group(self.group)
            else:
                comm = Communicator.from_process_group(self.group, device_index=self.device.index)
        except Error as error:
            logging.getLogger("jitccl").warning("jitccl's all-reduce is disabled: %s", error)
            return None
        if comm.node_size == comm.world_size:
            return comm
        comm.close()
        return None

    def should_custom_ar(self, inp: torch.Tensor) -> bool:
        if self.disabled or inp.dtype not in _DTYPES or not inp.is_contiguous():
            return False
        return bool(self.max_size is None or inp.numel() * inp.element_size() < self.max_size)

    def custom_all_reduce(self, input: torch.Tensor) -> torch.Tensor | None:
        """The sum in a new tensor, or None to leave the call to another back end."""
        if self._comm is None or not self.should_custom_ar(input):
            return None
        return self._comm.all_reduce(input)

    def custom_all_gather(self, input: torch.Tensor) -> None:
        """Recent releases offer this call and the next. None leaves them to NCCL."""

    def custom_reduce_scatter(self, input: torch.Tensor) -> None:
        pass

    @contextmanager
    def capture(self) -> Iterator[None]:
        """A graph's tensors need no registering, so this only reports a failure of the warm-up."""
        yield
        if self._comm is not None:
            self._comm.check()

    def close(self) -> None:
        self.disabled = True
        if self._comm is not None:
            comm, self._comm = self._comm, None
            comm.close()

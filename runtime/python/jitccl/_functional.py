"""The functional collectives that ask a group for its C++ back end, which a Python group lacks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _register_work, _resolve_process_group

_library = torch.library.Library("_c10d_functional", "IMPL")


def _all_gather_into(group: Any, input: Tensor, *_: object, out: Tensor) -> Tensor:
    _register_work(out, group.all_gather_single(out, input))
    return out


def _batch(
    group: Any,
    kinds: list[str],
    peers: list[int],
    _tags: object,
    tensors: list[Tensor],
    _name: object,
) -> list[Tensor]:
    group._start_coalescing(tensors[0].device)
    for kind, peer, tensor in zip(kinds, peers, tensors, strict=True):
        {"isend": group.send, "irecv": group.recv}[kind]([tensor], peer)
    work = group._end_coalescing(tensors[0].device)
    # A send's result is an empty tensor, which is only there to be waited for.
    results = [
        it.new_empty(0) if kind == "isend" else it for kind, it in zip(kinds, tensors, strict=True)
    ]
    for result in results:
        _register_work(result, work)
    return results


@functools.cache
def take_over(group_type: type, dispatch_key: str) -> None:
    """Any other type of group keeps PyTorch's own kernel."""

    def replace(name: str, group_index: int, ours: Callable[..., Any]) -> None:
        theirs = torch.library.get_kernel(f"_c10d_functional::{name}", dispatch_key)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            given = args[group_index]
            group = given if isinstance(given, dist.ProcessGroup) else _resolve_process_group(given)
            if isinstance(group, group_type):
                return ours(group, *args, **kwargs)
            return theirs.call_boxed(keys, *args, **kwargs)

        _library.impl(name, kernel, dispatch_key, with_keyset=True)

    replace("all_gather_into_tensor_out", 2, _all_gather_into)
    if hasattr(torch.ops._c10d_functional, "batch_p2p_ops"):  # PyTorch 2.11 has none.
        replace("batch_p2p_ops", 4, _batch)

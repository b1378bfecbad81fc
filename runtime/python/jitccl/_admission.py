"""Refuses the tensors and arrays whose memory does not hold their values.

DLPack gives the core a pointer, a shape and a dtype, which it checks. Whatever else bears on a
tensor's values is lost on the way, so it is looked at here.
"""

import sys
from typing import Any

from .errors import ArgumentError

# The call writes into these, or keeps them, so no copy can stand in for one.
_WRITTEN = frozenset(
    (
        "out",
        "output",
        "residual_out",
        "fp8_out",
        "token_scales",
        "gathered",
        "gathered_scale",
        "block_scales",
        "tensor",
    )
)


class _Unfit(Exception):
    """Its text goes on from the argument's name."""


def admit(
    name: str, roles: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Returns `args`, and updates `kwargs`, with the values of any lazy input worked out."""
    torch = sys.modules.get("torch")
    if torch is not None and torch._C._is_tracing():
        raise ArgumentError(
            f"{name}: torch.jit.trace would not record this call; use torch.compile or torch.export"
        )

    def admitted(role: str, value: Any) -> Any:
        try:
            if torch is not None and isinstance(value, (torch.Tensor, torch.fx.Proxy)):
                return _admit_tensor(torch, value, role.partition(" ")[0] in _WRITTEN)
            return _admit_array(value)
        except _Unfit as problem:
            raise ArgumentError(f"{name}: {role} {problem}") from None

    kwargs.update({role: admitted(role, value) for role, value in kwargs.items()})
    return *map(admitted, roles, args), *args[len(roles) :]


def _admit_tensor(torch: Any, tensor: Any, is_written: bool) -> Any:
    if isinstance(tensor, torch.fx.Proxy):
        raise _Unfit("is a proxy of torch.fx.symbolic_trace; use torch.compile or torch.export")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise _Unfit("is wrapped by a transform of torch.func, such as vmap, grad or functionalize")
    if tensor.is_nested:
        raise _Unfit("is a nested tensor")
    if tensor.layout != torch.strided:
        raise _Unfit(f"has the layout {tensor.layout}, and needs torch.strided")
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise _Unfit("is a dual tensor, but no call has a forward-mode derivative")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _admit_subclass(torch, tensor, is_written)
    if tensor.is_neg() or tensor.is_conj():
        if is_written:
            raise _Unfit("is a lazily negated or conjugated view, which cannot be written")
        return tensor.resolve_neg().resolve_conj()
    if tensor.is_meta or tensor._is_zerotensor():
        raise _Unfit(f"is a {'meta' if tensor.is_meta else 'zero'} tensor, which has no memory")
    # The core refuses a tensor that is not contiguous, and gives its strides.
    if tensor.numel() != 0 and tensor.is_contiguous():
        end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
        lack = end - tensor.untyped_storage().nbytes()
        if lack > 0:
            raise _Unfit(f"reaches {lack} bytes beyond its storage, which was freed or shrunk")
    return tensor


def _admit_subclass(torch: Any, tensor: Any, is_written: bool) -> Any:
    """For one that gives the operators a meaning of its own, so that its storage says nothing."""
    stand_ins = torch._subclasses.FakeTensor, torch._subclasses.functional_tensor.FunctionalTensor
    if isinstance(tensor, stand_ins) and torch._C._len_torch_dispatch_stack():
        return tensor  # The tracer that made it gets the call as an operator.
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor) and not is_written:
        # A call with a gradient is an operator, for which the tensor waits by itself.
        if tensor.requires_grad and torch.is_grad_enabled():
            return tensor
        return _admit_tensor(torch, tensor.trigger_wait(), is_written)
    raise _Unfit(
        f"is a tensor of type {type(tensor).__name__}, which has no memory of its own; "
        "pass a plain one, as from to_local() or wait()"
    )


def _admit_array(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        if type(value) is not numpy.ndarray and isinstance(value, numpy.ma.MaskedArray):
            raise _Unfit("is a masked array, whose mask would be lost; pass its filled()")
        if not value.dtype.isnative:
            raise _Unfit(f"is not in this machine's byte order: it has dtype {value.dtype.str}")
    return value

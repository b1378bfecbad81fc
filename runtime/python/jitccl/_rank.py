"""A communicator as PyTorch needs it: each call goes straight to the core, or to an operator."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import _calls, _core, _operators, _order
from .errors import ArgumentError

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_VALID = "Valid values: " + ", ".join(_ACTIVATIONS)


class Rank(_operators.Target):
    def __init__(self, core: _core.Core, world_size: int, device_index: int) -> None:
        super().__init__(core, world_size, device_index)
        self.token = _order.token_of(device_index)

    @staticmethod
    def needs_gradient(arguments: tuple[Any, ...]) -> bool:
        if torch.is_grad_enabled():
            for it in arguments:
                if getattr(it, "requires_grad", False):  # This is faster than isinstance.
                    return True
        return False

    def returning(self, name: str, *arguments: Any) -> Any:
        """A call that has a gradient."""
        token = _order.usable(self.token, name)
        results = getattr(torch.ops.jitccl, name)(self.number(), self.world_size, *arguments, token)
        first = results if isinstance(results, Tensor) else results[0]
        if _is_traced():
            torch.ops.jitccl.follow(token, first.detach())
            torch.ops.jitccl.seal(token)
        return first if name == "all_gather_gemm" else results

    def reducing(self, name: str, input: Tensor, op: str, *arguments: Any) -> Any:
        reduction = _usual_spelling("reduction", op)
        if reduction not in ("sum", "avg"):
            _core.reduction(op)  # It refuses a word that is no reduction.
            raise ArgumentError(f"{name}: a reduction by {reduction} has no gradient")
        return self.returning(name, input, reduction, *arguments)

    def product(self, name: str, operands: tuple[Any, ...], activation: str, gated: bool) -> Any:
        """With the activation and the gate apart, where autograd can follow them."""
        activation = _usual_spelling("activation", activation)
        if activation not in _ACTIVATIONS:
            raise ArgumentError(f"{name}: unknown activation {activation!r}. {_VALID}")
        if gated and name != "all_gather_gemm":
            raise ArgumentError(f"{name}: only gemm and all_gather_gemm take a gate")
        product = self.returning(name, *operands)
        if not gated:
            return _ACTIVATIONS[activation](product)
        gate, value = product.unflatten(-1, (2, -1)).unbind(-2)
        return _ACTIVATIONS[activation](gate) * value

    def refuse_gradient(self, name: str, arguments: tuple[Any, ...]) -> None:
        if self.needs_gradient(arguments):
            raise ArgumentError(
                f"{name}: a tensor requires a gradient, but this call has none. "
                "docs/python.md lists those that have; otherwise use torch.no_grad()"
            )

    def run(self, name: str, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        self.refuse_gradient(name, arguments)
        if _is_traced():
            if name in _calls.SCHEMAS:
                token = _order.usable(self.token, name)
                getattr(torch.ops.jitccl, f"{name}_out")(self.number(), token, *arguments)
                torch.ops.jitccl.seal(token)
                return
            # Dynamo leaves the call out of its graph and makes it eagerly, but no other tracer can.
            if not torch.compiler.is_dynamo_compiling() and get_proxy_mode() is not None:
                problem = "a batch, or a call with a callback, factor or own code, cannot be traced"
                raise ArgumentError(f"{name.removesuffix('_with')}: {problem}")
        for output in outputs:
            if isinstance(output, Tensor):
                # So autograd notices if it has saved the old values.
                torch._C._increment_version((output,))
        self.enqueue(name, *arguments)


@torch.compiler.assume_constant_result  # type: ignore[misc]
def _usual_spelling(kind: str, word: object) -> str:
    """An unknown word stays as it is, to be refused with the call's name."""
    try:
        return str(getattr(_core, kind)(word))
    except ArgumentError:
        return str(word)


def _is_traced() -> bool:
    """Whether a compiler or a dispatch mode has to see the call, which is slower."""
    if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    # A trace before dispatch, as export makes, has its modes on another stack. The first test is
    # much the faster of the two.
    return bool(
        torch._C._is_torch_function_mode_enabled()
        and torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    )

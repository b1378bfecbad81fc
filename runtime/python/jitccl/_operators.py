"""The operations as torch.library operators, for torch.compile and autograd.

Every operation has `jitccl::NAME_out`, which writes into its arguments. It also takes its
communicator's token as if to write it, so a compiler neither drops nor reorders these calls.
Where a gradient is needed, `jitccl::NAME` returns new tensors. That one takes the world size, on
which its shapes depend, so that PyTorch's caches of compiled graphs tell world sizes apart.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _arrays, _core, _refusal
from .errors import ArgumentError

# Older releases of PyTorch make a capsule for each tensor, which is slower.
_CORE_READS_TENSORS = hasattr(Tensor, "__dlpack_c_exchange_api__")


class Rank:
    """What an operator needs of a communicator."""

    def __init__(self, core: _core.Core, world_size: int, device_index: int) -> None:
        self.core = core
        self.world_size = world_size
        self.device_index = device_index
        self.number = next(_numbers)
        with torch.inference_mode(False):
            self.token = torch.empty(1, device="cpu" if device_index < 0 else device_index)
        # Or else mode="reduce-overhead" would not capture a graph that writes it.
        torch._dynamo.mark_static_address(self.token)
        _ranks[self.number] = self

    def stream(self) -> int:
        index = self.device_index
        # torch.cuda.current_stream takes longer than a launch.
        return 0 if index < 0 else int(torch._C._cuda_getCurrentRawStream(index))

    def enqueue(self, name: str, *arguments: Any) -> None:
        if not _CORE_READS_TENSORS:
            arguments = tuple(map(_arrays.exported, arguments))
        getattr(self.core, name)(self.stream(), *arguments)

    @staticmethod
    def needs_gradient(arguments: tuple[Any, ...]) -> bool:
        if torch.is_grad_enabled():
            for it in arguments:
                if isinstance(it, Tensor) and it.requires_grad:
                    return True
        return False

    def returning(self, name: str, *arguments: Any) -> Any:
        return getattr(torch.ops.jitccl, name)(self.number, self.world_size, *arguments)

    def reducing(self, name: str, input: Tensor, op: str, *arguments: Any) -> Any:
        reduction = _usual_spelling("reduction", op)
        if reduction in ("max", "min"):
            _refusal.refuse(self.core, name, (), f"a reduction by {reduction} has no gradient")
        return self.returning(name, input, reduction, *arguments)

    def product(
        self, name: str, input: Tensor, weight: Any, bias: Any, activation: str, layout: str
    ) -> Any:
        """With the activation apart, where autograd can follow it."""
        activation = _usual_spelling("activation", activation)
        if activation not in _ACTIVATIONS:
            _refusal.refuse(self.core, name, (), f"unknown activation {activation!r}. {_VALID}")
        result = self.returning(name, input, weight, bias, layout)
        return _ACTIVATIONS[activation](result[0] if name == "all_gather_gemm" else result)

    def all_reduce(self, input: Any, op: str) -> Any:
        """Into a new tensor. A model's most frequent call, so it skips what `run` would repeat."""
        if input.requires_grad and torch.is_grad_enabled():
            return self.reducing("all_reduce", input, op)
        out = torch.empty_like(input)
        if _is_traced():
            self.run("all_reduce", (input, out, op), (out,))
        else:
            self.enqueue("all_reduce", input, out, op)
        return out

    def run(self, name: str, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        if self.needs_gradient(arguments):
            problem = (
                "a tensor requires a gradient, but this call has none. "
                "docs/python.md lists those that have; otherwise use torch.no_grad()"
            )
            _refusal.refuse(self.core, name, arguments, problem)
        if _is_traced() and name in _PARAMETERS:
            getattr(torch.ops.jitccl, f"{name}_out")(self.number, self.token, *arguments)
            return
        for output in outputs:
            if isinstance(output, Tensor):
                # So autograd notices if it has saved the old values.
                torch._C._increment_version((output,))
            elif output is not None:
                _refusal.check_is_writable(self.core, name, arguments, output)
        self.enqueue(name, *arguments)


_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "silu": torch.nn.functional.silu,
}
_VALID = "Valid values: " + ", ".join(_ACTIVATIONS)


@torch.compiler.assume_constant_result  # type: ignore[misc]
def _usual_spelling(kind: str, word: object) -> str:
    """An unknown word stays as it is, to be refused where that counts as a call."""
    try:
        return str(getattr(_core, kind)(word))
    except ArgumentError:
        return str(word)


_numbers = itertools.count()
_ranks: weakref.WeakValueDictionary[int, Rank] = weakref.WeakValueDictionary()


def _rank(number: int) -> Rank:
    if number not in _ranks:
        raise ArgumentError("the communicator of this graph no longer exists")
    return _ranks[number]


def _is_traced() -> bool:
    """Whether a compiler or a dispatch mode has to see the call, which is slower."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack())


_GEMM = (
    "Tensor input, Tensor(a!) out, Tensor weight, Tensor? bias, str activation, str layout, "
    "Tensor? input_scale, Tensor? weight_scale, Tensor(b!)? gathered"
)
_PARAMETERS = {
    "all_reduce": "Tensor input, Tensor(a!) out, str op",
    "all_gather": "Tensor input, Tensor(a!) out, int dim",
    "reduce_scatter": "Tensor input, Tensor(a!) out, str op, int dim",
    "all_to_all": "Tensor input, Tensor(a!) out, int dim",
    "broadcast": "Tensor input, Tensor(a!) out, int root",
    "send_recv": "Tensor? input, int to, Tensor(a!)? out, int source",
    "barrier": "",
    "all_reduce_rmsnorm": (
        "Tensor input, Tensor(a!)? out, Tensor weight, Tensor? residual, Tensor(b!)? residual_out, "
        "float eps, bool one_plus_weight, Tensor(c!)? fp8_out, Tensor? static_scale, "
        "Tensor(d!)? token_scales"
    ),
    "gemm": _GEMM,
    "all_gather_gemm": _GEMM,
    "gemm_reduce_scatter": _GEMM,
    "gemm_all_to_all": _GEMM,
    "gemm_all_reduce": _GEMM,
}

_library = torch.library.Library("jitccl", "DEF")


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    # Without the tag, Inductor may hand over a tensor in a layout of its own choice.
    _library.define(
        name + schema, tags=(torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"jitccl::{name}", fake, lib=_library)


def _define_writing(name: str, parameters: str) -> None:
    def run(comm: int, _token: Tensor, *arguments: Any) -> None:
        _rank(comm).enqueue(name, *arguments)

    schema = ", ".join(filter(None, ["int comm, Tensor(z!) token", parameters]))
    _define(f"{name}_out", f"({schema}) -> ()", run, lambda *_: None)


def _define_returning(
    name: str,
    parameters: str,
    outputs: Callable[..., Any],
    arguments: Callable[..., tuple[Any, ...]],
    gradients: Callable[..., tuple[Any, ...]],
) -> None:
    """`outputs(world, *inputs)` allocates the result, and `arguments(result, *inputs)` lists the
    core's. `gradients(ctx, *grads)` finds what is no tensor in `ctx.options`."""

    def fake(_comm: int, world: int, *inputs: Any) -> Any:
        return outputs(world, *inputs)

    def run(comm: int, world: int, *inputs: Any) -> Any:
        result = outputs(world, *inputs)
        _rank(comm).enqueue(name, *arguments(result, *inputs))
        return result

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return None, None, *gradients(ctx, *grads)

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.comm = inputs[:2]
        ctx.options = [it for it in inputs[2:] if isinstance(it, int | str)]
        if name == "all_gather_gemm":
            ctx.mark_non_differentiable(output[1])
        if "gemm" in name:
            ctx.save_for_backward(output[1] if name == "all_gather_gemm" else inputs[2], inputs[3])

    result = "(Tensor, Tensor)" if name == "all_gather_gemm" else "Tensor"
    _define(name, f"(int comm, int world_size, {parameters}) -> {result}", run, fake)
    torch.library.register_autograd(f"jitccl::{name}", backward, setup_context=save, lib=_library)


def _all_reduce_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.ops.jitccl.all_reduce(*ctx.comm, grad.contiguous(), *ctx.options), None


def _all_gather_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.ops.jitccl.reduce_scatter(*ctx.comm, grad.contiguous(), "sum", *ctx.options), None


def _reduce_scatter_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    op, dim = ctx.options
    share = grad if op == "sum" else grad / ctx.comm[1]
    return torch.ops.jitccl.all_gather(*ctx.comm, share.contiguous(), dim), None, None


def _backward_arguments(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Of the GEMM operation that gives the gradient of the input."""
    if torch.is_grad_enabled():
        raise ArgumentError("the GEMM operations have no gradients of second order")
    layout = "nk" if _arrays.is_transposed(*ctx.options) else "kn"
    return *ctx.comm, grad.contiguous(), ctx.saved_tensors[1], None, layout


def _weight_gradients(ctx: Any, whole_grad: Tensor, own_grad: Tensor) -> tuple[Any, ...]:
    """Of the weight, the bias and the layout."""
    rows = ctx.saved_tensors[0].flatten(0, -2)
    grads = whole_grad.flatten(0, -2)
    first, second = (rows, grads) if _arrays.is_transposed(*ctx.options) else (grads, rows)
    needs_weight, needs_bias = ctx.needs_input_grad[3:5]
    return (
        first.t() @ second if needs_weight else None,
        own_grad.flatten(0, -2).sum(0) if needs_bias else None,
        None,
    )


def _all_gather_gemm_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    arguments = _backward_arguments(ctx, grad)
    of_input = torch.ops.jitccl.gemm_reduce_scatter(*arguments) if ctx.needs_input_grad[2] else None
    return of_input, *_weight_gradients(ctx, grad, grad)


def _gemm_reduce_scatter_gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    of_input, whole = torch.ops.jitccl.all_gather_gemm(*_backward_arguments(ctx, grad))
    return of_input, *_weight_gradients(ctx, whole, grad)


def _gathering_outputs(world: int, x: Tensor, weight: Tensor, _: Any, layout: str) -> Any:
    return _arrays.empty_product(x, weight, layout, world), _arrays.empty_like(x, times=world)


for _name, _parameters in _PARAMETERS.items():
    _define_writing(_name, _parameters)

_define_returning(
    "all_reduce",
    "Tensor input, str op",
    lambda world, x, op: _arrays.empty_like(x),
    lambda out, x, op: (x, out, op),
    _all_reduce_gradients,
)
_define_returning(
    "all_gather",
    "Tensor input, int dim",
    lambda world, x, dim: _arrays.empty_like(x, dim, times=world),
    lambda out, x, dim: (x, out, dim),
    _all_gather_gradients,
)
_define_returning(
    "reduce_scatter",
    "Tensor input, str op, int dim",
    lambda world, x, op, dim: _arrays.empty_like(x, dim, over=world),
    lambda out, x, op, dim: (x, out, op, dim),
    _reduce_scatter_gradients,
)
_define_returning(
    "all_gather_gemm",
    "Tensor input, Tensor weight, Tensor? bias, str layout",
    _gathering_outputs,
    lambda outs, x, w, bias, layout: (x, outs[0], w, bias, "none", layout, None, None, outs[1]),
    _all_gather_gemm_gradients,
)
_define_returning(
    "gemm_reduce_scatter",
    "Tensor input, Tensor weight, Tensor? bias, str layout",
    lambda world, x, w, bias, layout: _arrays.empty_product(x, w, layout, over=world),
    lambda out, x, w, bias, layout: (x, out, w, bias, "none", layout, None, None, None),
    _gemm_reduce_scatter_gradients,
)

"""The operations as torch.library operators, for torch.compile and autograd.

Every operation has `jitccl::NAME_out`, which writes into its arguments. Where a gradient is needed,
`jitccl::NAME` returns new tensors, and so does `jitccl::NAME_in_backward` within a gradient. Those
two take the world size, on which their shapes depend, so that PyTorch's caches of compiled graphs
tell world sizes apart. _order.py says what the token is for.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import sym_node

from . import _arrays, _calls, _core, _gradients, _order
from .errors import ArgumentError

# Older releases of PyTorch make a capsule for each tensor, which is slower.
_CORE_READS_TENSORS = hasattr(Tensor, "__dlpack_c_exchange_api__")
# They also have no way to say that a number is not a constant, and compile again for each.
_DynamicInt = getattr(sym_node, "DynamicInt", int)


class Target:
    """A communicator that the operators can find by its number."""

    def __init__(self, core: _core.Core, world_size: int, device_index: int) -> None:
        self.core = core
        self.world_size = world_size
        self.device_index = device_index
        self._constant = next(_numbers)
        _targets[self._constant] = self
        # A compiled graph takes this as an input, so one graph serves any communicator.
        # mode="reduce-overhead" records a CUDA graph for each value, and no value is used twice.
        self._variable = _DynamicInt(self._constant)

    def number(self) -> int:
        """An exported graph has no inputs but the user's, so there the number is a constant."""
        # In PyTorch 2.11, Dynamo takes is_exporting() for true even when it only compiles.
        is_exporting = getattr(torch.compiler, "_is_exporting_flag", False)
        return self._constant if is_exporting else self._variable

    def stream(self) -> int:
        index = self.device_index
        # torch.cuda.current_stream takes longer than a launch.
        return 0 if index < 0 else int(torch._C._cuda_getCurrentRawStream(index))

    def enqueue(self, name: str, *arguments: Any) -> None:
        if not _CORE_READS_TENSORS:
            arguments = tuple(map(_arrays.exported, arguments))
        # Where its graph breaks, Dynamo would lose the object of a bound method of the core's.
        getattr(_core.Core, name)(self.core, self.stream(), *arguments)


_numbers = itertools.count(2)  # PyTorch would make a constant of 0 or 1.
_targets: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()


def _target(number: int) -> Target:
    # While a graph is traced, the number is a symbol.
    if not isinstance(number, int) or number not in _targets:
        raise ArgumentError("the communicator of this graph no longer exists")
    return _targets[number]


_library = torch.library.Library("jitccl", "FRAGMENT")


def _guarded(function: Callable[..., Any], name: str, parameters: str) -> Callable[..., Any]:
    """`function` takes a communicator's number, and then `parameters`."""

    def count(comm: int, arguments: dict[str, Any], _: BaseException) -> None:
        target = _target(comm)
        _calls.count_operation(target.core, target.world_size, name, arguments)

    roles = tuple(parameter.rpartition(" ")[2] for parameter in parameters.split(", "))
    return _calls.guarded(function, count, name, roles)


def _define(
    name: str,
    suffix: str,
    parameters: str,
    result: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
) -> Any:
    # Without the tag, Inductor may hand over a tensor in a layout of its own choice.
    tags = (torch.Tag.needs_fixed_stride_order, torch.Tag.pt2_compliant_tag)
    _library.define(f"{name}{suffix}(SymInt comm, {parameters}) -> {result}", tags=tags)
    _library.impl(name + suffix, _guarded(run, name, parameters), "CompositeExplicitAutograd")
    torch.library.register_fake(f"jitccl::{name}{suffix}", fake, lib=_library)
    return getattr(torch.ops.jitccl, name + suffix).default


def _contiguous(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """In PyTorch 2.11, Inductor ignores the tag of an operator that has an ordered effect."""
    return tuple(it.contiguous() if isinstance(it, Tensor) else it for it in arguments)


def _define_writing(name: str, parameters: str) -> None:
    def run(comm: int, _token: Tensor, *arguments: Any) -> None:
        _target(comm).enqueue(name, *arguments)

    parameters = ", ".join(filter(None, ["Tensor(z!) token", parameters]))
    _define(name, "_out", parameters, "()", run, lambda *_: None)


def _define_returning(
    name: str,
    parameters: str,
    outputs: Callable[..., Any],
    arguments: Callable[..., tuple[Any, ...]],
    keep: Callable[..., None] = _gradients.keep_options,
    result: str = "Tensor",
) -> None:
    """`outputs(world, *inputs)` allocates the result, `arguments(result, *inputs)` lists the
    core's, and `keep(ctx, result, *inputs)` saves what the gradient needs."""
    arity = len(parameters.split(", "))  # A token may follow these inputs.

    def fake(_comm: int, world: int, *inputs: Any) -> Any:
        return outputs(world, *_contiguous(inputs[:arity]))

    def run(comm: int, world: int, *inputs: Any) -> Any:
        inputs = _contiguous(inputs[:arity])
        result = outputs(world, *inputs)
        _target(comm).enqueue(name, *arguments(result, *inputs))
        return result

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.comm = inputs[:2]
        keep(ctx, output, *inputs[2 : 2 + arity])

    gradients = getattr(_gradients, name)
    counted_gradients = _guarded(lambda _comm, given: gradients(*given), name, "given")

    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        # Checkpointing lets them be read only once, and may repeat earlier calls to get them.
        given = (ctx, ctx.saved_tensors, *grads)
        # Only the weight's gradient of an all_gather_gemm needs no peer.
        is_call = name != "all_gather_gemm" or ctx.needs_input_grad[2]
        found = counted_gradients(ctx.comm[0], given) if is_call else gradients(*given)
        return None, None, *found, *[None] * len(ctx.needs_input_grad[2 + arity :])

    parameters = f"int world_size, {parameters}"
    in_forward = _define(name, "", f"{parameters}, Tensor token", result, run, fake)
    in_backward = _define(name, "_in_backward", parameters, result, run, fake)
    _order.give_ordered_effect(in_backward)
    for operator in (in_forward, in_backward):
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def _gathering_outputs(
    _: int, x: Tensor, weight: Tensor, _bias: Any, layout: str, first: int
) -> Any:
    return _arrays.empty_product(x, weight, layout, first), x.new_empty([first, *x.shape[1:]])


def _of_product(x: Any, out: Any, weight: Any, bias: Any, layout: str, gathered: Any = None) -> Any:
    """The core's arguments for a GEMM."""
    return x, out, weight, bias, "none", layout, None, None, gathered, None, False


def _of_dispatch(outs: Any, x: Any, ids: Any, weights: Any, *numbers: Any) -> tuple[Any, ...]:
    """The core's arguments for a dispatch."""
    _slots, grouped_rows, _local_experts, experts, alignment = numbers
    grouping = (None, None) if grouped_rows is None else outs[3:]
    received_weights = None if weights is None else outs[2]
    payloads = (x, outs[0], ids, outs[1], weights, received_weights, None, None)
    return *payloads, *grouping, experts, alignment


def _product_sum(comm: int, x: Tensor, weight: Tensor, layout: str) -> Any:
    x, weight = _contiguous((x, weight))
    out = _arrays.empty_product(x, weight, layout)
    _target(comm).enqueue("gemm_all_reduce", *_of_product(x, out, weight, None, layout))
    return out


for _name, _parameters in _calls.SCHEMAS.items():
    _define_writing(_name, _parameters)

_define_returning(
    "all_reduce",
    "Tensor input, str op",
    lambda world, x, op: _arrays.empty_like(x),
    lambda out, x, op: (x, out, op),
)
_define_returning(
    "all_gather",
    "Tensor input, int dim",
    lambda world, x, dim: _arrays.empty_like(x, dim, times=world),
    lambda out, x, dim: (x, out, dim),
)
_define_returning(
    "reduce_scatter",
    "Tensor input, str op, int dim",
    lambda world, x, op, dim: _arrays.empty_like(x, dim, over=world),
    lambda out, x, op, dim: (x, out, op, dim),
)
_define_returning(
    "all_gather_gemm",
    "Tensor input, Tensor weight, Tensor? bias, str layout, SymInt first",
    _gathering_outputs,
    lambda outs, x, w, bias, layout, _: _of_product(x, outs[0], w, bias, layout, outs[1]),
    _gradients.keep_gathered,
    "(Tensor, Tensor)",
)
_define_returning(
    "gemm_reduce_scatter",
    "Tensor input, Tensor weight, Tensor? bias, str layout, SymInt first",
    lambda world, x, w, bias, layout, first: _arrays.empty_product(x, w, layout, first),
    lambda out, x, w, bias, layout, _: _of_product(x, out, w, bias, layout),
    _gradients.keep_factors,
)
_define_returning(
    "moe_dispatch",
    "Tensor input, Tensor ids, Tensor? weights, SymInt slots, SymInt? grouped_rows, "
    "int local_experts, int experts, int alignment",
    lambda world, *inputs: _arrays.arrivals(*inputs[:6]),
    _of_dispatch,
    _gradients.keep_dispatch,
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
)
_define_returning(
    "moe_combine",
    "Tensor input, Tensor received_ids, Tensor? rows, Tensor? weights, Tensor ids, int experts, "
    "int alignment, int local_experts",
    lambda world, x, *routing: _arrays.empty_by_token(x, routing[3].shape[:-1]),
    lambda out, x, *routing: (x, out, *routing[:3]),
    _gradients.keep_combine,
)

# jitccl.nn makes this call within a gradient, which has no gradient of its own.
_order.give_ordered_effect(
    _define(
        "gemm_all_reduce",
        "_in_backward",
        "Tensor input, Tensor weight, str layout",
        "Tensor",
        _product_sum,
        lambda _comm, x, weight, layout: _arrays.empty_product(x, weight, layout),
    )
)

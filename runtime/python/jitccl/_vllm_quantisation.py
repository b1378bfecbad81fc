"""Finds in a graph where vLLM's QuantFP8 quantises a tensor just as the fused norm would.

By default the layer is traced to PyTorch's operators. With `+quant_fp8` among vLLM's custom
operators, as for weights with block scales, it is one call of a kernel of vLLM's.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ._engine_norm import LEAST_MAGNITUDE, SCALE_BLOCK

FP8 = torch.float8_e4m3fn
"""vLLM keeps the other e4m3, FNUZ, within 224 and the kernel within 240, so that is never fused."""
_LARGEST = torch.finfo(FP8).max
_TMA_ALIGNMENT = 4
_aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default
_RESHAPES = (_aten.reshape.default, _aten.view.default, _aten.unsqueeze.default)


@dataclass
class Quantisation:
    values: Node
    scales: Node | None = None
    """The scales that it works out."""
    static_scale: Node | None = None
    per_block: bool = False
    column_alignment: int = 0


def is_call(node: Any, target: object) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target == target


def part_of(call: Node, index: int) -> Node | None:
    """That result of a call which has several, if it is used."""
    parts = (it for it in call.users if is_call(it, operator.getitem) and it.args[1] == index)
    return next(parts, None)


def find(x: Node) -> Iterator[Quantisation]:
    """The quantisations of `x` that the kernel could make."""
    for view in _views(x):
        for user in view.users:
            if is_call(user, auto_functionalized):
                found = [_by_kernel(user, x)]
            else:
                # The values are widened before they are scaled, unless a division does that.
                scaled = user.users if is_call(user, _CONVERT) else [user]
                found = [_by_operators(it, x) for it in scaled]
            yield from filter(None, found)


def _by_kernel(call: Node, x: Node) -> Quantisation | None:
    given, values = call.kwargs, part_of(call, 1)
    if values is None or values.meta["val"].dtype != FP8 or _source(given.get("input")) is not x:
        return None
    name, columns = call.args[0].name(), given["input"].meta["val"].shape[-1]
    # The kernel's result has more rows than its input if they are padded.
    if not same_shape(values, given["input"]):
        return None
    if name == "_C::static_scaled_fp8_quant":
        return _static(values, given["scale"])
    if name == "_C::dynamic_per_token_scaled_fp8_quant" and given["scale_ub"] is None:
        return _dynamic(values, part_of(call, 2), columns, x)
    if name == "_C::per_token_group_fp8_quant" and not given["scale_ue8m0"]:
        found = _dynamic(values, part_of(call, 2), given["group_size"], x)
        if found and given["dummy_is_scale_transposed"]:
            found.column_alignment = _TMA_ALIGNMENT if given["dummy_is_tma_aligned"] else 1
            is_matrix = values.meta["val"].dim() == 2 and columns == x.meta["val"].shape[-1]
            return found if is_matrix else None
        return found
    return None


def _by_operators(scaled: Node, x: Node) -> Quantisation | None:
    """`scaled` may be `x / scale`, or `x * (1 / scale)`."""
    if is_call(scaled, _aten.div.Tensor):
        scale = scaled.args[1]
    elif is_call(scaled, _aten.mul.Tensor):
        scale = _operand(scaled.args[1], _aten.reciprocal.default)
    else:
        return None
    above_least = _user(scaled, _aten.clamp_min.default, -_LARGEST)
    values = _user(_user(above_least, _aten.clamp_max.default, _LARGEST), _CONVERT, FP8)
    unscaled = _narrow(scaled.args[0])
    if values is None or not isinstance(scale, Node) or _source(unscaled) is not x:
        return None
    if not same_shape(values, unscaled):
        return None
    quotient = _operand(scale, _aten.clamp_min.default, LEAST_MAGNITUDE / _LARGEST)
    if quotient is None:
        return _static(values, scale)

    largest = _source(_narrow(_operand(quotient, _aten.div.Tensor, _LARGEST)))
    if not is_call(largest, _aten.amax.default) or largest.args[1] != [-1]:
        return None
    measured = _operand(_with_nan(largest.args[0]), _aten.abs.default)
    if _source(measured) is not x or not same_shape(measured, unscaled):
        return None
    *rows, columns = unscaled.meta["val"].shape
    if not _are_equal(scale.meta["val"].shape, (*rows, 1)):
        return None
    return _dynamic(values, scale, columns, x)


def _static(values: Node, scale: Node) -> Quantisation | None:
    value = scale.meta["val"]
    is_one_number = value.dtype == torch.float32 and statically_known_true(value.numel() == 1)
    return Quantisation(values, static_scale=scale) if is_one_number else None


def _dynamic(values: Node, scales: Node | None, columns: int, x: Node) -> Quantisation | None:
    """Each scale serves so many `columns`."""
    hidden = x.meta["val"].shape[-1]
    if scales is None or scales.meta["val"].dtype != torch.float32:
        return None
    if statically_known_true(columns == hidden):
        return Quantisation(values, scales)
    if statically_known_true(columns == SCALE_BLOCK) and hidden % SCALE_BLOCK == 0:
        return Quantisation(values, scales, per_block=True)
    return None


def _operand(node: Any, target: object, *constants: object) -> Any:
    """The `x` of a node that is `target(x, *constants)`, and else None."""
    return node.args[0] if is_call(node, target) and node.args[1:] == constants else None


def _user(node: Node | None, target: object, *constants: object) -> Node | None:
    users = () if node is None else node.users
    return next((it for it in users if _operand(it, target, *constants) is node), None)


def _narrow(node: Any) -> Any:
    return _operand(node, _CONVERT, torch.float32) or node


def _with_nan(node: Any) -> Any:
    """What was given to `nan_to_num`, which has become three selections."""
    for _ in range(3):
        if not is_call(node, _aten.where.self):
            break
        test, _number, otherwise = node.args
        is_special = is_call(test, _aten.ne.Tensor) or is_call(test, _aten.isnan.default)
        is_special |= is_call(test, _aten.eq.Scalar) and abs(test.args[1]) == torch.inf
        if not is_special:
            break
        node = otherwise
    return node


def _is_reshape(node: Any) -> bool:
    return any(is_call(node, target) for target in _RESHAPES)


def _source(node: Any) -> Any:
    return _source(node.args[0]) if _is_reshape(node) else node


def _views(node: Node) -> Iterator[Node]:
    yield node
    for user in filter(_is_reshape, node.users):
        yield from _views(user)


def same_shape(one: Node, other: Node) -> bool:
    return _are_equal(one.meta["val"].shape, other.meta["val"].shape)


def _are_equal(one: Any, other: Any) -> bool:
    """It adds no guard, since vLLM runs one graph at all sizes without checking any."""
    return len(one) == len(other) and bool(statically_known_true(sym_eq(tuple(one), tuple(other))))

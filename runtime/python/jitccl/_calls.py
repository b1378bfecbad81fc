"""What surrounds every call: its tensors are admitted first, and it counts even if it raises.

Ranks pair their calls by counting them. Were a failed call left out, this rank's next one would
pass for the call that its peers did make.
"""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from . import _admission, _core
from .errors import Error

F = TypeVar("F", bound=Callable[..., Any])
SCHEMAS: dict[str, str] = {}
"""The parameters of each operation's operator, as torch.library spells them."""
NORM = (
    "Tensor(a!)? out, Tensor weight, Tensor? residual, Tensor(b!)? residual_out, "
    "float eps, bool one_plus_weight, Tensor(c!)? fp8_out, Tensor? static_scale, "
    "Tensor(d!)? token_scales, Tensor(e!)? block_scales"
)
"""Those that both fused norms end with."""
_SHORTCUTS = {"all_reduce": _core.all_reduce_if_plain}
_NO_RANK = -1
_disabled: dict[Callable[..., Any], Any] = {}  # Dynamo would warn of functools.cache.


def uncompiled(function: Callable[..., Any], torch: Any) -> Any:
    """Where Dynamo gives up on a call, it still tries to compile each function run for it."""
    if torch is None:
        return function
    if function not in _disabled:
        _disabled[function] = torch.compiler.disable(function)
    return _disabled[function]


def admitted(name: str, role: str, tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Admits tensors that a call gets within one of its arguments."""
    torch = sys.modules.get("torch")
    is_dynamo = torch is not None and torch.compiler.is_dynamo_compiling()
    if is_dynamo or _core.are_ordinary(torch, tensors, {}):
        return tensors
    return _admission.admit(name, (role,) * len(tensors), tensors, {})


def guarded(
    function: F,
    count: Callable[[Any, dict[str, Any], BaseException], None],
    name: str,
    roles: tuple[str, ...],
    shortcut: Callable[..., Any] | None = None,
) -> F:
    """If `function` raises before the core has counted it, `count` does so.

    That gets the first argument, the others by their `roles`, and the exception. A method's
    `shortcut` is the core's function that makes its plainest calls, and returns None for others.
    """

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        # Dynamo can follow neither the core nor a tensor's storage. Its operators are guarded too.
        is_dynamo = torch is not None and torch.compiler.is_dynamo_compiling()
        before = None if is_dynamo else _core.counted_calls()
        try:
            if not is_dynamo:
                if shortcut and (out := shortcut(self._core, torch, args, kwargs)) is not None:
                    return out
                if not _core.are_ordinary(torch, args, kwargs):
                    args = uncompiled(_admission.admit, torch)(name, roles, args, kwargs)
            return function(self, *args, **kwargs)
        except BaseException as error:
            if torch is not None and is_dynamo:
                # This gives the cause under fullgraph=True. Otherwise the call is made eagerly.
                torch._dynamo.graph_break(msg=f"{name} raises {error.args}")
            if before is None or before == _core.counted_calls():
                # A communicator that has failed or is closed pairs no more calls.
                with suppress(Error):
                    given = dict(zip(roles, args, strict=False)) | kwargs
                    uncompiled(count, torch)(self, given, error)
            raise

    # Dynamo limits the graphs of each code object, so the calls must not share one.
    call.__code__ = call.__code__.replace(co_name=name)
    return cast(F, functools.wraps(function)(call))


def _guarded_method(method: F, count: Callable[[Any, dict[str, Any], BaseException], None]) -> F:
    code = method.__code__
    roles = code.co_varnames[1 : code.co_argcount]
    return guarded(method, count, method.__name__, roles, _SHORTCUTS.get(method.__name__))


def _peers(peer: Any, world_size: int) -> list[int]:
    """If a call does not say which rank it means, any of them may be waiting for it."""
    try:
        return [rank for rank in range(world_size) if rank == operator.index(peer)]
    except TypeError:
        return list(range(world_size))


def _peers_in(messages: Any) -> list[Any]:
    try:
        return [peer for _, peer in messages]
    except (TypeError, ValueError):
        return [None]


def count_operation(
    core: _core.Core, world_size: int, name: str, arguments: dict[str, Any]
) -> None:
    """A send and a receive count on their links, and the other operations with all ranks."""
    if name == "send_recv_batch":
        receivers, senders = (_peers_in(arguments.get(it, ())) for it in ("sends", "receives"))
    elif name in ("send", "recv", "send_recv"):
        receivers = [] if name == "recv" else [arguments.get("to")]
        senders = [] if name == "send" else [arguments.get("source")]
    else:
        # Apart from the plain GEMM, they all count as a barrier does.
        core.count_refused_call("gemm" if name == "gemm" else "barrier", _NO_RANK, _NO_RANK)
        return
    for to in (rank for peer in receivers for rank in _peers(peer, world_size)):
        core.count_refused_call("send_recv", to, _NO_RANK)
    for source in (rank for peer in senders for rank in _peers(peer, world_size)):
        core.count_refused_call("send_recv", _NO_RANK, source)


def operation(method: F) -> F:
    """For a method that enqueues the operation of its name."""

    def count(comm: Any, arguments: dict[str, Any], _: BaseException) -> None:
        count_operation(comm._core, comm.world_size, method.__name__, arguments)

    return _guarded_method(method, count)


def traceable(schema: str) -> Callable[[F], F]:
    """For an operation that is an operator too. `schema` lists what the method hands the core."""

    def decorate(method: F) -> F:
        SCHEMAS[method.__name__] = schema
        return operation(method)

    return decorate


def host_step(step: str) -> Callable[[F], F]:
    """For a method in which the ranks' hosts meet, in the core's step of this name."""

    def count(comm: Any, _: dict[str, Any], error: BaseException) -> None:
        comm._core.refuse_step(step, ascii(error))

    return lambda method: _guarded_method(method, count)

"""Keeps a compiler from dropping, moving or repeating a call.

In a forward graph, each call writes a token that is an input of the graph. So it has an effect that
must be kept, and depends on the call before it. All communicators of a device share the token,
since ranks must also agree on the order of calls to different communicators.

A backward graph cannot write that token, as autograd would take it for a saved tensor that has been
changed. Its calls are operators with PyTorch's ordered effect. Those would serve a forward graph
too, but they cannot write into an argument, and Inductor's cache takes no graph that has one.
"""

import functools
import operator

import torch
from torch import Tensor
from torch._higher_order_ops import effects
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from .errors import ArgumentError

_library = torch.library.Library("jitccl", "FRAGMENT")


@functools.cache
def token_of(device_index: int) -> Tensor:
    with torch.inference_mode(False), _disable_current_modes():
        token = torch.empty(1, device="cpu" if device_index < 0 else device_index)
    # Or else mode="reduce-overhead" would not capture a graph that writes it.
    torch._dynamo.mark_static_address(token)
    return token


def usable(token: Tensor, name: str) -> Tensor:
    """The token for a call that is to be an operator, or a stand-in where it has to be fake."""
    # Dynamo hides that a tensor is wrapped, and the operator would get a gradient of zero.
    if torch._C._are_functorch_transforms_active():
        raise ArgumentError(f"{name}: a call cannot be traced within a transform of torch.func")
    if torch.compiler.is_compiling():
        return token
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    if mode is None or mode.allow_non_fake_inputs:
        return token
    if get_proxy_mode() is not None:
        raise ArgumentError(
            f"{name}: a trace that takes only fake tensors would not keep the calls in order; "
            "use torch.compile or torch.export"
        )
    return torch.empty(1, device=token.device)


def give_ordered_effect(call: torch._ops.OpOverload) -> None:
    effects._register_effectful_op(call, effects._EffectType.ORDERED)


def _is_call(node: torch.fx.Node) -> bool:
    """A call that writes is the first argument of a node that stands for it."""
    return any(getattr(it, "namespace", None) == "jitccl" for it in (node.target, *node.args[:1]))


def _seal(_token: Tensor) -> None:
    """Runs while a graph is traced, after each call, and leaves nothing in the graph."""
    if torch.autograd.forward_ad._current_level >= 0 and torch._guards.detect_fake_mode():
        raise ArgumentError("no call of jitccl has a forward-mode derivative")
    mode = get_proxy_mode()
    if mode is None:
        return
    # The partitioner would repeat a call in the backward graph to save memory, but only on the
    # ranks that need its result there.
    for node in reversed(mode.tracer.graph.nodes):
        if node.op != "call_function" or not _is_call(node):
            continue
        if node.meta.get("jitccl_is_sealed"):
            return
        node.meta["jitccl_is_sealed"] = True
        # A memory budget of next to nothing overrides MUST_SAVE. This makes that an error.
        node.meta["partitioner_tag"] = "must_be_in_forward"
        for saved in (node, *(user for user in node.users if user.target is operator.getitem)):
            saved.meta["recompute"] = CheckpointPolicy.MUST_SAVE


_library.define("seal(Tensor token) -> ()")
_library.impl("seal", _seal, "CompositeImplicitAutograd")

# An operator with a gradient may write nothing. It reads the token, and this one writes it after.
_library.define("follow(Tensor(a!) token, Tensor result) -> ()", tags=torch.Tag.pt2_compliant_tag)
_library.impl("follow", lambda *_: None, "CompositeExplicitAutograd")
torch.library.register_fake("jitccl::follow", lambda *_: None, lib=_library)

"""The operations on tensors. docs/python.md is the manual."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from . import _arrays, _calls
from ._calls import NORM, operation, traceable, uncompiled
from .custom import CustomKernel, Epilogue
from .gemm import Gemms
from .moe import MixtureOfExperts

T = TypeVar("T")
"""A PyTorch tensor, or on the simulator also a NumPy array."""


class Communicator(Gemms, MixtureOfExperts):
    """One rank of a group. All ranks make the same calls in the same order.

    An operation runs on the current stream. It writes into `out` and returns that, or else returns
    a new tensor. Only the latter has a gradient.
    """

    @traceable("Tensor input, Tensor(a!) out, str op")
    def all_reduce(
        self,
        input: T,
        out: T | None = None,
        *,
        op: str = "sum",
        factor: float = 1,
        epilogue: Epilogue | None = None,
    ) -> T:
        """The reduction of all ranks' inputs. `out` may be `input`."""
        if out is None:
            if self._needs_gradient(input) and epilogue is None and factor == 1:
                return self._for_torch().reducing("all_reduce", input, op)  # type: ignore[no-any-return]
            out = _arrays.empty_like(input)
        self._run_with("all_reduce", (input, out, op), (out,), factor, epilogue)
        return out

    @traceable("Tensor input, Tensor(a!) out, int dim")
    def all_gather(self, input: T, out: T | None = None, *, dim: int = 0) -> T:
        """All inputs, joined along `dim` in rank order."""
        if out is None:
            if self._needs_gradient(input):
                return self._for_torch().returning("all_gather", input, dim)  # type: ignore[no-any-return]
            out = _arrays.empty_like(input, dim, times=self.world_size)
        self._run("all_gather", (input, out, dim), (out,))
        return out

    @traceable("Tensor input, Tensor(a!) out, str op, int dim")
    def reduce_scatter(
        self,
        input: T,
        out: T | None = None,
        *,
        op: str = "sum",
        dim: int = 0,
        factor: float = 1,
        epilogue: Epilogue | None = None,
    ) -> T:
        """This rank's part of the reduction, split evenly along `dim`."""
        if out is None:
            if self._needs_gradient(input) and epilogue is None and factor == 1:
                return self._for_torch().reducing("reduce_scatter", input, op, dim)  # type: ignore[no-any-return]
            out = _arrays.empty_like(input, dim, over=self.world_size)
        self._run_with("reduce_scatter", (input, out, op, dim), (out,), factor, epilogue)
        return out

    @traceable("Tensor input, Tensor(a!) out, int dim")
    def all_to_all(self, input: T, out: T | None = None, *, dim: int = 0) -> T:
        """Part p along `dim` is this rank's part of rank p's input."""
        out = _arrays.empty_like(input) if out is None else out
        self._run("all_to_all", (input, out, dim), (out,))
        return out

    @traceable("Tensor input, Tensor(a!) out, int root")
    def broadcast(self, input: T, out: T | None = None, *, root: int = 0) -> T:
        """The root's input. `out` may be `input`."""
        out = _arrays.empty_like(input) if out is None else out
        self._run("broadcast", (input, out, root), (out,))
        return out

    @traceable("Tensor input, Tensor(a!) out, SymInt[] sizes")
    def all_gather_v(self, input: T, out: T | None = None, *, sizes: Sequence[int]) -> T:
        """All inputs, joined along dimension 0. There, rank r's has `sizes[r]`."""
        out = _arrays.empty_rows(input, sum(sizes)) if out is None else out
        self._run("all_gather_v", (input, out, list(sizes)), (out,))
        return out

    @traceable("Tensor input, Tensor(a!) out, SymInt[] sizes, str op")
    def reduce_scatter_v(
        self,
        input: T,
        out: T | None = None,
        *,
        sizes: Sequence[int],
        op: str = "sum",
        factor: float = 1,
    ) -> T:
        """This rank's part of the reduction, which is split along dimension 0 by `sizes`."""
        if out is None:
            out = _arrays.empty_rows(input, sum(sizes[self.rank : self.rank + 1]))
        self._run_with("reduce_scatter_v", (input, out, list(sizes), op), (out,), factor, None)
        return out

    @traceable("Tensor input, Tensor(a!) out, SymInt[] input_sizes, SymInt[] out_sizes")
    def all_to_all_v(
        self,
        input: T,
        out: T | None = None,
        *,
        input_sizes: Sequence[int],
        out_sizes: Sequence[int],
    ) -> T:
        """Along dimension 0, `input_sizes[p]` go to rank p, and `out_sizes[p]` come from it."""
        out = _arrays.empty_rows(input, sum(out_sizes)) if out is None else out
        self._run("all_to_all_v", (input, out, list(input_sizes), list(out_sizes)), (out,))
        return out

    @traceable("Tensor input, Tensor(a!)? out, int root, str op")
    def reduce(
        self, input: T, out: T | None = None, *, root: int = 0, op: str = "sum", factor: float = 1
    ) -> T | None:
        """The reduction of all ranks' inputs on the root, and None on the others."""
        out = None if self.rank != root else _arrays.empty_like(input) if out is None else out
        self._run_with("reduce", (input, out, root, op), (out,), factor, None)
        return out

    @traceable("Tensor input, Tensor(a!)? out, int root")
    def gather(self, input: T, out: T | None = None, *, root: int = 0) -> T | None:
        """All inputs, joined along dimension 0, on the root, and None on the others."""
        if self.rank != root:
            out = None
        elif out is None:
            out = _arrays.empty_like(input, times=self.world_size)
        self._run("gather", (input, out, root), (out,))
        return out

    @traceable("Tensor? input, Tensor(a!) out, int root")
    def scatter(self, input: T | None, out: T, *, root: int = 0) -> T:
        """This rank's part, along dimension 0, of the root's input. The others' may be None."""
        self._run("scatter", (input if self.rank == root else None, out, root), (out,))
        return out

    @operation
    def send(self, input: Any, to: int) -> None:
        """Holds the stream until the receive has started; in a circle, use `send_recv`."""
        self._run("send_recv", (input, to, None, -1), ())

    @operation
    def recv(self, out: T, source: int) -> T:
        self._run("send_recv", (None, -1, out, source), (out,))
        return out

    @traceable("Tensor? input, int to, Tensor(a!)? out, int source")
    def send_recv(self, input: T, out: T | None = None, *, to: int, source: int) -> T:
        out = _arrays.empty_like(input) if out is None else out
        self._run("send_recv", (input, to, out, source), (out,))
        return out

    @operation
    def send_recv_batch(
        self, sends: Sequence[tuple[Any, int]] = (), receives: Sequence[tuple[Any, int]] = ()
    ) -> None:
        """Messages that progress together. Each is a tensor and its peer."""
        uncompiled(Communicator._run_batch, sys.modules.get("torch"))(self, sends, receives)

    @operation
    def launch(
        self,
        kernel: CustomKernel,
        dtype: Any = "float32",
        *,
        threads: int = 256,
        max_blocks: int | None = None,
        scratch_bytes: int = 0,
    ) -> None:
        """Runs your own kernel, with its arguments, on all ranks. `dtype` is its type parameter."""
        if kernel is None:
            raise TypeError("launch needs a jitccl.CustomKernel")
        arguments = (_arrays.dtype_name(dtype), threads, max_blocks, scratch_bytes)
        self._run_with("launch", arguments, (), 1, kernel)

    @traceable("")
    def barrier(self) -> None:
        """Holds the stream, not the host, until every rank's stream has come to its barrier."""
        self._run("barrier", (), ())

    @traceable(f"Tensor input, {NORM}")
    def all_reduce_rmsnorm(
        self,
        input: T,
        weight: T,
        out: T | None = None,
        *,
        residual: T | None = None,
        residual_out: T | None = None,
        eps: float = 1e-6,
        one_plus_weight: bool = False,
        fp8_out: T | None = None,
        static_scale: T | None = None,
        token_scales: T | None = None,
        block_scales: T | None = None,
    ) -> T:
        """RMSNorm over the last dimension of the sum plus `residual`."""
        out = _arrays.empty_like(input) if out is None else out
        norm = (weight, residual, residual_out, eps, one_plus_weight)
        arguments = (input, out, *norm, fp8_out, static_scale, token_scales, block_scales)
        self._run(
            "all_reduce_rmsnorm",
            arguments,
            (out, residual_out, fp8_out, token_scales, block_scales),
        )
        return out

    def _run_batch(
        self, sends: Sequence[tuple[Any, int]], receives: Sequence[tuple[Any, int]]
    ) -> None:
        def admitted(role: str, messages: Sequence[tuple[Any, int]]) -> list[tuple[Any, int]]:
            tensors = tuple(tensor for tensor, _ in messages)
            if "torch" in sys.modules:
                self._for_torch().refuse_gradient("send_recv_batch", tensors)
            tensors = _calls.admitted("send_recv_batch", role, tensors)
            return [
                (_arrays.exported(it), peer)
                for it, (_, peer) in zip(tensors, messages, strict=True)
            ]

        outputs = tuple(tensor for tensor, _ in receives)
        self._run("send_recv_batch", (admitted("input", sends), admitted("out", receives)), outputs)

"""The operations on tensors. docs/python.md is the manual."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from . import _arrays, _calls, _products
from ._calls import NORM, operation, traceable, uncompiled
from .custom import CustomKernel, Epilogue
from .moe import MixtureOfExperts

if TYPE_CHECKING:
    from typing_extensions import Unpack  # `typing` lacks it in Python 3.10.

T = TypeVar("T")
"""A PyTorch tensor, or on the simulator also a NumPy array."""

_GEMM = (
    "Tensor input, Tensor(a!) out, Tensor weight, Tensor? bias, str activation, str layout, "
    "Tensor? input_scale, Tensor? weight_scale, Tensor(b!)? gathered, "
    "Tensor(c!)? gathered_scale, bool gated"
)


class Chunk(NamedTuple):
    """A block of the caller's product, which a callback is to enqueue on the current stream."""

    multiprocessors: int
    """What the work should keep to, so that the communication finds room beside it."""
    rows: slice
    columns: slice
    tensor: Any
    """After an all-gather, these rows of the input. Before a reduce-scatter, the block's place."""


class GemmOptions(TypedDict, total=False):
    """The keywords of the five GEMMs. fp8 gives bf16 unless `out` is f16."""

    bias: Any
    activation: str
    layout: str
    """How `weight` is stored: `nk` by default, as `torch.nn.Linear` has it, or `kn`."""
    input_scale: Any
    weight_scale: Any
    gathered: Any
    gathered_scale: Any
    gated: bool
    """The result has half the columns: the activation of the first half, times the second."""
    dim: int
    """The dimension that the ranks share, by default 0."""
    total: int
    """The extent of all ranks' inputs along `dim`, where the last have less than the first."""
    epilogue: Epilogue


class Communicator(MixtureOfExperts):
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

    @traceable(_GEMM)
    def gemm(self, input: T, weight: T, out: T | None = None, **options: Unpack[GemmOptions]) -> T:
        """input x weight. No other rank takes part."""
        return self._multiply("gemm", input, weight, out, **options)

    @traceable(_GEMM)
    def all_gather_gemm(
        self, input: T, weight: T, out: T | None = None, **options: Unpack[GemmOptions]
    ) -> T:
        """The product of all ranks' inputs, joined along `dim`."""
        return self._multiply("all_gather_gemm", input, weight, out, **options)

    @traceable(_GEMM)
    def gemm_reduce_scatter(
        self, input: T, weight: T, out: T | None = None, **options: Unpack[GemmOptions]
    ) -> T:
        """This rank's part, along `dim`, of the sum of all products."""
        return self._multiply("gemm_reduce_scatter", input, weight, out, **options)

    @traceable(_GEMM)
    def gemm_all_to_all(
        self, input: T, weight: T, out: T | None = None, **options: Unpack[GemmOptions]
    ) -> T:
        """This rank's rows of each rank's product, in rank order."""
        return self._multiply("gemm_all_to_all", input, weight, out, **options)

    @traceable(_GEMM)
    def gemm_all_reduce(
        self, input: T, weight: T, out: T | None = None, **options: Unpack[GemmOptions]
    ) -> T:
        """The sum of all products."""
        return self._multiply("gemm_all_reduce", input, weight, out, **options)

    @operation
    def overlap_all_gather(
        self, input: T, out: T, work: Callable[[], object], *, multiprocessors: int = 16
    ) -> T:
        """`all_gather`, beside `work` that touches neither tensor."""
        self._run("overlap_all_gather", (input, out, lambda *_: work(), multiprocessors), (out,))
        return out

    @operation
    def overlap_reduce_scatter(
        self, input: T, out: T, work: Callable[[], object], *, multiprocessors: int = 16
    ) -> T:
        """A `reduce_scatter` that sums, beside `work` that touches neither tensor."""
        self._run(
            "overlap_reduce_scatter", (input, out, lambda *_: work(), multiprocessors), (out,)
        )
        return out

    @operation
    def overlap_all_gather_gemm(self, input: T, gathered: T, gemm: Callable[[Chunk], object]) -> T:
        """Has `gemm` multiply each rank's rows while the next arrive."""
        source: Any = input
        whole: Any = gathered

        def multiply(budget: int, first: int, count: int, *_: object) -> None:
            rows = slice(first, first + count)
            # The own rows may not have reached `gathered` yet.
            is_own = count * self.world_size * source.shape[-1] == _arrays.count(whole)
            is_own = is_own and first == self.rank * count
            width = source.shape[-1]
            tensor = source.reshape(-1, width) if is_own else whole.reshape(-1, width)[rows]
            gemm(Chunk(budget, rows, slice(None), tensor))

        self._run("overlap_all_gather_gemm", (input, gathered, multiply), (gathered,))
        return gathered

    @operation
    def overlap_gemm_reduce_scatter(
        self,
        out: T,
        gemm: Callable[[Chunk], object],
        *,
        schedule: str = "pipeline",
        chunks: int = 4,
        multiprocessors: int = 16,
    ) -> T:
        """Has `gemm` make the product in chunks. `out` takes this rank's rows of the sum."""
        like: Any = out

        def multiply(budget: int, row: int, rows: int, column: int, columns: int, to: Any) -> None:
            block = _arrays.view(to, (rows, columns), like.dtype)
            gemm(Chunk(budget, slice(row, row + rows), slice(column, column + columns), block))

        arguments = (out, multiply, schedule, chunks, multiprocessors)
        self._run("overlap_gemm_reduce_scatter", arguments, (out,))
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

    def _multiply(
        self,
        name: str,
        input: T,
        weight: T,
        out: T | None,
        /,
        bias: Any = None,
        activation: str = "none",
        layout: str = "nk",
        input_scale: Any = None,
        weight_scale: Any = None,
        gathered: Any = None,
        gathered_scale: Any = None,
        epilogue: Epilogue | None = None,
        gated: bool = False,
        dim: int = 0,
        total: int | None = None,
    ) -> T:
        if out is None:
            input, weight, bias = _arrays.autocast(input, weight, bias)

        def multiply(input: T, out: T | None, **of_rows: Any) -> T:
            if out is None:
                first = _products.first_extent(name, input, total, self.rank, self.world_size)
                is_plain = weight_scale is None and all(it is None for it in of_rows.values())
                has_gradient = name in ("all_gather_gemm", "gemm_reduce_scatter")
                if is_plain and has_gradient and self._needs_gradient(input, weight, bias):
                    operands = (input, weight, bias, layout, first)
                    return self._for_torch().product(name, operands, activation, gated)  # type: ignore[no-any-return]
                out = _arrays.empty_product(input, weight, layout, first, gated)
            kept = (of_rows["gathered"], of_rows["gathered_scale"])
            options = (bias, activation, layout, of_rows["input_scale"], weight_scale, *kept, gated)
            self._run_with(name, (input, out, weight, *options), (out, *kept), 1, epilogue)
            return out

        of_rows = {
            "input_scale": input_scale,
            "gathered": gathered,
            "gathered_scale": gathered_scale,
            "epilogue": epilogue,
        }
        if dim == 0:
            return multiply(input, out, **of_rows)
        return _products.along(name, dim, multiply, input, out=out, **of_rows)  # type: ignore[no-any-return]

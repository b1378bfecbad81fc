"""The GEMMs, and the overlaps with your own. docs/gemm.md and docs/overlap.md are the manuals."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, TypeVar

from . import _arrays, _products
from ._calls import operation, traceable
from ._member import Member
from .custom import Epilogue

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


class Gemms(Member):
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

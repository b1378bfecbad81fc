"""The exchange of tokens in a mixture of experts. docs/moe.md is the manual."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

from . import _arrays, _calls
from ._calls import traceable
from ._member import Member
from .errors import ArgumentError

T = TypeVar("T")
"""A PyTorch tensor, or on the simulator also a NumPy array."""

_SUMMED = ("float32", "float16", "bfloat16")
_NO_SIZE = "capacity and grouped_rows must not be negative, and alignment must be at least 1"


@dataclass(eq=False)
class Dispatched:
    """What a rank got from a dispatch. It has `capacity` slots for each source rank."""

    tokens: Any
    """A row for each slot, or if they are grouped, for each pair of a token and an expert."""
    ids: Any
    """For each slot, its token's top_k ids, with -1 for all but this rank's experts."""
    weights: Any
    """As `ids`, with 0 for -1. It is None if no weights were sent."""
    scales: Any
    """In the rows of `tokens`. It is None if no scales were sent."""
    rows: Any
    """As `ids`, the row of `tokens` for each expert. It is None unless they are grouped."""
    expert_counts: Any
    """The tokens of each of this rank's experts. It is None unless they are grouped."""
    experts: int
    alignment: int
    _sent_shape: list[int]
    """The extents of this rank's tokens, without the last."""
    _sent_ids: Any
    """A copy, with which a combine's gradient finds its way. It is None once this is reused."""

    def _tensors(self) -> tuple[Any, ...]:
        return self.tokens, self.ids, self.weights, self.scales, self.rows, self.expert_counts


class MixtureOfExperts(Member):
    def local_experts(self, experts: int) -> range:
        """Those of all ranks' `experts` that this rank has."""
        share, rest = divmod(experts, self.world_size)
        first = share * self.rank + min(rest, self.rank)
        return range(first, first + share + (self.rank < rest))

    @traceable(
        "Tensor input, Tensor(a!) out, Tensor ids, Tensor(b!) received_ids, Tensor? weights, "
        "Tensor(c!)? received_weights, Tensor? scales, Tensor(d!)? received_scales, "
        "Tensor(e!)? rows, Tensor(f!)? expert_counts, int experts, int alignment"
    )
    def moe_dispatch(
        self,
        input: Any,
        ids: Any,
        weights: Any = None,
        out: Dispatched | None = None,
        *,
        experts: int,
        capacity: int | None = None,
        scales: Any = None,
        grouped: bool | None = None,
        grouped_rows: int | None = None,
        alignment: int | None = None,
    ) -> Dispatched:
        """Sends each token once to every rank that has one of the experts in its row of `ids`.

        `capacity` is the most tokens of any rank, and by default this rank's. `out` is an earlier
        result to write into, which then decides the capacity and the grouping.
        """
        weights = _arrays.widened(weights)
        sent_shape, is_reused = _arrays.leading_extents(ids, "ids"), out is not None
        if out is None:
            capacity = _arrays.rows(input) if capacity is None else capacity
            alignment = 1 if alignment is None else alignment
            slots, local = self.world_size * capacity, len(self.local_experts(experts))
            if grouped and grouped_rows is None:
                grouped_rows = slots * _arrays.columns("ids", ids) + local * (alignment - 1)
            if capacity < 0 or alignment < 1 or (grouped_rows is not None and grouped_rows < 0):
                raise ArgumentError(f"moe_dispatch: {_NO_SIZE}")
            operands = (input, ids, weights, slots, grouped_rows, local)
            facts = (experts, alignment, sent_shape, ids.clone() if _arrays.is_torch(ids) else None)
            if scales is None and self._needs_gradient(input, weights):
                if input.requires_grad and _arrays.dtype_name(input.dtype) not in _SUMMED:
                    raise ArgumentError(f"moe_dispatch: tokens of {input.dtype} have no gradient")
                made = self._for_torch().returning("moe_dispatch", *operands, experts, alignment)
                return Dispatched(*_given_back(made, weights, None, grouped_rows), *facts)
            made = _arrays.arrivals(*operands)
            out = Dispatched(*_given_back(made, weights, scales, grouped_rows), *facts)
        else:
            _calls.admitted("moe_dispatch", "out", _handle("moe_dispatch", "out", out)._tensors())
            for name, given, has in (
                ("experts", experts, out.experts),
                ("capacity", capacity, out.ids.shape[0] // self.world_size),
                ("grouped", grouped, out.rows is not None),
                ("grouped_rows", grouped_rows, None if out.rows is None else out.tokens.shape[0]),
                ("alignment", alignment, out.alignment),
            ):
                if given is not None and given != has:
                    raise ArgumentError(f"moe_dispatch: {name} is {given}, but out has {has}")
        payloads = (input, out.tokens, ids, out.ids, weights, out.weights, scales, out.scales)
        grouping = (out.rows, out.expert_counts, experts, out.alignment)
        self._run("moe_dispatch", (*payloads, *grouping), out._tensors())
        if is_reused:
            out._sent_shape, out._sent_ids = sent_shape, None
        return out

    @traceable("Tensor input, Tensor(a!) out, Tensor received_ids, Tensor? rows, Tensor? weights")
    def moe_combine(self, input: T, dispatched: Dispatched, out: T | None = None) -> T:
        """For each of this rank's tokens, the sum of its experts' results.

        `input` has the rows of `dispatched.tokens`. Grouped rows are multiplied by their weights
        here. A row by source must already be the weighted sum of this rank's experts.
        """
        got = _handle("moe_combine", "dispatched", dispatched)
        weights = None if got.rows is None else got.weights
        routing = _calls.admitted("moe_combine", "dispatched", (got.ids, got.rows, weights))
        if out is None:
            if got._sent_ids is not None and self._needs_gradient(input, weights):
                operands = (input, *routing, got._sent_ids, got.experts, got.alignment)
                local = len(self.local_experts(got.experts))
                return self._for_torch().returning("moe_combine", *operands, local)  # type: ignore[no-any-return]
            out = _arrays.empty_by_token(input, got._sent_shape)
        self._run("moe_combine", (input, out, *routing), (out,))
        return out

    @traceable(f"Tensor input, Tensor expert_weights, Tensor? rows, {_calls.NORM}")
    def moe_all_reduce_rmsnorm(
        self,
        input: T,
        expert_weights: T,
        weight: T,
        out: T | None = None,
        *,
        rows: T | None = None,
        residual: T | None = None,
        residual_out: T | None = None,
        eps: float = 1e-6,
        one_plus_weight: bool = False,
        fp8_out: T | None = None,
        static_scale: T | None = None,
        token_scales: T | None = None,
        block_scales: T | None = None,
    ) -> T:
        """`all_reduce_rmsnorm` of each token's weighted sum of rows of `input`.

        `expert_weights` and `rows` are tokens x top_k. With no `rows`, a token's are consecutive.
        """
        if out is None:
            tokens = _arrays.leading_extents(expert_weights, "expert_weights")
            out = _arrays.empty_by_token(input, tokens)
        norm = (weight, residual, residual_out, eps, one_plus_weight)
        fp8 = (fp8_out, static_scale, token_scales, block_scales)
        self._run(
            "moe_all_reduce_rmsnorm",
            (input, _arrays.widened(expert_weights), rows, out, *norm, *fp8),
            (out, residual_out, fp8_out, token_scales, block_scales),
        )
        return out


def _given_back(
    made: tuple[Any, ...], weights: Any, scales: Any, grouped_rows: int | None
) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The tensors of a result, with None for those that the call does not have."""
    tokens, ids, received_weights, rows, counts = made
    return (
        tokens,
        ids,
        None if weights is None else received_weights,
        None if scales is None else _arrays.zero_rows("scales", scales, tokens.shape[0]),
        None if grouped_rows is None else rows,
        None if grouped_rows is None else counts,
    )


def _handle(name: str, role: str, value: Any) -> Dispatched:
    if not isinstance(value, Dispatched):
        kind = type(value).__name__
        raise TypeError(f"{name}: {role} must be what moe_dispatch returned, not {kind}")
    return value

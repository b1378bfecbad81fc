"""Tensor-parallel layers, and the mappings that they are made of, as Megatron-LM has them.

Every rank computes the same loss, and gets the unsharded model's gradients for its shard. Outside a
tensor-parallel region all ranks hold the same tensor, or with sequence parallelism a part of it.
"""

# PyTorch is no dependency, so mypy does not know its types.
# mypy: allow-subclassing-any, allow-untyped-decorators

from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from . import _arrays
from .communicator import Communicator
from .errors import ArgumentError

__all__ = [
    "ColumnParallelLinear",
    "RowParallelLinear",
    "copy_to_region",
    "gather_from_region",
    "gather_from_sequence",
    "reduce_from_region",
    "reduce_scatter_to_sequence",
    "scatter_to_region",
]

_Layer = TypeVar("_Layer", bound="_ParallelLinear")
_ALIGNMENT = 8  # The GEMMs take sides and offsets that are multiples of this many elements.


def _number_of(comm: Communicator) -> int:
    return comm._for_torch().number()


def _own_part(whole: Tensor, comm: Communicator, dim: int) -> Tensor:
    size, rest = divmod(whole.shape[dim], comm.world_size)
    if rest != 0:
        problem = f"cannot share the {whole.shape[dim]} of dimension {dim} evenly"
        raise ArgumentError(f"{comm.world_size} ranks {problem}")
    return whole.narrow(dim, comm.rank * size, size)


# A gradient's calls are operators of their own, which keep their order in a compiled graph.
class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, number: int, world: int) -> Tensor:
        ctx.comm = number, world
        return input.view_as(input)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = torch.ops.jitccl.all_reduce_in_backward(*ctx.comm, grad.contiguous(), "sum")
        return total, None, None


class _GatherGradient(torch.autograd.Function):
    """Gives `part`, which was cut from `whole`."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, part: Tensor, number: int, world: int, dim: int) -> Tensor:
        ctx.call = number, world, dim
        return part.clone(memory_format=torch.contiguous_format)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        *comm, dim = ctx.call
        whole = torch.ops.jitccl.all_gather_in_backward(*comm, grad.contiguous(), dim)
        return whole, None, None, None, None


class _KeepOwnGradient(torch.autograd.Function):
    """Gives `result`, of which `input` is a term, or the part along `dim` from `start` on."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, result: Tensor, dim: int | None, start: int) -> Tensor:
        ctx.part = None if dim is None else (dim, start, input.shape[dim])
        return result.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad if ctx.part is None else grad.narrow(*ctx.part), None, None, None


def copy_to_region(input: Tensor, comm: Communicator) -> Tensor:
    """The input itself. Its gradient is summed over the ranks."""
    result: Tensor = _SumGradient.apply(input, _number_of(comm), comm.world_size)
    return result


def reduce_from_region(input: Tensor, comm: Communicator) -> Tensor:
    """The sum over the ranks. Each rank's term gets the sum's gradient."""
    result: Tensor = _KeepOwnGradient.apply(
        input, comm.all_reduce(input.detach().contiguous()), None, 0
    )
    return result


def scatter_to_region(input: Tensor, comm: Communicator, dim: int = -1) -> Tensor:
    """This rank's part along `dim`. The parts' gradients are joined."""
    part = _own_part(input.detach(), comm, dim)
    result: Tensor = _GatherGradient.apply(input, part, _number_of(comm), comm.world_size, dim)
    return result


def gather_from_region(input: Tensor, comm: Communicator, dim: int = -1) -> Tensor:
    """All ranks' parts, joined along `dim`, for work that every rank repeats."""
    whole = comm.all_gather(input.detach().contiguous(), dim=dim)
    result: Tensor = _KeepOwnGradient.apply(input, whole, dim, comm.rank * input.shape[dim])
    return result


def gather_from_sequence(input: Tensor, comm: Communicator, dim: int = 0) -> Tensor:
    """All ranks' parts, joined along `dim`, for a region. The gradient is reduced and scattered."""
    return comm.all_gather(input.contiguous(), dim=dim)


def reduce_scatter_to_sequence(input: Tensor, comm: Communicator, dim: int = 0) -> Tensor:
    """This rank's part, along `dim`, of the sum over the ranks. The parts' gradients are joined."""
    return comm.reduce_scatter(input.contiguous(), dim=dim)


def _of_weight_and_bias(
    ctx: Any, input: Tensor, grad: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    grads = grad.reshape(-1, grad.shape[-1])
    _, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    of_weight = grads.t() @ input.reshape(-1, input.shape[-1]) if needs_weight else None
    return of_weight, grads.sum(0) if needs_bias else None


class _ColumnProduct(torch.autograd.Function):
    """The input's gradient is a GEMM with an all-reduce fused in."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, number: int
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.number = number
        # Otherwise it is a view, which the next layer could not change in place.
        return functional.linear(input, weight, bias).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        of_input = None
        if ctx.needs_input_grad[0]:
            of_input = torch.ops.jitccl.gemm_all_reduce_in_backward(
                ctx.number, _dense(grad), weight, "kn"
            )
        return of_input, *_of_weight_and_bias(ctx, input, grad), None


class _RowProduct(torch.autograd.Function):
    """Gives `total`, which is the sum of all ranks' products, and the bias."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        return total.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, weight = ctx.saved_tensors
        of_input = grad @ weight if ctx.needs_input_grad[0] else None
        return of_input, *_of_weight_and_bias(ctx, input, grad), None


def _dense(tensor: Tensor) -> Tensor:
    """As a GEMM takes it: contiguous, and aligned."""
    if not torch.compiler.is_compiling() and tensor.data_ptr() % (2 * _ALIGNMENT) != 0:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor.contiguous()


class _ParallelLinear(torch.nn.Module):
    _split_dim: int  # The ranks share this dimension of the weight.
    bias: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        comm: Communicator,
        *,
        bias: bool = True,
        sequence_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """The features are those of the whole layer.

        With `sequence_dim`, what lies outside the region is split along that dimension. Ranks that
        have the same seed get the shards of the `torch.nn.Linear` that it would give.
        """
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.comm, self.sequence_dim = comm, sequence_dim
        device = comm.device if device is None else device
        self._take_shard(torch.nn.Linear(in_features, out_features, bias, device, dtype))

    @classmethod
    def from_linear(
        cls: type[_Layer],
        whole: torch.nn.Linear,
        comm: Communicator,
        *,
        sequence_dim: int | None = None,
    ) -> _Layer:
        """A copy of this rank's shard of a layer that is the same on all ranks."""
        layer = cls(
            whole.in_features, whole.out_features, comm, sequence_dim=sequence_dim, device="meta"
        )
        layer._take_shard(whole)
        return layer

    def _take_shard(self, whole: torch.nn.Linear) -> None:
        def copied(parameter: Tensor, is_split: bool) -> torch.nn.Parameter:
            part = _own_part(parameter, self.comm, self._split_dim) if is_split else parameter
            data = part.detach().clone(memory_format=torch.contiguous_format)
            return torch.nn.Parameter(data, parameter.requires_grad)

        self.weight = copied(whole.weight, True)
        bias = None if whole.bias is None else copied(whole.bias, self._split_dim == 0)
        self.register_parameter("bias", bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, sequence_dim={self.sequence_dim}"

    def _operands(self, input: Tensor) -> tuple[Tensor, Tensor, Tensor | None, bool]:
        """Those that `linear` would compute with, and whether the fused GEMMs take them."""
        input, weight, bias = _arrays.autocast(input, self.weight, self.bias)
        is_fused = (
            input.dtype in (torch.float16, torch.bfloat16)
            and input.dim() > 1
            and all(side > 0 and side % _ALIGNMENT == 0 for side in weight.shape)
        )
        if not is_fused:
            return input, weight, bias, False
        return input, _dense(weight), None if bias is None else _dense(bias), True


class ColumnParallelLinear(_ParallelLinear):
    """Enters a region: each rank computes its share of the output features."""

    _split_dim = 0

    def forward(self, input: Tensor) -> Tensor:
        comm, dim = self.comm, self.sequence_dim
        input, weight, bias, is_fused = self._operands(input)
        if not is_fused:
            whole = (
                copy_to_region(input, comm)
                if dim is None
                else gather_from_sequence(input, comm, dim)
            )
            return functional.linear(whole, weight, bias)
        if dim is not None:
            return comm.all_gather_gemm(_dense(input), weight, bias=bias, dim=dim)
        result: Tensor = _ColumnProduct.apply(input, weight, bias, _number_of(comm))
        return result


class RowParallelLinear(_ParallelLinear):
    """Leaves a region: each rank multiplies its share of the input features, and all sum."""

    _split_dim = 1

    def forward(self, input: Tensor) -> Tensor:
        comm, dim = self.comm, self.sequence_dim
        input, weight, bias, is_fused = self._operands(input)
        if dim is not None and bias is not None:
            bias = copy_to_region(bias, comm)  # Each rank adds it to other tokens.
        if not is_fused:
            term = functional.linear(input, weight)
            total = (
                reduce_from_region(term, comm)
                if dim is None
                else reduce_scatter_to_sequence(term, comm, dim)
            )
            return total if bias is None else total + bias
        if dim is not None:
            return comm.gemm_reduce_scatter(_dense(input), weight, bias=bias, dim=dim)
        with torch.no_grad():
            total = comm.gemm_all_reduce(_dense(input), weight, bias=bias)
        result: Tensor = _RowProduct.apply(input, weight, bias, total)
        return result

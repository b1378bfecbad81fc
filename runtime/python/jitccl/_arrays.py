"""What differs between PyTorch's tensors and NumPy's arrays. Neither is imported unasked."""

import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, (torch.Tensor, torch.dtype))


def _numpy() -> Any:
    return importlib.import_module("numpy")


def _shape_of(role: str, value: Any) -> list[int]:
    if not hasattr(value, "__dlpack__"):
        kind = type(value).__name__
        raise TypeError(f"{role} must be a PyTorch tensor or a NumPy array, not {kind}")
    return list(value.shape)


def exported(value: Any) -> Any:
    """What the core takes for an argument."""
    return sys.modules["torch"].utils.dlpack.to_dlpack(value) if is_torch(value) else value


def count(value: Any) -> int:
    return math.prod(value.shape)


def leading_extents(value: Any, role: str = "input") -> list[int]:
    """All but the last."""
    return _shape_of(role, value)[:-1]


def usual_dtype() -> Any:
    return sys.modules["torch"].get_default_dtype() if "torch" in sys.modules else "float32"


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str) or is_torch(dtype):
        return str(dtype).removeprefix("torch.").removesuffix("uz")
    return str(_numpy().dtype(dtype).name)


def item_size(dtype: Any) -> int:
    return int((dtype if is_torch(dtype) else _numpy().dtype(dtype)).itemsize)


def view(memory: Any, shape: Sequence[int], dtype: Any) -> Any:
    """Some bytes of the core's as a tensor or an array, by the kind of `dtype`."""
    library = sys.modules["torch"] if is_torch(dtype) else _numpy()
    return library.from_dlpack(memory).view(dtype).reshape(shape)


def _resized(shape: list[int], dim: int, times: int, over: int) -> list[int]:
    """The core refuses a dimension that does not exist or divide, so this need not."""
    if times == over:
        return shape
    shape = shape or [1]
    if -len(shape) <= dim < len(shape):
        shape[dim] = shape[dim] * times // over
    return shape


def _empty(like: Any, shape: list[int], dtype: Any) -> Any:
    return like.new_empty(shape, dtype=dtype) if is_torch(like) else _numpy().empty(shape, dtype)


def empty_like(input: Any, dim: int = 0, times: int = 1, over: int = 1) -> Any:
    """With the extent of `dim` scaled."""
    if times == over and is_torch(input):
        return sys.modules["torch"].empty_like(input)  # Twice as fast as new_empty.
    return _empty(input, _resized(_shape_of("input", input), dim, times, over), input.dtype)


def empty_rows(input: Any, rows: int) -> Any:
    """With this extent of dimension 0. The core refuses a negative one."""
    return _empty(input, [max(rows, 0), *_shape_of("input", input)[1:]], input.dtype)


def rows(input: Any) -> int:
    return math.prod(leading_extents(input))


def columns(role: str, value: Any) -> int:
    """The core refuses a scalar."""
    return [1, *_shape_of(role, value)][-1]


def widened(weights: Any) -> Any:
    """In fp32, if they have a narrower float."""
    is_narrow = is_torch(weights) and weights.is_floating_point() and weights.itemsize < 4
    return weights.float() if is_narrow else weights


def zero_rows(role: str, like: Any, count: int) -> Any:
    shape = [count, columns(role, like)]
    return like.new_zeros(shape) if is_torch(like) else _numpy().zeros(shape, like.dtype)


def empty_by_token(results: Any, tokens: Sequence[int]) -> Any:
    """Rows like those of `results`, with these leading extents."""
    return _empty(results, [*tokens, columns("input", results)], results.dtype)


def arrivals(
    input: Any, ids: Any, weights: Any, slots: int, grouped_rows: int | None, experts: int
) -> tuple[Any, ...]:
    """For a dispatch's tokens, ids, weights, rows and counts. Those that it lacks are empty.

    The rows with no token are zero, so that no product or gradient meets a stray NaN there.
    """
    library = sys.modules["torch"] if is_torch(input) else _numpy()
    entries = [slots, columns("ids", ids)]
    return (
        zero_rows("input", input, slots if grouped_rows is None else grouped_rows),
        _empty(input, entries, library.int32),
        _empty(input, [0] if weights is None else entries, library.float32),
        _empty(input, [0] if grouped_rows is None else entries, library.int32),
        _empty(input, [0 if grouped_rows is None else experts], library.int32),
    )


def is_transposed(layout: str) -> bool:
    """The core refuses what is no layout."""
    return str(layout).lower().lstrip("-_ ").startswith("k")


def empty_product(
    input: Any, weight: Any, layout: str, first: int | None = None, gated: bool = False
) -> Any:
    """`first` is its extent along dimension 0, if that is not the input's."""
    rows, matrix = _shape_of("input", input)[:-1], _shape_of("weight", weight)
    columns = matrix[-1:] if is_transposed(layout) else matrix[:1]
    if first is not None:
        rows = [first, *rows[1:]]
    is_fp8 = is_torch(input) and input.dtype.itemsize == 1
    dtype = sys.modules["torch"].bfloat16 if is_fp8 else input.dtype
    return _empty(input, [*rows, *(it // 2 if gated else it for it in columns)], dtype)


def moved(value: Any, source: int, destination: int) -> Any:
    """A view, with a dimension in another place."""
    if is_torch(value):
        return value.movedim(source, destination)
    return _numpy().moveaxis(value, source, destination)


def dense(value: Any) -> Any:
    """The value itself if it is contiguous, or else a copy."""
    return value.contiguous() if is_torch(value) else _numpy().ascontiguousarray(value)


def autocast(*operands: Any) -> tuple[Any, ...]:
    """The tensors, or None, as torch.nn.functional.linear would compute with them."""
    if not is_torch(operands[0]):
        return operands
    torch, kind = sys.modules["torch"], operands[0].device.type
    if not torch.is_autocast_enabled(kind):
        return operands
    dtype, castable = torch.get_autocast_dtype(kind), (torch.float32, torch.float16, torch.bfloat16)
    return tuple(it.to(dtype) if is_torch(it) and it.dtype in castable else it for it in operands)

"""Device code of the caller's own. docs/custom-code.md says how to write it."""

from __future__ import annotations

import copy
import numbers
import sys
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar

from . import _admission, _core

if TYPE_CHECKING:
    from typing_extensions import Self  # `typing` lacks it in Python 3.10.


class _Code:
    """Making one reads and hashes its text, and the first call compiles it. It never changes."""

    _is_kernel: ClassVar[bool]
    _arguments: tuple[Any, ...] = ()

    def __init__(
        self, text: str, *, file: str | PathLike[str] | None = None, line: int = 1
    ) -> None:
        """Errors give places in `file`, where the text starts at `line`; by default, here."""
        if file is None:
            caller = sys._getframe(1)
            file, line = caller.f_code.co_filename, caller.f_lineno
        self._code = _core.Code.from_text(self._is_kernel, text, file, line)

    @classmethod
    def from_file(cls, file: str | PathLike[str]) -> Self:
        made = cls.__new__(cls)
        made._code = _core.Code.from_file(cls._is_kernel, file)
        return made

    def __call__(self, *arguments: Any) -> Self:
        """A copy with these tensors and numbers, for a call. That call checks them."""
        bound = copy.copy(self)
        bound._arguments = tuple(map(_plain, arguments))
        return bound

    def _admitted(self, name: str) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The arguments as a call can read them, and those of them that it writes."""
        written = self._code.written()
        roles = tuple(
            f"{'output' if is_written else 'argument'} {index + 1}"
            for index, is_written in enumerate(written)
        )
        arguments = _admission.admit(name, roles, self._arguments, {})
        return arguments, tuple(it for it, flag in zip(arguments, written, strict=False) if flag)


class Epilogue(_Code):
    """A C++ lambda that a reduction or a GEMM applies to each element, before it is rounded."""

    _is_kernel = False


class CustomKernel(_Code):
    """A kernel template, for `Communicator.launch`."""

    _is_kernel = True

    def with_constants(self, **values: int) -> Self:
        """A copy in which these `int` parameters of the template have these values."""
        made = copy.copy(self)
        for constant, value in values.items():
            made._code = made._code.with_constant(constant, value)
        return made


def _plain(value: Any) -> Any:
    """NumPy's scalars become Python's."""
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else value


def code_of(given: object, kind: type[_Code]) -> _core.Code | None:
    if given is None:
        return None
    if not isinstance(given, kind):
        raise TypeError(f"expected a jitccl.{kind.__name__}, not {type(given).__name__}")
    return given._code

"""Refusals that only Python can make. They go through the core, which counts them as calls."""

from typing import Any, NoReturn

from . import _arrays, _core


def refuse(core: _core.Core, name: str, arguments: tuple[Any, ...], problem: str) -> NoReturn:
    to, source = arguments[1::2] if name == "send_recv" else (-1, -1)
    core.refuse(name.removeprefix("overlap_"), problem, to, source)


def check_is_writable(core: _core.Core, name: str, arguments: tuple[Any, ...], output: Any) -> None:
    if _arrays.is_read_only(output):
        refuse(core, name, arguments, "an array to write into is read-only")

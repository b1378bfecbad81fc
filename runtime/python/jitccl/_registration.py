"""Tells torch.distributed of the back end, without importing PyTorch."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "torch.distributed"


def register() -> None:
    """This is also the entry point through which PyTorch 2.14 and later find the back end."""
    dist = sys.modules[_MODULE]
    if dist.is_available():
        dist.Backend.register_backend(
            "jitccl", _make_group, extended_api=True, devices=["cuda", "cpu"]
        )


def _make_group(options: Any, _backend_options: object) -> Any:
    from ._process_group import ProcessGroupJitccl

    return ProcessGroupJitccl(
        options.store, options.group_rank, options.group_size, options.timeout
    )


class _AfterImport:
    """An import hook. Programs sort their imports, so jitccl usually comes before torch."""

    is_searching = False

    def find_spec(
        self, name: str, _path: Sequence[str] | None, _target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _MODULE or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                register()

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def register_with_torch() -> None:
    if _MODULE in sys.modules:
        register()
    else:
        sys.meta_path.insert(0, _AfterImport())

"""The entry points of vLLM and SGLang. docs/engines.md is the manual.

An engine loads them whenever jitccl is installed, so they import nothing until they are turned on.
"""

import importlib
import importlib.metadata
import os
import sys

SWITCH = "JITCCL_PLUGIN"


def report(line: str) -> None:
    """The engines show only their own loggers' information."""
    print(f"jitccl: {line}", file=sys.stderr, flush=True)


def _is_on() -> bool:
    value = os.environ.get(SWITCH, "").strip().lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise ValueError(f"{SWITCH}: unknown value {value!r}. Valid values: on, off")
    return value in ("1", "true", "yes", "on")


def _install(package: str, name: str, release: str) -> None:
    """The plugins use the engines' inner parts, which change with every release."""
    if not _is_on():
        return
    found = importlib.metadata.version(package)
    if found.split(".")[:2] != release.split("."):
        report(f"{name} runs without jitccl, whose plugin is for release {release} and not {found}")
        return
    importlib.import_module(f"jitccl._{package}_plugin").install()


def for_vllm() -> None:
    _install("vllm", "vLLM", "0.36")


def for_sglang() -> None:
    _install("sglang", "SGLang", "1.0")

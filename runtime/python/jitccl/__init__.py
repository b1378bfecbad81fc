"""Multi-GPU communication kernels, generated at first call."""

from . import _core, _libraries
from .communicator import Chunk, Communicator
from .errors import ArgumentError, Error, ErrorCode

__all__ = ["ArgumentError", "Chunk", "Communicator", "Error", "ErrorCode"]
__version__: str = _core.version

_core.add_library_folders(_libraries.folders())

"""Multi-GPU communication kernels, generated at first call."""

from . import _core, _libraries, _registration
from .communicator import Communicator
from .custom import CustomKernel, Epilogue
from .errors import ArgumentError, Error, ErrorCode
from .gemm import Chunk
from .moe import Dispatched

__all__ = [
    "ArgumentError",
    "Chunk",
    "Communicator",
    "CustomKernel",
    "Dispatched",
    "Epilogue",
    "Error",
    "ErrorCode",
]
__version__: str = _core.version

_core.add_library_folders(_libraries.folders())
_registration.register_with_torch()

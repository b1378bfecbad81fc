"""What jitccl raises."""

from enum import IntEnum


class ErrorCode(IntEnum):
    """Why a call failed, as in error.hpp."""

    INVALID_ARGUMENT = 1
    UNSUPPORTED = 2
    NOT_FOUND = 3
    COMPILE_FAILED = 4
    CACHE_MISS = 5
    DEVICE = 6
    SYSTEM = 7
    TIMEOUT = 8
    MISMATCH = 9
    PEER_FAILED = 10
    ABORTED = 11


class Error(RuntimeError):
    code: ErrorCode = ErrorCode.SYSTEM
    rank: int | None = None
    """The rank that was late, gone or in disagreement."""


class ArgumentError(Error, ValueError):
    """A wrong device, dtype, shape, stride or option. Nothing was enqueued."""

    code = ErrorCode.INVALID_ARGUMENT


def from_core(message: bytes, code: int, rank: int) -> Error:
    kind = ArgumentError if code == ErrorCode.INVALID_ARGUMENT else Error
    error = kind(message.decode(errors="replace"))
    error.code = ErrorCode(code)
    error.rank = rank if rank >= 0 else None
    return error

"""Where wheels have put NVRTC, NCCL, NVSHMEM and ROCm."""

import sys
from pathlib import Path

_PLACES = (
    "nvidia/cu13/lib",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cublas/lib",
    "nvidia/nccl/lib",
    "nvidia/nvshmem/lib",
    "torch/lib",
)


def folders() -> list[str]:
    # Code is loaded from these, so the working folder is not among them.
    roots = [Path(root) for root in sys.path if Path(root).is_absolute()]
    return [str(root / place) for root in roots for place in _PLACES if (root / place).is_dir()]

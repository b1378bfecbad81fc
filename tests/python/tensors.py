"""What the tests with PyTorch share. Importing this skips a module that cannot run."""

import pytest

from ranks import IS_SIMULATED, SEES_NO_GPU, WORLD

torch = pytest.importorskip("torch")
needs_device = pytest.mark.skipif(
    not IS_SIMULATED and not torch.cuda.is_available(), reason=SEES_NO_GPU
)


def every(comm, *shape, dtype=torch.bfloat16):
    """Each rank's tensor of small whole numbers, so that sums are exact."""
    return [torch.randint(-2, 3, shape).to(comm.device, dtype) for _ in range(WORLD)]


def equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def own(comm, whole, dim=0):
    return whole.chunk(WORLD, dim)[comm.rank]

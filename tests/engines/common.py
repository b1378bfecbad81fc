"""What the checks of both engines share. They are started as SCRIPT CHECK STORE RANK."""

import collections
import contextlib
import sys
from unittest import mock

import torch

from jitccl._operators import Target

CHECK, STORE, RANK = sys.argv[1], sys.argv[2], int(sys.argv[3])


def every(*shape, dtype=torch.bfloat16):
    """Each rank's tensor of small whole numbers, and this rank's own copy."""
    tensors = [torch.randint(-2, 3, shape).to(dtype) for _ in range(2)]
    return tensors, tensors[RANK].clone()


def equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@contextlib.contextmanager
def launching(**expected):
    """The block must make exactly these calls of jitccl's core."""
    with mock.patch.object(Target, "enqueue", autospec=True, side_effect=Target.enqueue) as enqueue:
        yield
    made = collections.Counter(call.args[1] for call in enqueue.call_args_list)
    assert made == expected, made


def normed(total, weight, eps):
    wide = total.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(total.dtype)

"""Each kind of PyTorch tensor is read rightly, or refused by name."""

import re

import pytest

import jitccl
from ranks import on_processes
from tensors import equal, every, needs_device, torch

pytestmark = needs_device


def refused(words):
    return pytest.raises(jitccl.ArgumentError, match=re.escape(words))


def shrunk(x, size):
    view = x.repeat(2, 1)[len(x) :]
    view.untyped_storage().resize_(size)
    return view


def pending(x):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return AsyncCollectiveTensor(x.clone())


@on_processes
def test_a_tensor_with_no_memory_of_its_own_is_refused_in_every_role(comm):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

    x = every(comm, 8, 8)[0]
    mesh = DeviceMesh.from_group(torch.distributed.group.WORLD, x.device.type)
    kinds = [
        ("is a tensor of type DTensor", DTensor.from_local(x, mesh, [Replicate()])),
        ("is a tensor of type FakeTensor", torch._subclasses.FakeTensorMode().from_tensor(x)),
        ("reaches 256 bytes beyond its storage", shrunk(x, 0)),
        ("reaches 2 bytes beyond its storage", shrunk(x, 254)),
        ("is a meta tensor", x.to("meta")),
        ("is a zero tensor", torch._efficientzerotensor(9, 8, dtype=x.dtype, device=x.device)[1:]),
        ("has the layout torch.sparse_coo", x.to_sparse()),
        ("has the layout torch.sparse_csr", x.float().to_sparse_csr()),
        ("is a nested tensor", torch.nested.nested_tensor([x, x])),
        ("is a nested tensor", torch.nested.nested_tensor([x, x], layout=torch.jagged)),
    ]
    weight = x.clone().requires_grad_()
    calls = {
        "all_gather: input": comm.all_gather,
        "all_reduce: out": lambda it: comm.all_reduce(x, it),
        "gemm_all_reduce: bias": lambda it: comm.gemm_all_reduce(x, x, bias=it),
        "all_gather_gemm: bias": lambda it: comm.all_gather_gemm(x, weight, bias=it),
        "all_reduce_rmsnorm: residual": lambda it: comm.all_reduce_rmsnorm(x, x[0], residual=it),
        "register: tensor": comm.register,
    }
    for problem, tensor in kinds:
        for role, call in calls.items():
            with refused(f"{role} {problem}"):
                call(tensor)
    equal(comm.all_reduce(x), 2 * x)


@on_processes
def test_a_weight_that_is_freed_before_backward_is_refused(comm):
    x, w = every(comm, 8, 8)
    y = comm.all_gather_gemm(x.requires_grad_(), w)
    w.untyped_storage().resize_(0)
    with refused("weight reaches 128 bytes beyond its storage"):
        y.sum().backward()
    equal(comm.all_reduce(x.detach()), 2 * x)


@on_processes
def test_a_lazy_tensor_is_read_rightly_and_not_written(comm):
    x, y = every(comm, 8, 8)
    for lazy, value in ((torch._neg_view(x), -x), (pending(x), x), (pending(x)[1:], x[1:])):
        equal(comm.all_reduce(lazy), 2 * value)
        total = torch.empty_like(value)
        comm.all_reduce_rmsnorm(y[: len(value)], y[0], residual=lazy, residual_out=total)
        equal(total, 2 * y[: len(value)] + value)
    imaginary = torch.tensor([1 + 2j], device=comm.device).conj().imag
    assert comm.all_reduce(imaginary).item() == -4
    negated = torch.compile(lambda x: comm.all_reduce(x), fullgraph=True, backend="aot_eager")
    equal(negated(torch._neg_view(x)), -2 * x)
    with refused("out is a lazily negated"):
        comm.all_reduce(x, torch._neg_view(y))
    with refused("out is a tensor of type AsyncCollectiveTensor"):
        comm.all_reduce(x, pending(y))
    before = y.clone()
    equal(comm.all_reduce(x, y._lazy_clone()), 2 * x)
    equal(y, before)


@on_processes
def test_a_subclass_with_memory_of_its_own_is_read(comm):
    class Tagged(torch.Tensor):
        pass

    x = every(comm, 8)[0]
    for tensor in (x.as_subclass(Tagged), torch.nn.Parameter(x, requires_grad=False)):
        assert comm.all_reduce(tensor).tolist() == (2 * x).tolist()


@on_processes
def test_no_mode_of_autograd_loses_a_derivative(comm):
    forward_ad = torch.autograd.forward_ad
    x = torch.ones(4, device=comm.device)
    with forward_ad.dual_level():
        equal(comm.all_reduce(x), 2 * x)
        for primal in (x, x.clone().requires_grad_()):
            with refused("input is a dual tensor"):
                comm.all_reduce(forward_ad.make_dual(primal, x))
    for transformed in (
        torch.func.vmap(comm.all_reduce),
        torch.func.functionalize(comm.all_reduce),
        torch.func.grad(lambda x: comm.all_reduce(x).sum()),
        lambda x: torch.func.jvp(comm.all_reduce, (x,), (x,)),
    ):
        with refused("input is wrapped by a transform of torch.func"):
            transformed(x)
    with torch.inference_mode():
        total = comm.all_reduce(x.clone().requires_grad_())
    equal(comm.all_reduce(total), 4 * x)


@on_processes
def test_a_scale_needs_the_right_shape_as_well_as_the_right_count(comm):
    fp8 = torch.float8_e4m3fnuz if "gfx942" in comm.device_name else torch.float8_e4m3fn
    x, w = every(comm, 2, 8, 16)[0], every(comm, 32, 16)[0]

    def scale(*shape):
        count = torch.Size(shape).numel()
        return (2.0 ** (torch.arange(count, device=comm.device) % 3)).reshape(shape)

    def product(name="gemm", **scales):
        return getattr(comm, name)(x.to(fp8), w.to(fp8), **scales)

    for shape in ((16,), (16, 1), (2, 8), (2, 8, 1)):
        equal(product(input_scale=scale(*shape)), (x @ w.t() * scale(2, 8, 1)).bfloat16())
    for shape in ((32,), (32, 1), (1, 32)):
        equal(product(weight_scale=scale(*shape)), (x @ w.t() * scale(32)).bfloat16())
    equal(product(input_scale=scale(1, 1), weight_scale=scale()), x @ w.t())
    gathered = product("all_gather_gemm", input_scale=scale(4, 8, 1))
    equal(gathered, (x.repeat(2, 1, 1) @ w.t() * scale(4, 8, 1)).bfloat16())

    with refused("weight_scale has shape (2, 16), and needs (32,) or (32, 1) or (1, 32)"):
        product(weight_scale=scale(2, 16))
    for shape in ((1, 16), (8, 2), (4, 4)):
        with refused(f"input_scale has shape {shape}"):
            product(input_scale=scale(*shape))
        with refused(f"token_scales has shape {shape}"):
            comm.all_reduce_rmsnorm(x, w[0], fp8_out=x.to(fp8), token_scales=scale(*shape))


@on_processes
def test_an_empty_tensor_is_not_taken_for_one_that_is_not_given(comm):
    x, w = every(comm, 0, 16)[0], every(comm, 16, 16)[0]
    with refused("scale"):
        comm.gemm(x, w, input_scale=x.new_empty(0, dtype=torch.float32))
    assert comm.all_gather_gemm(x, w, gathered=torch.empty_like(x)).shape == (0, 16)

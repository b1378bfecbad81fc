"""The package with PyTorch, on the simulator or on a GPU, as JITCCL_DEVICE says."""

import os
import time
from datetime import timedelta
from functools import partial

import pytest

import jitccl
from ranks import IS_SIMULATED, OPTIONS, WORLD, needs_gpu, on_processes
from tensors import equal, every, needs_device, own, torch

dist = torch.distributed
F = torch.nn.functional
pytestmark = needs_device


@on_processes
def test_collectives_take_plain_and_registered_tensors(comm):
    xs = every(comm, 4, 24)
    registered = comm.empty(4, 24, dtype=torch.bfloat16).copy_(xs[comm.rank])
    assert str(registered.device) == comm.device
    for x in (xs[comm.rank], registered, comm.register(xs[comm.rank].clone())):
        equal(comm.all_reduce(x), sum(xs))
        equal(comm.all_gather(x, dim=1), torch.cat(xs, 1))
        equal(comm.reduce_scatter(x), own(comm, sum(xs)))
        equal(comm.all_to_all(x), torch.cat([own(comm, one) for one in xs]))
        equal(comm.broadcast(x, root=1), xs[1])
        equal(comm.send_recv(x, to=1 - comm.rank, source=1 - comm.rank), xs[1 - comm.rank])
    for dtype in (torch.bool, torch.float8_e4m3fn, torch.int64):
        got = comm.all_gather(xs[comm.rank].to(dtype))
        equal(got.view(torch.uint8), torch.cat(xs).to(dtype).view(torch.uint8))


@on_processes
def test_the_norm_and_the_gemms_match_pytorch(comm):
    xs, ws, (bias, _) = every(comm, 2, 3, 16), every(comm, 24, 16), every(comm, 24)
    x, w = xs[comm.rank], ws[comm.rank]
    products = [F.linear(*pair) for pair in zip(xs, ws, strict=True)]
    equal(comm.gemm(x, w.t().contiguous(), layout="kn"), products[comm.rank])
    equal(comm.all_gather_gemm(x, w, bias=bias), F.linear(torch.cat(xs), w, bias))
    equal(comm.gemm_reduce_scatter(x, w), own(comm, sum(products)))
    equal(comm.gemm_all_to_all(x, w), torch.cat([own(comm, one) for one in products]))
    equal(comm.gemm_all_reduce(x, w), sum(products))

    kinds = (torch.float8_e4m3fnuz, torch.float8_e4m3fn)
    foreign = kinds["gfx942" in comm.device_name]
    with pytest.raises(jitccl.ArgumentError, match="input has the wrong dtype"):
        comm.gemm(x.to(foreign), w.to(foreign))

    residual = xs[0].clone()
    normed = comm.all_reduce_rmsnorm(x, ws[0][0], residual=residual, residual_out=residual)
    equal(residual, sum(xs) + xs[0])
    expected = F.rms_norm(residual.float(), (16,), ws[0][0].float(), 1e-6)
    torch.testing.assert_close(normed, expected.bfloat16())


@on_processes
def test_overlaps_call_the_callers_gemm(comm):
    xs, ws = every(comm, 4, 16), every(comm, 32, 16)
    x, w = xs[comm.rank], ws[comm.rank]
    y = x.new_empty(8, 32)
    gathered = comm.overlap_all_gather_gemm(
        x, x.new_empty(8, 16), lambda chunk: torch.mm(chunk.tensor, w.t(), out=y[chunk.rows])
    )
    equal(gathered, torch.cat(xs))
    equal(y, gathered @ w.t())

    def multiply(chunk):
        torch.mm(x[chunk.rows], w[chunk.columns].t(), out=chunk.tensor)

    for schedule in ("ring", "pipeline"):
        got = comm.overlap_gemm_reduce_scatter(x.new_empty(2, 32), multiply, schedule=schedule)
        equal(got, own(comm, xs[0] @ ws[0].t() + xs[1] @ ws[1].t()))
    equal(comm.overlap_all_gather(x, x.new_empty(8, 16), y.zero_), gathered)
    equal(comm.overlap_reduce_scatter(x, x.new_empty(2, 16), y.zero_), own(comm, sum(xs)))
    assert not y.any()


def check_gradients(comm, parallel, serial, *shapes):
    """`serial` takes every rank's inputs and gives every rank's output."""
    inputs = [[one.requires_grad_() for one in every(comm, *shape)] for shape in shapes]
    outputs = serial(*inputs)
    seeds = every(comm, *outputs[0].shape)
    mine = [one[comm.rank] for one in inputs]
    expected = torch.autograd.grad(outputs, mine, seeds)
    got = parallel(*mine)
    equal(got, outputs[comm.rank])
    equal(torch.autograd.grad(got, mine, seeds[comm.rank]), expected)


def check_all_gradients(comm, wrap):
    def check(parallel, serial, *shapes):
        check_gradients(comm, wrap(parallel), serial, *shapes)

    check(lambda x: comm.all_reduce(x * 2), lambda xs: [sum(xs) * 2 for _ in xs], (4, 8))
    check(lambda x: comm.all_gather(x, dim=1), lambda xs: [torch.cat(xs, 1) for _ in xs], (4, 8))
    check(lambda x: comm.reduce_scatter(x, op="Mean"), lambda xs: (sum(xs) / 2).chunk(2), (4, 8))
    check(
        lambda x, w, b: comm.all_gather_gemm(x, w, bias=b),
        lambda xs, ws, bs: [F.linear(torch.cat(xs), w, b) for w, b in zip(ws, bs, strict=True)],
        *((2, 3, 16), (8, 16), (8,)),
    )
    check(
        lambda x, w: comm.gemm_reduce_scatter(x, w, layout="K_N", activation="identity"),
        lambda xs, ws: (xs[0] @ ws[0] + xs[1] @ ws[1]).chunk(2),
        *((4, 16), (16, 8)),
    )


def compiled(function):
    # On a CPU, Inductor takes seconds for each kernel, so test_compile.py has the graphs for it.
    backend = os.environ.get("COMPILE_BACKEND", "aot_eager" if IS_SIMULATED else "inductor")
    return torch.compile(function, fullgraph=True, backend=backend)


@on_processes
def test_gradients_are_those_of_the_unsharded_computation(comm):
    check_all_gradients(comm, lambda function: function)


@on_processes
def test_gradients_hold_under_compile(comm):
    check_all_gradients(comm, compiled)


@on_processes
def test_gradients_hold_under_checkpointing(comm):
    from torch.utils.checkpoint import checkpoint

    check_all_gradients(comm, lambda function: partial(checkpoint, function, use_reentrant=False))
    x, w, seed = (every(comm, 8, 8)[comm.rank].requires_grad_() for _ in range(3))

    def layer(x, w):
        return comm.gemm_reduce_scatter(comm.all_gather_gemm(x, w).relu(), w)

    expected = torch.autograd.grad(layer(x, w), (x, w), seed)
    for is_reentrant in (False, True):
        x.grad = w.grad = None
        checkpoint(layer, x, w, use_reentrant=is_reentrant).backward(seed)
        equal((x.grad, w.grad), expected)


@on_processes
def test_a_gradient_of_a_gradient_is_that_of_the_unsharded_computation(comm):
    x = torch.full((4,), comm.rank + 1.0, device=comm.device, requires_grad=True)
    # The ranks' losses add up to 2 (a + b)^2.
    (slope,) = torch.autograd.grad(comm.all_reduce(x).square().sum(), x, create_graph=True)
    equal(slope, torch.full_like(x, 12))
    equal(torch.autograd.grad(slope.sum(), x)[0], torch.full_like(x, 8))


@on_processes
def test_compile_keeps_calls_that_write_or_return_nothing(comm):
    xs, (w, _) = every(comm, 4, 16), every(comm, 8, 16)

    def step(x, total):
        comm.barrier()
        comm.all_reduce(x + 1, total)
        if comm.rank == 0:
            comm.send(x, 1)
        else:
            x = comm.recv(torch.empty_like(x), 0)
        comm.all_reduce(total, total)
        used_by_one = comm.all_reduce(x)
        if comm.rank == 0:
            total += used_by_one * 0
        return comm.gemm(comm.broadcast(x, root=1), w), comm.all_reduce_rmsnorm(x, w[0])

    total = comm.empty(4, 16, dtype=torch.bfloat16)
    with torch.inference_mode():
        product, _ = compiled(step)(xs[comm.rank], total)
    equal(total, 2 * (sum(xs) + 2))
    equal(product, xs[0] @ w.t())


@on_processes
def test_a_gradient_is_never_dropped_or_spoiled_silently(comm):
    x = torch.ones(4, 8, device=comm.device, requires_grad=True)
    with pytest.raises(jitccl.ArgumentError, match="requires a gradient"):
        comm.broadcast(x)
    with pytest.raises(jitccl.ArgumentError, match="max has no gradient"):
        comm.all_reduce(x, op="Maximum")
    with pytest.raises(jitccl.ArgumentError, match="requires a gradient"):
        comm.overlap_all_gather(x, x.new_empty(8, 8), print)
    with pytest.raises(jitccl.ArgumentError, match="second order"):
        torch.autograd.grad(
            comm.all_gather_gemm(x.half(), x.half().repeat(2, 1)).sum(), x, create_graph=True
        )
    y = x.exp()
    with torch.no_grad():
        comm.all_reduce(y, y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_processes
def test_the_deadline_is_that_of_the_process_group(comm):
    group = dist.new_group(timeout=timedelta(seconds=2))
    with jitccl.Communicator.from_process_group(group, workspace_bytes=4 << 20) as hasty:
        x = torch.ones(8, device=comm.device)
        hasty.all_reduce(x)
        with pytest.raises(jitccl.Error, match="waited 2 s for rank 1"):
            if comm.rank == 0:
                hasty.all_reduce(x)
                hasty.synchronize()
            while True:
                hasty.check()
                time.sleep(0.01)


@on_processes
def test_the_vllm_adapter_reduces_or_declines(comm):
    from jitccl.vllm import CustomAllreduce

    xs = every(comm, 4, 8)
    with torch.inference_mode():
        adapter = CustomAllreduce(group=dist.group.WORLD, device=comm.device, max_size=1024)
    assert not adapter.disabled
    with adapter.capture():
        equal(adapter.custom_all_reduce(xs[comm.rank]), sum(xs))
    for declined in (xs[0].t(), xs[0].long(), xs[0].repeat(16, 1)):
        assert not adapter.should_custom_ar(declined)
        assert adapter.custom_all_reduce(declined) is None
    adapter.close()
    assert adapter.disabled
    assert adapter.custom_all_reduce(xs[0]) is None
    usual = CustomAllreduce(dist.group.WORLD, comm.device)
    large = torch.empty(2 << 20, device=comm.device)
    assert usual.should_custom_ar(large[1:]) and not usual.should_custom_ar(large)
    usual.close()
    alone = [dist.new_group([rank]) for rank in range(WORLD)][comm.rank]
    assert CustomAllreduce(alone, comm.device, symm_mem_enabled=True).disabled


@needs_gpu
@on_processes
def test_a_graph_replays_on_the_current_stream_with_expandable_segments(comm):
    x = torch.empty(1 << 20, device=comm.device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = comm.all_gather(comm.all_reduce(x + 1, op="min"))
    for _ in range(2):
        xs = every(comm, 1 << 20, dtype=torch.float32)
        x.copy_(xs[comm.rank])
        graph.replay()
        equal(y, (torch.minimum(*xs) + 1).repeat(2))
    assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())
    with pytest.raises(jitccl.ArgumentError, match="wrong device: it is on the CPU"):
        comm.all_reduce(torch.ones(4))


@needs_gpu
@on_processes
def test_after_a_timeout_every_replay_gives_nan_and_close_raises(comm):
    hasty = jitccl.Communicator.from_process_group(workspace_bytes=4 << 20, timeout=1)
    x = torch.ones(8192, device=comm.device)
    hasty.all_reduce(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = hasty.all_reduce(x)
    if comm.rank == 1:
        dist.barrier()
    for _ in range(3):
        y.zero_()
        graph.replay()
        assert y.isnan().all()
    if comm.rank == 0:
        dist.barrier()
    with pytest.raises(jitccl.Error, match="waited 1 s for rank 1"):
        hasty.close()


@needs_gpu
@on_processes
def test_compile_captures_graphs_when_asked(comm):
    step = torch.compile(
        lambda x: comm.all_reduce(x + 1) * 2, fullgraph=True, mode="reduce-overhead"
    )
    for _ in range(4):
        xs = every(comm, 64)
        equal(step(xs[comm.rank]), 2 * (sum(xs) + 2))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@needs_gpu
@on_processes
def test_an_nccl_group_is_joined(comm):
    group = dist.new_group(backend="nccl")
    with jitccl.Communicator.from_process_group(group, **OPTIONS) as other:
        assert other.node_size == WORLD
        assert other.all_reduce(torch.ones(1, device=comm.device)).item() == WORLD
    dist.destroy_process_group(group)

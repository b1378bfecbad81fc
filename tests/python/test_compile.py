"""Compiled and traced programs make the calls that eager ones make, in the same order."""

import tempfile
from functools import partial
from unittest import mock

import pytest

import jitccl
from ranks import IS_SIMULATED, OPTIONS, needs_gpu, on_processes
from tensors import equal, needs_device, torch

pytestmark = needs_device


def alone():
    return jitccl.Communicator.join(jitccl.Communicator.unique_group(), 0, 1, **OPTIONS)


def compiled(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options)


def quick_inductor():
    """On a CPU, trying each instruction set and precompiling a header take most of a minute."""
    return torch._inductor.config.patch(
        {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}
        if IS_SIMULATED
        else {}
    )


def leaves(comm, *counts):
    return [
        torch.full((count,), count + comm.rank + 0.0, device=comm.device, requires_grad=True)
        for count in counts
    ]


def train(step, inputs):
    """Returns the name and count of each call, the result, and the gradients.

    The core makes a plain all-reduce by itself, unseen, unless its input is given by keyword.
    """
    from jitccl._operators import Target

    with mock.patch.object(Target, "enqueue", autospec=True, side_effect=Target.enqueue) as spy:
        result = step(*inputs)
        gradients = torch.autograd.grad(result.sum(), inputs, materialize_grads=True)
    calls = [call.args for call in spy.call_args_list]
    return [(call[1], [it.numel() for it in call[2:3]]) for call in calls], result, gradients


def check_like_eager(step, compiled_step, inputs, calls):
    expected = train(step, inputs)
    assert len(expected[0]) == calls
    got = train(compiled_step, inputs)
    assert got[0] == expected[0]
    equal(got[1:], expected[1:])


def tangled(comm, other, a, b, c, d):
    """Its ranks use their results in different orders, or not at all, forward and backward."""
    unused = comm.all_reduce(a), comm.all_reduce(a)
    comm.barrier()
    parts = [comm.all_gather(b.round() if comm.rank == 0 else b), other.all_reduce(c)]
    largest = comm.all_reduce(input=a.detach(), op="max")
    parts += [comm.reduce_scatter(d), largest, unused[comm.rank].detach()]
    return torch.cat(parts[:: 1 if comm.rank == 0 else -1])


def check_tangled(comm, backend):
    with alone() as other:
        step = partial(tangled, comm, other)
        check_like_eager(step, compiled(step, backend), leaves(comm, 2, 4, 6, 16), calls=10)


@on_processes
def test_aot_eager_neither_drops_nor_moves_a_call(comm):
    check_tangled(comm, "aot_eager")


@on_processes
def test_inductor_neither_drops_nor_moves_a_call(comm):
    with quick_inductor():
        check_tangled(comm, "inductor")


@on_processes
def test_no_call_is_repeated_to_save_memory(comm):
    from torch.utils.checkpoint import checkpoint

    def step(x, y):
        total, largest = comm.all_gather(x), comm.all_reduce(input=y.detach(), op="max")
        mixed = (total.outer(y) @ y.outer(y)).sum(0)
        return (total * total * largest if comm.rank == 0 else total + largest) * mixed

    # This back end has Inductor's partitioner, and compiles no kernels.
    backend, inputs = "aot_eager_decomp_partition", leaves(comm, 4, 8)
    with torch._functorch.config.patch(activation_memory_budget=0.01):
        check_like_eager(step, compiled(step, backend), inputs, calls=3)
    checkpointed = compiled(lambda *xs: checkpoint(step, *xs, use_reentrant=False), backend)
    check_like_eager(step, checkpointed, inputs, calls=3)


@on_processes
def test_gradients_pass_through_several_graphs(comm):
    layer = compiled(lambda x: comm.all_reduce(x) * x)
    check_like_eager(
        lambda x: comm.all_reduce(y := comm.all_reduce(x) * x) * y,
        lambda x: layer(layer(x)),
        leaves(comm, 4),
        calls=4,
    )


def gather_and_sum(comm, x):
    return comm.all_gather(x), comm.all_reduce(x.detach())


def check_gather_and_sum(step, comm):
    x = torch.ones(4, device=comm.device, requires_grad=True)
    gathered, total = step(comm, x)
    equal(gathered, x.repeat(comm.world_size))
    equal(total, x * comm.world_size)
    equal(torch.autograd.grad(gathered.sum(), x)[0], total)


@on_processes
def test_a_new_communicator_needs_no_new_graph(comm):
    step = compiled(gather_and_sum, dynamic=False)
    for turn in range(3):
        stance = torch.compiler.set_stance("fail_on_recompile" if turn else "default")
        with jitccl.Communicator.from_process_group(**OPTIONS) as new, stance:
            check_gather_and_sum(step, new)
    with alone() as smaller:
        check_gather_and_sum(step, smaller)


@on_processes
def test_the_cache_on_disk_serves_a_new_communicator_of_the_same_size_only(comm):
    from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir

    counters = torch._dynamo.utils.counters
    hits = []
    with (
        tempfile.TemporaryDirectory() as folder,
        temporary_cache_dir(folder),
        quick_inductor(),
        alone() as first,
        alone() as second,
    ):
        for each in (first, comm, second):
            counters.clear()
            check_gather_and_sum(compiled(gather_and_sum, "inductor"), each)
            hits.append(counters["inductor"]["fxgraph_cache_hit"] > 0)
    assert hits == [False, False, True]


@needs_gpu
@on_processes
def test_captured_graphs_keep_their_calls_and_follow_the_communicator(comm):
    torch._dynamo.utils.counters.clear()
    step = compiled(tangled, "inductor", mode="reduce-overhead")
    inputs = leaves(comm, 2, 4, 6, 16)
    for _ in range(2):
        with jitccl.Communicator.from_process_group(**OPTIONS) as new, alone() as other:
            expected = train(partial(tangled, new, other), inputs)[1:]
            for _ in range(4):
                torch.compiler.cudagraph_mark_step_begin()
                result = step(new, other, *inputs)
                gradients = torch.autograd.grad(result.sum(), inputs, materialize_grads=True)
                equal((result, gradients), expected)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@on_processes
def test_a_call_that_raises_in_compiled_code_counts_once(comm):
    x, freed = torch.ones(4, device=comm.device), torch.ones(4, device=comm.device)
    step = compiled(lambda x: comm.all_reduce(x))
    equal(step(x), 2 * x)
    freed.untyped_storage().resize_(0)
    wrong_calls = [
        (jitccl.ArgumentError, lambda: step(freed)),
        (TypeError, lambda: compiled(lambda: comm.all_reduce(x + 1, opp=1), fullgraph=False)()),
        (ValueError, lambda: compiled(lambda: comm.broadcast(*leaves(comm, 4)), fullgraph=False)()),
    ]
    for kind, call in wrong_calls:
        with pytest.raises(kind if comm.rank == 0 else jitccl.ArgumentError):
            call() if comm.rank == 0 else comm.broadcast(x, root=9)
        equal(comm.all_reduce(x), 2 * x)
    with pytest.raises(RuntimeError, match="a tensor requires a gradient, but this call has none"):
        compiled(lambda x: comm.broadcast(x))(*leaves(comm, 4))


@on_processes
def test_compile_makes_the_calls_that_it_cannot_trace_between_its_graphs(comm):
    x = torch.ones(4, device=comm.device)

    def step():
        return comm.overlap_all_gather(comm.register(x + 1), x.new_empty(8), list) + 1

    equal(compiled(step, fullgraph=False)(), 3 * x.repeat(2))


@on_processes
def test_a_tracer_records_a_call_or_refuses_it(comm):
    from torch.fx.experimental.proxy_tensor import make_fx

    forward_ad = torch.autograd.forward_ad

    class Step(torch.nn.Module):
        def forward(self, x):
            sums = comm.all_reduce(x), comm.all_reduce(x * 100)
            return sums[comm.rank]

    x = torch.ones(4, device=comm.device)
    expected = x * (6, 600)[comm.rank]
    exported = torch.export.export(Step(), (x,))
    for traced in (
        make_fx(Step())(x),
        make_fx(Step(), pre_dispatch=True)(x),
        exported.module(),
        torch.export.export(Step(), (x,), strict=True).module(),
    ):
        equal(traced(x * 3), expected)
    with pytest.raises(RuntimeError, match="is mutated"):
        exported.run_decompositions()
    with torch._subclasses.FakeTensorMode() as mode:
        assert comm.all_gather(mode.from_tensor(x)).shape == (8,)

    def derivative(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(comm.all_reduce(forward_ad.make_dual(x, x))).tangent

    for words, trace in {
        "torch.jit.trace": lambda: torch.jit.trace(Step(), x),
        "symbolic_trace": lambda: torch.fx.symbolic_trace(Step()),
        "only fake tensors": lambda: make_fx(Step(), tracing_mode="fake")(x),
        "callback": lambda: make_fx(lambda x: comm.overlap_all_gather(x, x.repeat(2), list))(x),
    }.items():
        with pytest.raises(jitccl.ArgumentError, match=words):
            trace()
    with pytest.raises(RuntimeError, match="forward-mode derivative"):
        compiled(derivative)(x)
    with pytest.raises(jitccl.ArgumentError, match=r"transform of torch\.func"):
        compiled(torch.func.grad(lambda x: comm.all_reduce(x).sum()), fullgraph=False)(x)
    equal(comm.all_reduce(x), 2 * x)

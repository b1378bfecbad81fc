"""Batches, parts of any size, roots, splits, and the rarer dtypes."""

import pytest

import jitccl
from ranks import WORLD, on_processes
from tensors import equal, every, needs_device, torch

pytestmark = needs_device


def uneven_calls(comm, own):
    rank, sizes = comm.rank, [3, 1]
    return [
        comm.all_gather_v(own[: sizes[rank]], sizes=sizes),
        comm.reduce_scatter_v(own, sizes=sizes),
        comm.all_to_all_v(own, input_sizes=sizes, out_sizes=[sizes[rank]] * WORLD),
        comm.reduce(own, root=1),
        comm.gather(own, root=1),
        comm.scatter(own, own.new_empty(2, 3), root=1),
    ]


@on_processes
def test_parts_of_any_size_and_roots_work_eagerly_and_compiled(comm):
    inputs, rank = every(comm, 4, 3), comm.rank
    expected = [
        torch.cat([inputs[0][:3], inputs[1][:1]]),
        sum(inputs).split([3, 1])[rank],
        torch.cat([input.split([3, 1])[rank] for input in inputs]),
        sum(inputs) if rank == 1 else None,
        torch.cat(inputs) if rank == 1 else None,
        inputs[1].chunk(2)[rank],
    ]
    equal(uneven_calls(comm, inputs[rank]), expected)
    compiled = torch.compile(uneven_calls, fullgraph=True, backend="aot_eager")
    equal(compiled(comm, inputs[rank]), expected)


@on_processes
def test_wrong_sizes_are_refused_and_the_ranks_stay_in_step(comm):
    own = every(comm, 4, 3)[comm.rank]
    for sizes, problem in [
        ([4], "each of the 2 ranks"),
        ([3, 2], "add up to 5"),
        ([5, -1], "no part can have 5"),
    ]:
        with pytest.raises(jitccl.ArgumentError, match=problem):
            comm.reduce_scatter_v(own, sizes=sizes)
    with pytest.raises(jitccl.ArgumentError, match=r"input has shape \(4, 3\), and needs \(2, 3\)"):
        comm.all_gather_v(own, sizes=[2, 2])
    with pytest.raises(jitccl.ArgumentError, match="not contiguous"):
        comm.send_recv_batch([(own.t(), 1 - comm.rank)], [(own.clone(), 1 - comm.rank)])
    comm.send_recv_batch([(own[:1], 1 - comm.rank)], [(own[1:2], 1 - comm.rank)])
    equal(comm.all_gather(own[:1]).flip(0), comm.all_gather(own[1:2]))


@on_processes
def test_moves_take_any_dtype_and_reductions_refuse_what_they_do_not_know(comm):
    inputs = [torch.randn(2, 4, dtype=torch.complex128).to(comm.device) for _ in range(WORLD)]
    own = inputs[comm.rank]
    equal(comm.all_gather(own.conj(), dim=-1), torch.cat(inputs, -1).conj())
    equal(comm.all_to_all(own, dim=1), torch.cat([it.chunk(2, 1)[comm.rank] for it in inputs], 1))
    equal(comm.broadcast(own, root=1), inputs[1])
    equal(comm.all_gather_v(own[: comm.rank], sizes=[0, 1]), inputs[1][:1])
    with pytest.raises(jitccl.ArgumentError, match="cannot compute with"):
        comm.all_reduce(own)
    with pytest.raises(jitccl.ArgumentError, match="needs the dtype of input"):
        comm.broadcast(own, own.to(torch.complex64))


@on_processes
def test_booleans_stay_booleans_and_a_sum_may_have_a_factor(comm):
    truth = torch.tensor([True, comm.rank == 0, False], device=comm.device)
    assert comm.all_reduce(truth).view(torch.uint8).tolist() == [1, 1, 0]
    inputs = every(comm, 6)
    equal(comm.all_reduce(inputs[comm.rank], op="premul_sum", factor=0.25), sum(inputs) / 4)
    with pytest.raises(jitccl.ArgumentError, match="product has no gradient"):
        comm.all_reduce(inputs[0].requires_grad_(), op="prod")


@on_processes
def test_a_split_gives_new_ranks_or_none(comm):
    with comm.split(0, -comm.rank) as reversed_ranks:
        assert (reversed_ranks.rank, reversed_ranks.device) == (1 - comm.rank, comm.device)
        own = torch.tensor([comm.rank], device=comm.device)
        assert reversed_ranks.all_gather(own).tolist() == [1, 0]
    unused = comm.split(None if comm.rank == 0 else 3)
    assert unused is None if comm.rank == 0 else unused.world_size == 1
    with pytest.raises(jitccl.Error if comm.rank == 0 else TypeError):
        comm.split("red" if comm.rank == 1 else 0)

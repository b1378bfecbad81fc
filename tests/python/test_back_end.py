"""The calls of torch.distributed, on the back end."""

import gc
import tempfile
import weakref
from unittest import mock

import pytest

import jitccl
from ranks import BACK_END_WORLD as WORLD
from ranks import IS_SIMULATED, needs_gpu, on_back_end
from tensors import equal, needs_device, torch

pytestmark = needs_device
dist = torch.distributed


def every(device, *shape, dtype=torch.float32):
    """Each rank's tensor of small whole numbers, and this rank's own copy."""
    tensors = [torch.randint(-3, 4, shape).to(device, dtype) for _ in range(WORLD)]
    return tensors, tensors[dist.get_rank()].clone()


def strided(tensor):
    """The same values, in memory that is not contiguous."""
    return torch.stack([tensor, tensor], -1)[..., 0]


@on_back_end
def test_reductions_of_every_kind(device):
    op = dist.ReduceOp
    for dtype, kind, expect in [
        (torch.float32, op.SUM, lambda all: all.sum(0)),
        (torch.float32, op.AVG, lambda all: all.mean(0)),
        (torch.int64, op.MIN, lambda all: all.amin(0)),
        (torch.float64, op.PRODUCT, lambda all: all.prod(0)),
        (torch.int16, op.BXOR, lambda all: all[0] ^ all[1] ^ all[2] ^ all[3]),
        (torch.bool, op.SUM, lambda all: all.any(0)),
        (torch.complex64, op.SUM, lambda all: all.sum(0)),
        (torch.float8_e4m3fn, op.SUM, lambda all: all.float().sum(0).to(all.dtype)),
        (torch.float32, dist._make_nccl_premul_sum(0.5), lambda all: all.sum(0) / 2),
    ]:
        inputs, own = every(device, 5, 7, dtype=dtype)
        dist.all_reduce(own, kind)
        equal(own.view(torch.uint8), expect(torch.stack(inputs)).view(torch.uint8))


@on_back_end
def test_complex_tensors_are_summed_where_pytorch_passes_them_on_as_they_are(device):
    rank = dist.get_rank()
    parts, _ = every(device, WORLD + 1, 3, 2)
    inputs = [torch.view_as_complex(it) for it in parts]
    own, total = inputs[rank], sum(inputs)
    dist.group.WORLD.allreduce(it := own.clone()).wait()
    equal(it, total)
    dist.reduce(it := strided(own), 2, dist.ReduceOp.AVG)
    equal(it, total / WORLD if rank == 2 else own)
    dist.reduce_scatter_tensor(it := torch.zeros_like(own[:1]), own[:WORLD])
    equal(it[0], total[rank])
    uneven = list(own.tensor_split(WORLD))
    dist.reduce_scatter(it := torch.zeros_like(uneven[rank]), uneven)
    equal(it, total.tensor_split(WORLD)[rank])
    with pytest.raises(jitccl.ArgumentError, match="no reduction product"):
        dist.reduce(own, 0, dist.ReduceOp.PRODUCT)


@on_back_end
def test_every_collective_takes_tensors_with_any_strides(device):
    rank = dist.get_rank()
    for layout in (torch.clone, strided):
        inputs, own = every(device, WORLD, 3)
        total = sum(inputs)

        def fresh(*shape, layout=layout):
            return layout(torch.zeros(shape, device=device))

        dist.all_reduce(it := layout(own))
        equal(it, total)
        dist.reduce(it := layout(own), 2)
        equal(it, total if rank == 2 else own)
        dist.broadcast(it := layout(own), 1)
        equal(it, inputs[1])
        dist.all_gather(parts := [fresh(WORLD, 3) for _ in inputs], layout(own))
        equal(parts, inputs)
        dist.all_gather_into_tensor(it := fresh(WORLD, WORLD, 3), layout(own))
        equal(it, torch.stack(inputs))
        dist.reduce_scatter(it := fresh(3), list(layout(own)))
        equal(it, total[rank])
        dist.reduce_scatter_tensor(it := fresh(1, 3), layout(own))
        equal(it[0], total[rank])
        dist.all_to_all_single(it := fresh(WORLD, 3), layout(own))
        equal(it, torch.stack(inputs)[:, rank])
        dist.all_to_all(parts := list(fresh(WORLD, 3)), list(layout(own)))
        equal(parts, [input[rank] for input in inputs])
        parts = [fresh(WORLD, 3) for _ in inputs]
        dist.gather(layout(own), parts if rank == 3 else None, 3)
        assert rank != 3 or all(map(torch.equal, parts, inputs))
        dist.scatter(it := fresh(3), list(layout(own)) if rank == 0 else None, 0)
        equal(it, inputs[0][rank])


@on_back_end
def test_parts_may_differ_in_size(device):
    rank = dist.get_rank()
    inputs, own = every(device, 6, 2)
    sizes = [1, 0, 3, 2]
    parts = [own.new_zeros(size, 2) for size in sizes]
    dist.all_gather(parts, own[: sizes[rank]])
    equal(parts, [input[:size] for input, size in zip(inputs, sizes, strict=True)])
    dist.reduce_scatter(parts[rank], list(own.split(sizes)))
    equal(parts[rank], sum(inputs).split(sizes)[rank])
    out = own.new_zeros(sizes[rank] * WORLD, 2)
    dist.all_to_all_single(out, own, [sizes[rank]] * WORLD, sizes)
    equal(out, torch.cat([input.split(sizes)[rank] for input in inputs]))


@on_back_end
def test_objects_travel_and_parameters_keep_their_version(device):
    dist.all_gather_object(objects := [None] * WORLD, "x" * dist.get_rank())
    assert objects == ["x" * rank for rank in range(WORLD)]
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = (weight * weight).sum()
    dist.broadcast(weight, 0)
    loss.backward()
    equal(weight.grad, torch.full_like(weight, 2))
    dist.group.WORLD.allreduce(weight.grad, op=dist.ReduceOp.SUM).wait()
    equal(weight.grad, torch.full_like(weight, 2 * WORLD))


@on_back_end
def test_an_asynchronous_call_returns_before_its_peers_come_and_keeps_its_tensors(device):
    rank = dist.get_rank()
    inputs, own = every(device, 9)
    out = own.new_zeros(WORLD * 9)
    dist.all_gather_into_tensor(out, own)
    out.zero_()
    store = dist.distributed_c10d._get_default_store()
    if rank != 0:
        store.wait(["rank 0 has returned"])
    memory = weakref.ref(own.untyped_storage())
    work = dist.all_gather_into_tensor(out, own, async_op=True)
    del own
    gc.collect()
    if rank == 0:
        assert not work.is_completed() and memory() is not None
        store.set("rank 0 has returned", "")
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    work.wait()
    equal(out, torch.cat(inputs))
    equal(doubled.wait(), out * 2)


@on_back_end
def test_all_ranks_may_send_before_they_receive(device):
    rank = dist.get_rank()
    after, before = (rank + 1) % WORLD, (rank - 1) % WORLD
    inputs, own = every(device, 60_000)
    first, second = torch.zeros_like(own), strided(own.new_zeros(5))
    batch = [
        dist.P2POp(dist.isend, own, after),
        dist.P2POp(dist.isend, own[:5], before),
        dist.P2POp(dist.irecv, first, before),
        dist.P2POp(dist.irecv, second, after),
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    equal([first, second], [inputs[before], inputs[after][:5]])

    twice = [
        *batch[1:2],
        dist.P2POp(dist.isend, own[:5], after),
        batch[3],
        dist.P2POp(dist.irecv, second, before),
    ]
    dist.batch_isend_irecv(twice).pop().wait()
    equal(second, inputs[before][:5])

    second.zero_()
    for work in [dist.isend(own[:5], after), dist.irecv(second, before)]:
        work.wait()
    equal(second, inputs[before][:5])


@on_back_end
def test_a_group_is_set_up_at_its_first_use_and_a_send_needs_only_two_ranks(device):
    rank = dist.get_rank()
    inputs, own = every(device, 4)
    group = dist.new_group([0, 2, 3])
    if rank == 1:
        return
    if rank != 0:
        dist.send(own, 3, group) if rank == 2 else dist.recv(own, 2, group)
    assert group.routes.lane_in_use() is None
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(own, group=group)
    assert "jitccl:all_reduce" in [event.name for event in profile.events()]
    equal(own, inputs[0] + 2 * inputs[2])
    dist.destroy_process_group(group)


@on_back_end
def test_functional_collectives_work_eagerly_and_compiled(device):
    import torch.distributed._functional_collectives as functional

    def shuffle(x):
        world = dist.group.WORLD
        gathered = functional.all_gather_tensor(x, 0, world)
        part = functional.reduce_scatter_tensor(gathered, "sum", 0, world)
        moved = functional.all_to_all_single(part, None, None, world)
        return functional.all_reduce(moved, "sum", world) + 1

    inputs, own = every(device, WORLD)
    expected = torch.stack(inputs).sum(1) * WORLD + 1
    equal(shuffle(own), expected)
    backend = "aot_eager" if IS_SIMULATED else "inductor"
    equal(torch.compile(shuffle, fullgraph=True, backend=backend)(own), expected)


@on_back_end
def test_the_operators_that_inductor_emits_reach_jitccl_and_spare_other_groups(device):
    ops, rank = torch.ops._c10d_functional, dist.get_rank()
    inputs, own = every(device, WORLD)
    gloo = dist.new_group(backend="gloo")
    for group, place in [(dist.group.WORLD, device), (gloo, "cpu")]:
        out = torch.zeros(WORLD * WORLD, device=place)
        ops.all_gather_into_tensor_out(own.to(place), WORLD, group.group_name, out=out)
        equal(ops.wait_tensor(out), torch.cat(inputs).to(place))
    name = dist.group.WORLD.group_name
    out = ops.reduce_scatter_tensor_out(own, "sum", WORLD, name, out=own.new_zeros(1))
    equal(ops.wait_tensor(out)[0], sum(inputs)[rank])
    equal(ops.wait_tensor(ops.broadcast(own, 1, name)), inputs[1])
    if hasattr(ops, "batch_p2p_ops"):
        peers = [(rank + 1) % WORLD, (rank - 1) % WORLD]
        sent, got = ops.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], [own, own * 0], name)
        equal([ops.wait_tensor(got), ops.wait_tensor(sent)], [inputs[peers[1]], own[:0]])


@on_back_end
def test_a_call_that_has_been_waited_for_lets_go_of_its_tensors(device):
    tensor = torch.ones(3, device=device)
    memory = weakref.ref(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True).wait()
    del tensor
    assert memory() is None


@on_back_end
def test_a_checkpoint_of_shards_is_saved_and_loaded(device):
    from torch.distributed import checkpoint
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = dist.init_device_mesh(device.type, (WORLD,))
    whole = every(device, 6, 8)[0][0]
    with tempfile.TemporaryDirectory() as own_folder:
        dist.broadcast_object_list(folder := [own_folder])
        checkpoint.save(
            {"weight": distribute_tensor(whole, mesh, [Shard(0)])}, checkpoint_id=folder[0]
        )
        state = {"weight": distribute_tensor(whole * 0, mesh, [Shard(1)])}
        checkpoint.load(state, checkpoint_id=folder[0])
        equal(state["weight"].full_tensor(), whole)


@on_back_end
def test_coalesced_calls_and_a_communicator_of_the_group(device):
    inputs, own = every(device, 2, 3)
    with dist._coalescing_manager(device=device, async_ops=True) as manager:
        for row in own:
            dist.all_reduce(row)
    manager.wait()
    equal(own, sum(inputs))
    with jitccl.Communicator.from_process_group() as comm:
        equal(comm.all_reduce(own), sum(inputs) * WORLD)


@on_back_end
def test_a_bad_call_raises_and_the_group_goes_on(device):
    own = torch.ones(WORLD + 1, device=device)
    with pytest.raises(jitccl.ArgumentError, match="cannot share 5 rows"):
        dist.all_to_all_single(own.clone(), own)
    with pytest.raises(jitccl.ArgumentError, match="does not take bit_or"):
        dist.all_reduce(own, dist.ReduceOp.BOR)
    with pytest.raises(jitccl.ArgumentError, match="needs the rank that sends"):
        dist.recv(own)
    dist.all_reduce(own)
    equal(own, torch.full_like(own, WORLD))


@needs_gpu
@on_back_end
def test_calls_replay_in_a_graph_and_cpu_tensors_go_to_gloo(device):
    inputs, own = every(device, 64)
    dist.all_reduce(result := own.clone())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result.copy_(own)
        dist.all_reduce(result)
        dist.all_reduce(result, async_op=True).wait()
    own.mul_(2)
    graph.replay()
    equal(result, sum(inputs) * 2 * WORLD)
    dist.all_reduce(on_cpu := own.cpu())
    equal(on_cpu, sum(inputs).cpu() * 2)


@on_back_end
def test_split_group(device):
    world = dist.group.WORLD
    world.bound_device_id = torch.device(device.type, device.index or 0)  # As `device_id=` does.
    # Before release 2.14, PyTorch splits only where it sees an accelerator.
    accelerator = {"is_available": lambda: True, "current_accelerator": lambda: device}
    with mock.patch.multiple(torch.accelerator, **accelerator):
        group = dist.split_group(split_ranks=[[0, 1], [2, 3]])
    world.bound_device_id = None
    inputs, own = every(device, 3)
    dist.all_reduce(own, group=group)
    equal(own, sum(inputs[:2] if dist.get_rank() < 2 else inputs[2:]))

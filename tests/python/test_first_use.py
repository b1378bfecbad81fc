"""A call's first use of a kernel, while a message waits for a peer that answers it afterwards."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from fractions import Fraction
from functools import partial

import pytest

from jitccl import _first_use
from ranks import BACK_END_WORLD as WORLD
from ranks import on_back_end
from tensors import equal, needs_device, torch

pytestmark = needs_device
dist = torch.distributed
OP = dist.ReduceOp


@contextlib.contextmanager
def pending_message(device, kind):
    """Rank 1 answers rank 0 only afterwards. Meanwhile PyTorch's own kernels cannot load either."""
    rank, pair = dist.get_rank(), dist.new_group([0, 1])
    data = torch.arange(300_000)
    mine = (data if rank == (kind != "isend") else data * 0).to(device)

    def start():
        call = dist.isend if rank == (kind != "isend") else dist.irecv
        if kind == "batch":
            return dist.batch_isend_irecv([dist.P2POp(call, mine, 1 - rank, pair)])[0]
        return call(mine, 1 - rank, pair)

    if rank < 2:
        before = mine.clone()
        start().wait()  # A first message would wait on the host.
        mine.copy_(before)
    work = start() if rank == 0 else None
    yield
    assert rank != 0 or not work.is_completed()
    dist.barrier()
    if rank < 2:
        (work or start()).wait()
        equal(mine.cpu(), data)
        dist.destroy_process_group(pair)


@on_back_end
def test_a_pending_irecv_holds_up_no_collective(device):
    rank = dist.get_rank()
    inputs = [torch.randint(-9, 9, (WORLD, 3), dtype=torch.int8) for _ in range(WORLD)]
    total, stack = sum(inputs), torch.stack(inputs)

    def own():
        return inputs[rank].to(device, copy=True)

    def fresh(*shape):
        return torch.zeros(shape, dtype=torch.int8).to(device)

    group = dist.new_group()
    with pending_message(device, "irecv"):
        dist.all_reduce(it := own(), group=group)
        equal(it.cpu(), total)
        dist.all_reduce(it := own(), group=group, async_op=True).wait()
        equal(it.cpu(), total)
        dist.reduce(it := own(), 2, group=group)
        equal(it.cpu(), total if rank == 2 else inputs[rank])
        dist.broadcast(it := own(), 1, group)
        equal(it.cpu(), inputs[1])
        dist.all_gather_into_tensor(it := fresh(WORLD, WORLD, 3), own(), group)
        equal(it.cpu(), stack)
        dist.reduce_scatter(it := fresh(3), list(own()), group=group)
        equal(it.cpu(), total[rank])
        sizes = [1, 0, 3, 0]
        dist.reduce_scatter(it := fresh(sizes[rank], 3), list(own().split(sizes)), group=group)
        equal(it.cpu(), total.split(sizes)[rank])
        dist.all_to_all_single(it := fresh(WORLD, 3), own(), group=group)
        equal(it.cpu(), stack[:, rank])
        dist.all_to_all_single(it := own(), it, group=group)
        equal(it.cpu(), stack[:, rank])
        dist.scatter(it := fresh(3), list(own()) if rank == 0 else None, 0, group)
        equal(it.cpu(), inputs[0][rank])
        dist.all_reduce(fresh(0), group=group)
    dist.destroy_process_group(group)


@on_back_end
def test_a_new_group_gives_the_same_bits_beside_a_pending_send_or_batch(device):
    def terms(dtype):
        if dtype.is_floating_point:
            special = torch.tensor([0.0, -0.0, float("inf")])[torch.randint(3, (WORLD, 40))]
            return torch.cat([torch.randn(WORLD, 61) * 100, special], 1).to(dtype)
        return torch.randint(256, (WORLD, 101 * dtype.itemsize), dtype=torch.uint8).view(dtype)

    for kind, calls in [
        ("isend", [(torch.bfloat16, OP.AVG), (torch.int64, OP.AVG)]),
        ("batch", [(torch.float32, OP.MIN), (torch.uint64, OP.MAX)]),
    ]:
        group = dist.new_group([0, 1, 3])
        inputs = [(terms(dtype)[dist.get_rank()], op) for dtype, op in calls]

        def reduce_all(group=group, inputs=inputs):
            for input, op in inputs if dist.get_rank() != 2 else []:
                dist.all_reduce(result := input.to(device, copy=True), op, group)
                yield result.cpu().view(torch.uint8)

        with pending_message(device, kind):
            beside = list(reduce_all())
        equal(beside, list(reduce_all()))
        dist.destroy_process_group(group)


@on_back_end
def test_a_reduce_whose_last_piece_needs_another_kernel_adds_each_term_once(device):
    group = dist.new_group()
    piece = (1 << 20) // 4  # It is a quarter of the workspace.
    for count in (piece, piece + 3):
        dist.reduce(terms := torch.ones(count, device=device), 0, group=group)
        equal(terms, torch.full_like(terms, WORLD if dist.get_rank() == 0 else 1))
    dist.destroy_process_group(group)


@on_back_end
def test_an_asynchronous_detour_lets_the_message_follow_that_its_peer_waits_for(device):
    rank, group = dist.get_rank(), dist.new_group()
    message, total = (torch.tensor([rank + 1]).to(device) for _ in range(2))
    dist.barrier(group)
    if rank < 2:
        (dist.send if rank == 0 else dist.recv)(message.clone(), 1 - rank)
    dist.barrier()
    if rank == 1:
        received = dist.irecv(message, 0)
        if device.type != "cpu":
            received.wait()  # It holds only the stream.
    reduced = dist.all_reduce(total, group=group, async_op=True)
    if rank == 0:
        dist.send(message, 1)
    if rank == 1:
        received.wait()
        assert message.item() == 1
    reduced.wait()
    assert total.item() == 10
    dist.destroy_process_group(group)


def test_no_asynchronous_call_is_launched_during_a_load():
    has_launched, lane = threading.Event(), threading.Event()

    def launch():
        _first_use.announce(has_launched, lambda: False)
        has_launched.set()

    vote = _first_use.Vote(lambda own: own)
    with vote.may_load(lane) as may_load:
        threading.Thread(target=launch).start()
        assert may_load and not has_launched.wait(0.1)
    assert has_launched.wait(60)
    with vote.may_load(lane) as may_load:
        assert not may_load


def test_a_group_that_keeps_taking_detours_says_so_once(capfd):
    vote = _first_use.Vote(lambda own: b"\1")
    for _ in range(250):
        with vote.may_load(vote) as may_load:
            assert not may_load
    assert capfd.readouterr().err.count("have taken a slower way") == 1


def test_the_ranks_meetings_take_no_more_keys_as_they_go_on():
    from jitccl._rendezvous import all_gather

    store = dist.HashStore()

    def meet(rank):
        own = partial(all_gather, store, rank, 3, timedelta(minutes=1), threading.Event())
        return [own(bytes([turn, rank])) for turn in range(20)]

    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(meet, range(3)):
            assert got == [bytes([turn, 0, turn, 1, turn, 2]) for turn in range(20)]
    assert store.num_keys() == 9


@pytest.mark.parametrize("name", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_the_cpus_reductions_of_integers_are_exact(name):
    from jitccl._detour import reduce_in_rank_order

    dtype = getattr(torch, name)
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    columns = list(itertools.product([low, low + 1, 0, 2, high - 1, high], repeat=3))
    terms = torch.tensor(list(zip(*columns, strict=True)), dtype=dtype)
    for op, exact in {
        "sum": sum,
        "avg": lambda it: int(Fraction(sum(it), 3)),
        "product": lambda it: it[0] * it[1] * it[2],
        "max": max,
        "min": min,
        "bit_xor": lambda it: it[0] ^ it[1] ^ it[2],
    }.items():
        wrapped = [(exact(column) - low) % (high - low + 1) + low for column in columns]
        assert reduce_in_rank_order(terms, op).tolist() == wrapped, op

"""Dispatch and combine on tensors, and their gradients."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jitccl
from ranks import WORLD, needs_simulator, on_processes, on_threads
from tensors import equal, every, needs_device, torch

pytestmark = needs_device
EXPERTS, TOP_K, HIDDEN, CAPACITY = 5, 3, 24, 6


def routing(comm, counts):
    """Each rank's tokens, ids and weights. Some ids are -1, and some repeat."""
    return [
        (
            every(comm, count, HIDDEN, dtype=torch.float32)[0],
            torch.randint(-1, EXPERTS, (count, TOP_K)).to(comm.device),
            every(comm, count, TOP_K, dtype=torch.float32)[0],
        )
        for count in counts
    ]


def on_one_rank(tokens, ids, weights, factors):
    """Expert e multiplies by factors[e]."""
    return (tokens[:, None] * factors[ids] * (weights * (ids >= 0))[..., None]).sum(1)


def layer(comm, tokens, ids, weights, factors, grouped):
    options = {"grouped": True, "alignment": 4} if grouped else {}
    got = comm.moe_dispatch(tokens, ids, weights, experts=EXPERTS, capacity=CAPACITY, **options)
    if not grouped:
        return comm.moe_combine(on_one_rank(got.tokens, got.ids, got.weights, factors), got)
    ends = ((got.expert_counts + 3) // 4 * 4).cumsum(0)
    rows = torch.arange(len(got.tokens), device=tokens.device)
    experts = (rows[:, None] >= ends[:-1]).sum(1) + comm.local_experts(EXPERTS).start
    return comm.moe_combine(got.tokens * factors[experts], got)


def with_gradients(function, tokens, ids, weights, factors):
    leaves = [it.clone().requires_grad_() for it in (tokens, weights, factors)]
    result = function(leaves[0], ids, *leaves[1:])
    return result.detach(), *torch.autograd.grad(result, leaves, tokens + 1)


def check_layer(comm, function, counts, grouped):
    given = routing(comm, counts)
    factors = every(comm, EXPERTS, HIDDEN, dtype=torch.float32)[0]
    expected = [with_gradients(on_one_rank, *it, factors) for it in given]
    got = with_gradients(lambda *it: function(comm, *it, grouped), *given[comm.rank], factors)
    equal(got[:3], expected[comm.rank][:3])
    own = comm.local_experts(EXPERTS)
    equal(got[3][own], sum(it[3] for it in expected)[own])
    with torch.no_grad():
        equal(function(comm, *given[comm.rank], factors, grouped), got[0])


@on_processes
def test_a_layer_and_its_gradients_are_those_of_one_rank(comm):
    for grouped in (False, True):
        for counts in ([6, 2], [0, 5], [0, 0]):
            check_layer(comm, layer, counts, grouped)


@on_processes
def test_a_compiled_layer_is_one_graph(comm):
    for grouped in (False, True):
        check_layer(
            comm, torch.compile(layer, fullgraph=True, backend="aot_eager"), [6, 3], grouped
        )


@on_processes
def test_fp8_tokens_arrive_with_their_scales_and_an_earlier_result_is_reused(comm):
    got = None
    for _ in range(2):
        given = routing(comm, [CAPACITY] * WORLD)
        tokens, ids, weights = (torch.cat(it) for it in zip(*given, strict=True))
        own, own_ids, own_weights = given[comm.rank]
        earlier = got
        got = comm.moe_dispatch(
            own.to(torch.float8_e4m3fn),
            own_ids.int(),
            own_weights.bfloat16(),
            earlier,
            experts=EXPERTS,
            scales=own[:, :3].contiguous(),
        )
        local = comm.local_experts(EXPERTS)
        is_own = (ids >= local.start) & (ids < local.stop)
        equal(got.ids, ids.where(is_own, -1).int())
        equal(got.weights, weights.where(is_own, 0))
        filled = is_own.any(1)
        equal(got.tokens.float()[filled], tokens[filled])
        equal(got.scales[filled], tokens[filled, :3])
        assert got is earlier if earlier else not got.scales[~filled].any()


@on_processes
def test_a_reused_result_keeps_its_alignment_and_takes_the_new_number_of_tokens(comm):
    tokens, ids = torch.ones(3, 8).to(comm.device), torch.tensor([[0, 1]] * 3).to(comm.device)
    got = comm.moe_dispatch(tokens, ids, experts=4, grouped=True, alignment=8)
    comm.moe_dispatch(tokens[:1], ids[:1], out=got, experts=4)
    assert got.rows[0].tolist() == [[0, 8], [-1, -1]][comm.rank]
    equal(comm.moe_combine(got.tokens, got), 2 * tokens[:1])
    with pytest.raises(jitccl.ArgumentError, match="has none"):
        comm.moe_combine(got.tokens.clone().requires_grad_(), got)


@on_processes
def test_a_gradient_needs_neither_the_old_ids_nor_the_last_padding(comm):
    tokens, ids = torch.ones(1, 8).to(comm.device), torch.tensor([[0, 1]]).to(comm.device)
    got = comm.moe_dispatch(tokens, ids, experts=2, grouped=True, alignment=8)
    ids.fill_(-1)
    results = got.tokens[:2].clone().requires_grad_()
    comm.moe_combine(results, got).backward(tokens * (comm.rank + 3))
    assert results.grad[:, 0].tolist() == [3, 4]


@on_processes
def test_the_fused_norm_is_the_norm_of_the_weighted_sum(comm):
    results = every(comm, 4, TOP_K, HIDDEN)[comm.rank]
    weights = every(comm, 4, TOP_K)[comm.rank]
    gain, residual = every(comm, HIDDEN)[0], every(comm, 4, HIDDEN)[0]
    expected = comm.all_reduce_rmsnorm(
        (results * weights[..., None]).sum(1), gain, residual=residual
    )
    equal(comm.moe_all_reduce_rmsnorm(results, weights, gain, residual=residual), expected)
    rows = torch.arange(4 * TOP_K, dtype=torch.int32, device=comm.device).flip(0).view(4, TOP_K)
    reversed_results = results.flatten(0, 1).flip(0)
    fused = comm.moe_all_reduce_rmsnorm(
        reversed_results, weights, gain, rows=rows, residual=residual
    )
    equal(fused, expected)


@on_processes
def test_wrong_tensors_are_refused_and_the_ranks_stay_in_step(comm):
    tokens, ids, weights = routing(comm, [4])[0]
    got = comm.moe_dispatch(tokens, ids, experts=EXPERTS)
    for problem, arguments, options in [
        ("4 tokens, but the capacity is 3", (tokens, ids), {"capacity": 3}),
        ("must not be negative", (tokens, ids), {"capacity": -1}),
        ("int32 or int64", (tokens, weights), {}),
        ("ids has shape", (tokens, ids[:3]), {}),
        ("weights has shape", (tokens, ids, weights[:3]), {}),
        ("scales has shape", (tokens, ids), {"scales": weights[:3]}),
        ("out.weights", (tokens, ids, weights, got), {}),
        ("capacity is 9, but out has 4", (tokens, ids, None, got), {"capacity": 9}),
        ("grouped is True, but out has False", (tokens, ids, None, got), {"grouped": True}),
        ("float64 have no gradient", (tokens.double().requires_grad_(), ids), {}),
        ("there are 0 experts", (tokens, ids), {"experts": 0}),
        ("has none", (tokens.clone().requires_grad_(), ids, None, got), {}),
    ]:
        with pytest.raises(jitccl.ArgumentError, match=problem):
            comm.moe_dispatch(*arguments, **{"experts": EXPERTS} | options)
    with pytest.raises(jitccl.ArgumentError, match="input has shape"):
        comm.moe_combine(tokens, got)
    with pytest.raises(TypeError, match="what moe_dispatch returned"):
        comm.moe_combine(got.tokens, ids)
    copies = sum((ids // 3 == rank).any(1) for rank in range(WORLD))
    equal(comm.moe_combine(got.tokens, got), tokens * copies[:, None])


@needs_simulator
def test_arrays_work_and_an_id_out_of_range_fails_every_rank():
    def body(comm):
        tokens, ids = np.ones((2, 3), np.float32), np.array([[0, 1], [1, -1]])
        got = comm.moe_dispatch(tokens, ids, experts=2, grouped=True)
        assert got.expert_counts.tolist() == [2 * (1 + comm.rank)]
        assert comm.moe_combine(got.tokens, got)[:, 0].tolist() == [2, 1]
        with pytest.raises(jitccl.Error, match=r"rank 1.* expert"):
            comm.moe_dispatch(tokens, ids + comm.rank * 2**32, experts=2)

    on_threads(2, body)


def test_the_example_matches_the_layer_of_transformers():
    pytest.importorskip("transformers")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={20000 + os.getpid() % 10000}"]
    example = Path(__file__).parents[2] / "tools/examples/moe.py"
    assert subprocess.check_output([*launcher, example], text=True).count("match") == 6

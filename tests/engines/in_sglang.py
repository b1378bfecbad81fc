"""Checks that run in a rank of SGLang, on its own groups and norm layers."""

import types
from unittest import mock

import pytest
import torch
from sglang.srt.plugins import load_plugins

import jitccl
from common import CHECK, RANK, STORE, equal, every, launching, normed


def start():
    load_plugins()
    from sglang.srt.distributed import parallel_state

    parallel_state._is_cpu = (
        True  # Its operators take only a GPU's tensors, and call the same methods.
    )
    torch.distributed.init_process_group("gloo", STORE, world_size=2, rank=RANK)
    unused = {"use_pynccl": False, "use_custom_allreduce": False, "use_mscclpp": False}
    group = parallel_state.init_model_parallel_group(
        [[0, 1]], RANK, "gloo", group_name="tp", **unused
    )
    torch.manual_seed(0)
    return group


def check_collectives(group):
    inputs, own = every(4, 8)
    sizes = [3, 1]
    group.all_reduce(own.clone())  # As the engine's warm-up would.
    counters = group.jitccl.comm.counters()
    compiled = torch.compile(
        lambda x: group.all_reduce(x + 1) * 2, fullgraph=True, backend="aot_eager"
    )
    with launching(
        all_reduce=2, all_gather=1, reduce_scatter=1, all_gather_v=1, reduce_scatter_v=1
    ):
        equal(group.all_reduce(own.clone()), sum(inputs))
        equal(compiled(own), (sum(inputs) + 2) * 2)
        group.all_gather_into_tensor(out := own.new_empty(2, 4, 8), own)
        equal(out, torch.stack(inputs))
        equal(group.reduce_scatter_along_dim(own, 1), sum(inputs).chunk(2, 1)[RANK])
        equal(
            group.all_gatherv(own[: sizes[RANK]], sizes),
            [torch.cat([inputs[0][:3], inputs[1][:1]])],
        )
        equal(group.reduce_scatterv(own, sizes=sizes), sum(inputs).split(sizes)[RANK])
    assert group.jitccl.comm.counters() == counters


def check_norms(group):
    from sglang.srt import runtime_context
    from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

    (inputs, own), residual = every(5, 64), every(5, 64)[0][0]
    total = sum(inputs) + residual
    weight = torch.randint(-4, 5, (64,)).bfloat16() / 4
    plain, gemma = RMSNorm(64, 1e-5).bfloat16(), GemmaRMSNorm(64, 1e-3).bfloat16()
    plain.weight.data = weight
    gemma.weight.weight_loader(gemma.weight, weight)
    parallel = types.SimpleNamespace(attn_tp_group=group)
    with mock.patch.object(runtime_context, "get_parallel", lambda: parallel):
        for norm, factors in [(plain, weight), (gemma, weight + 1)]:
            with launching(all_reduce_rmsnorm=1):
                got = norm.forward_with_allreduce_fusion(own, residual)
            torch.testing.assert_close(got, (normed(total, factors, norm.variance_epsilon), total))


def check_failure(group):
    from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper

    SenderWrapper(None).send_output("tokens")
    group.barrier()
    group.jitccl.comm.abort()
    with pytest.raises(jitccl.Error, match="aborted"):
        SenderWrapper(None).send_output("tokens")


def with_plugin():
    group = start()
    check_collectives(group)
    check_norms(group)
    check_failure(group)
    group.destroy()


def without_plugin():
    assert not hasattr(start(), "jitccl")


with torch.no_grad():
    globals()[CHECK]()

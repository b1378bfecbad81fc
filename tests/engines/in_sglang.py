"""Checks that run in a rank of SGLang, on its own groups and norm layers."""

import types
from unittest import mock

import pytest
import torch

import jitccl
from common import (
    CHECK,
    RANK,
    compiling_nothing,
    engine_winning_from,
    equal,
    every,
    fp8_forms,
    launching,
    lose_rank_1,
    normed,
    sleeping,
    within_a_step,
)
from sglang_rank import started


def check_collectives(group):
    inputs, own = every(4, 8)
    sizes = [3, 1]
    compiled = torch.compile(
        lambda x: group.all_reduce(x + 1) * 2, fullgraph=True, backend="aot_eager"
    )
    with launching(
        all_reduce=2, all_gather=2, reduce_scatter=1, all_gather_v=1, reduce_scatter_v=1
    ):
        equal(group.all_reduce(own.clone()), sum(inputs))
        equal(compiled(own), (sum(inputs) + 2) * 2)
        group.all_gather_into_tensor(out := own.new_empty(2, 4, 8), own)
        equal(out, torch.stack(inputs))
        equal(group.all_gather(own), torch.cat(inputs, -1))
        equal(group.reduce_scatter_along_dim(own, 1), sum(inputs).chunk(2, 1)[RANK])
        equal(
            group.all_gatherv(own[: sizes[RANK]], sizes),
            [torch.cat([inputs[0][:3], inputs[1][:1]])],
        )
        equal(group.reduce_scatterv(own, sizes=sizes), sum(inputs).split(sizes)[RANK])


def check_the_engines_sizes(group):
    """One graph serves the sizes on both sides of the limit."""
    norm = make_norms(64)[0][0]

    def model(x, residual):
        return group.all_reduce(x + 1), *norm.forward_with_allreduce_fusion(x, residual)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with mock.patch.dict(group.jitccl.limits, all_reduce=4 * 64 * 2):
        for tokens, calls in [(5, {}), (3, {"all_reduce": 1, "all_reduce_rmsnorm": 1}), (4, {})]:
            (inputs, own), residual = every(tokens, 64), every(tokens, 64)[0][0]
            for tensor in (own, residual):
                torch._dynamo.mark_dynamic(tensor, 0)
            with launching(**calls), torch._dynamo.config.patch(error_on_recompile=True):
                got = compiled(own, residual)
            total = sum(inputs) + residual
            expected = (sum(inputs) + 2, normed(total, norm.weight, norm.variance_epsilon), total)
            torch.testing.assert_close(got, expected)
            equal(own, inputs[RANK])


def make_norms(hidden):
    """Both kinds, each with the factors that it applies."""
    from sglang.srt.layers.layernorm import GemmaRMSNorm, RMSNorm

    weight = torch.randint(-4, 5, (hidden,)).bfloat16() / 4
    plain, gemma = RMSNorm(hidden, 1e-5).bfloat16(), GemmaRMSNorm(hidden, 1e-3).bfloat16()
    plain.weight.data = weight
    gemma.weight.weight_loader(gemma.weight, weight)
    return [(plain, weight), (gemma, weight + 1)]


def check_norms(**calls):
    (inputs, own), residual = every(5, 64), every(5, 64)[0][0]
    total = sum(inputs) + residual
    for norm, factors in make_norms(64):
        with launching(**calls):
            got = norm.forward_with_allreduce_fusion(own.clone(), residual)
        torch.testing.assert_close(got, (normed(total, factors, norm.variance_epsilon), total))


def check_block_fp8():
    from sglang.srt.layers import layernorm

    (inputs, own), residual = every(5, 256), every(5, 256)[0][0]
    total = sum(inputs) + residual
    for (norm, factors), by_columns in zip(make_norms(256), (False, True), strict=True):
        fused = norm.forward_with_allreduce_fusion_quant_per_group
        with (
            mock.patch.object(layernorm, "_use_aiter_bpreshuffle_gfx95", by_columns),
            launching(all_reduce_rmsnorm=2) as calls,
        ):
            (out, values, scales), new_residual = fused(own, residual, keep_bf16=True)
            without_out, _ = fused(own, residual)
            assert fused(own, residual, group_size=64) is None  # SGLang then quantises apart.
        assert fp8_forms(calls) == ["block_scales"] * 2
        equal(new_residual, total)
        torch.testing.assert_close(out, normed(total, factors, norm.variance_epsilon))
        blocks = out.float().view(5, 2, 128)
        equal(scales, blocks.abs().amax(-1) / 448)
        assert scales.stride() == ((1, 5) if by_columns else (2, 1))
        within_a_step(values, (blocks / scales[..., None]).view(5, 256).to(torch.float8_e4m3fn))
        equal(without_out, (values, scales))


def check_a_norm_of_another_kind():
    from sglang.srt.layers.layernorm import RMSNorm

    (inputs, own), residual = every(5, 64), every(5, 64)[0][0]
    norm = RMSNorm(64, var_hidden_size=32).bfloat16()
    with launching(all_reduce=1):
        got = norm.forward_with_allreduce_fusion(own, residual)
    equal(got, norm.forward_native(sum(inputs), residual))


def check_static_fp8():
    from sglang.srt.layers.linear import ColumnParallelLinear
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    (inputs, own), residual = every(5, 256), every(5, 256)[0][0]
    total = sum(inputs) + residual
    norm, factors = make_norms(256)[0]
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static")
    linear = ColumnParallelLinear(256, 64, bias=False, quant_config=fp8)
    linear.input_scale.data.fill_(1 / 256)  # Some values then saturate.
    norm.fuse_input_quant(linear)
    with launching(all_reduce_rmsnorm=1) as calls:
        (values, scale, dtype), new_residual = norm.forward_with_allreduce_fusion(own, residual)
    assert fp8_forms(calls) == ["static_scale"]
    assert scale is linear.input_scale and dtype == torch.bfloat16
    equal(new_residual, total)
    expected = (normed(total, factors, norm.variance_epsilon).float() * 256).clamp(-448, 448)
    within_a_step(values, expected.to(torch.float8_e4m3fn))


def check_failure(group):
    from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper

    SenderWrapper(None).send_output("tokens")
    group.barrier()
    group.jitccl.comm.abort()
    with pytest.raises(jitccl.Error, match="aborted"):
        SenderWrapper(None).send_output("tokens")


def with_plugin():
    with started() as group:
        with compiling_nothing(group.jitccl.comm):
            check_collectives(group)
            check_norms(all_reduce_rmsnorm=1)
            check_a_norm_of_another_kind()
            check_static_fp8()
            check_block_fp8()
            check_the_engines_sizes(group)
        check_failure(group)


def engine_is_faster():
    with engine_winning_from(16 << 10), started() as group:
        for rows, calls in [(3, 1), (8, 0)]:
            inputs, own = every(2 * rows, 512)
            # One rank's part is small even where the result is large.
            sizes = [2 * rows - 1, 1]
            parts = [it[:size] for it, size in zip(inputs, sizes, strict=True)]
            with launching(all_reduce=calls, all_gather=calls, reduce_scatter=calls):
                equal(group.all_reduce(own.clone()), sum(inputs))
                group.all_gather_into_tensor(out := torch.empty_like(own), own[:rows])
                equal(out, torch.cat([it[:rows] for it in inputs]))
                equal(group.reduce_scatter_along_dim(own, 0), sum(inputs).chunk(2)[RANK])
            with launching(all_gather_v=calls):
                equal(group.all_gatherv(parts[RANK], sizes), [torch.cat(parts)])


def batch_invariant():
    with (
        engine_winning_from(16 << 10),
        started("triton", enable_deterministic_inference=True) as group,
    ):
        inputs, own = every(512, 1024)
        with launching(all_reduce=1):
            equal(group.all_reduce(own), sum(inputs))
        check_norms(all_reduce=1)


def sleep():
    """The scheduler's own manager gets the requests, with no allocator for weights behind it."""
    from sglang.srt.managers import io_struct
    from sglang.srt.managers.scheduler_components import weight_updater

    with started(enable_memory_saver=True) as group, mock.patch("torch.cuda.synchronize"):
        worker = mock.MagicMock(model_runner=types.SimpleNamespace(model=torch.nn.Identity()))
        manager = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=None,
            memory_saver_adapter=mock.Mock(enabled=True),
            flush_cache=lambda: True,
            is_fully_idle=lambda **_: True,
        )

        def release(*tags):
            request = io_struct.ReleaseMemoryOccupationReqInput(tags=list(tags))
            assert manager.release_memory_occupation(request).success

        def resume(*tags):
            manager.resume_memory_occupation(
                io_struct.ResumeMemoryOccupationReqInput(tags=list(tags))
            )

        with sleeping(group, group.jitccl.comm, release):
            resume()
        release("kv_cache")  # Weights may still be loaded, so the group stays awake.
        with sleeping(group, group.jitccl.comm, lambda: release("weights")):
            resume("weights")
        release()  # A server may be stopped in its sleep.


def peer_dies():
    with started() as group:
        lose_rank_1(group.jitccl.comm)


def without_plugin():
    with started() as group:
        inputs, own = every(4, 8)
        equal(group.all_reduce(own), sum(inputs))
        assert not hasattr(group, "jitccl")


globals()[CHECK]()

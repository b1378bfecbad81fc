"""Checks that run in a rank of vLLM, on its own groups and parallel layers."""

import types
from unittest import mock

import pytest
import torch
import vllm.plugins
from vllm import distributed
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

import jitccl
from common import (
    CHECK,
    MODEL,
    RANK,
    compiling_nothing,
    engine_winning_from,
    equal,
    every,
    launching,
    lose_rank_1,
    normed,
    sleeping,
)
from vllm_rank import own_group, started

CUDA_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"


def check_collectives(group):
    inputs, own = every(4, 8)
    sizes = [3, 1]
    with launching(
        all_reduce=1, all_gather=2, reduce_scatter=1, all_gather_v=2, reduce_scatter_v=1
    ):
        equal(group.all_reduce(own), sum(inputs))
        equal(group.all_gather(own), torch.cat(inputs, -1))
        equal(group.reduce_scatter(own, 1), sum(inputs).chunk(2, 1)[RANK])
        equal(group.all_gatherv(own, sizes=[4, 4]), torch.cat(inputs))
        part, whole = own[: sizes[RANK]], torch.cat([inputs[0][:3], inputs[1][:1]])
        equal(group.all_gatherv([part, part.int()], sizes=sizes), [whole, whole.int()])
        equal(group.reduce_scatterv(own, 0, sizes), sum(inputs).split(sizes)[RANK])
    large, own = every(512, 1024)
    equal(group.all_reduce(own), sum(large))


def check_layers():
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    up = ColumnParallelLinear(8, 16, bias=False, gather_output=True)
    down = RowParallelLinear(16, 8, bias=False, input_is_parallel=False)
    weights = every(16, 8, dtype=torch.float32)[0][0], every(8, 16, dtype=torch.float32)[0][0]
    for layer, weight in zip((up, down), weights, strict=True):
        layer.weight.weight_loader(layer.weight, weight)
        layer.cpu_linear = torch.nn.functional.linear  # The wheel has no kernels for the CPU.
    x = every(3, 8, dtype=torch.float32)[0][0]
    with launching(all_gather=1, all_reduce=1):
        equal(down(up(x)[0])[0], x @ weights[0].t() @ weights[1].t())


def check_norm_helpers(**calls):
    from vllm.model_executor.layers import fused_allreduce_gemma_rms_norm as gemmas
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
    from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

    (inputs, own), residual = every(5, 64), every(5, 64)[0][0]
    weight = torch.randint(-4, 5, (64,)).bfloat16() / 4
    plain, gemma = RMSNorm(64, 1e-5), GemmaRMSNorm(64, 1e-5)
    plain.weight.data, gemma.weight.data = weight, weight - 1
    with launching(**calls):
        results = [
            (fused_allreduce_rms_norm(own, None, plain), sum(inputs)),
            (fused_allreduce_rms_norm(own, residual.clone(), plain), sum(inputs) + residual),
            (gemmas.fused_allreduce_gemma_rms_norm(own, residual, gemma), sum(inputs) + residual),
        ]
    for got, total in results:
        torch.testing.assert_close(got, (normed(total, weight, 1e-5), total))


def check_failure(group):
    from vllm.v1.outputs import AsyncModelRunnerOutput

    class Later(AsyncModelRunnerOutput):
        get_output = get_kv_connector_output = lambda _: "tokens"

    wrapper = WorkerWrapperBase()
    wrapper.worker = mock.Mock(sample_tokens=lambda _: Later(), execute_model=lambda _: "tokens")
    wrapper.mm_receiver_cache = None
    assert wrapper.sample_tokens(None).get_output() == "tokens"
    under_way = wrapper.sample_tokens(None)
    group.barrier()
    group.device_communicator.jitccl.comm.abort()
    for step in (under_way.get_output, lambda: wrapper.execute_model(None)):
        with pytest.raises(jitccl.Error, match="aborted"):
            step()


def with_plugin():
    with started():
        group = distributed.get_tp_group()
        assert "JITCCL_PLUGIN" in vllm.envs.compile_factors()
        with compiling_nothing(own_group().comm):
            check_collectives(group)
            check_layers()
            check_norm_helpers(all_reduce_rmsnorm=3)
        check_failure(group)


def engine_is_faster():
    with engine_winning_from(16 << 10), started():
        group = distributed.get_tp_group()
        for rows, calls in [(3, 1), (8, 0)]:
            inputs, own = every(2 * rows, 512)
            with launching(all_reduce=calls, all_gather=calls, reduce_scatter=calls):
                equal(group.all_reduce(own), sum(inputs))
                equal(group.all_gather(own[:rows], 0), torch.cat([it[:rows] for it in inputs]))
                equal(group.reduce_scatter(own, 0), sum(inputs).chunk(2)[RANK])


def batch_invariant():
    from vllm.utils.import_utils import resolve_obj_by_qualname

    with engine_winning_from(16 << 10), started() as config:
        inputs, own = every(512, 1024)
        with launching(all_reduce=1):
            equal(distributed.tensor_model_parallel_all_reduce(own), sum(inputs))
        check_norm_helpers(all_reduce=3)
        manager = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
        manager.configure(config)
        assert not any("jitccl" in type(it).__module__ for it in manager.passes)


def sleep():
    """vLLM's own worker sleeps and wakes, with no allocator for weights behind it."""
    from vllm.config import ModelConfig
    from vllm.v1.worker.gpu_worker import Worker

    model = ModelConfig(MODEL, max_model_len=256)
    model.enable_sleep_mode = True  # Its constructor allows this only on a GPU.
    gpu = mock.patch.multiple(
        torch.accelerator, synchronize=lambda *_: None, get_memory_info=lambda: (0, 0)
    )
    with started(model_config=model) as config, gpu:
        group, wrapper = distributed.get_tp_group(), WorkerWrapperBase()
        worker = wrapper.worker = Worker.__new__(Worker)
        worker.vllm_config, worker._sleep_mode_backend = config, mock.Mock()
        worker.model_runner, worker.device = types.SimpleNamespace(), torch.device("cpu")
        with sleeping(group, own_group().comm, lambda: wrapper.sleep(level=1)):
            wrapper.wake_up(tags=["weights"])
        wrapper.wake_up(tags=["kv_cache"])
        # With this option the worker itself suspends its groups, so the wrapper comes second.
        model.enable_nccl_comm_suspend = True
        for it in (worker, wrapper):
            with sleeping(group, own_group().comm, it.sleep):
                it.wake_up()
        wrapper.sleep()  # A server may be stopped in its sleep.


def peer_dies():
    with started():
        lose_rank_1(own_group().comm)


def without_plugin():
    vllm.plugins.load_general_plugins()
    assert "jitccl" not in current_platform.get_device_communicator_cls()
    assert "jitccl" not in current_platform.get_pass_manager_cls()


def with_adapter():
    from vllm.distributed.device_communicators import custom_all_reduce

    import jitccl.vllm

    custom_all_reduce.CustomAllreduce = jitccl.vllm.CustomAllreduce
    current_platform.get_device_communicator_cls = lambda: CUDA_COMMUNICATOR
    with started():
        group = distributed.get_tp_group()
        inputs, own = every(4, 8)
        with launching(all_reduce=1):
            equal(group.all_reduce(own), sum(inputs))
        assert group.device_communicator.ca_comm.fully_connected is False


globals()[CHECK]()

"""Checks that run in a rank of vLLM, on its own groups, layers and compiler passes."""

from unittest import mock

import pytest
import torch
import vllm.plugins
from vllm import distributed
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform

import jitccl
from common import CHECK, RANK, STORE, equal, every, launching, normed

CUDA_COMMUNICATOR = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"


def start():
    vllm.plugins.load_general_plugins()
    # On a GPU, vLLM's groups call their communicator through operators, which the pass looks for.
    current_platform.use_custom_op_collectives = lambda: True
    distributed.init_distributed_environment(2, RANK, STORE, RANK, "gloo")
    distributed.initialize_model_parallel(2)
    torch.manual_seed(0)
    return distributed.get_tp_group()


def check_collectives(group):
    inputs, own = every(4, 8)
    sizes = [3, 1]
    group.all_reduce(own)  # As the engine's warm-up would.
    counters = group.device_communicator.jitccl.comm.counters()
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
    assert group.device_communicator.jitccl.comm.counters() == counters


def check_layers():
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

    up = ColumnParallelLinear(8, 16, bias=False, gather_output=True)
    down = RowParallelLinear(16, 8, bias=False, input_is_parallel=False)
    weights = every(16, 8, dtype=torch.float32)[0][0], every(8, 16, dtype=torch.float32)[0][0]
    for layer, weight in zip((up, down), weights, strict=True):
        layer.weight.weight_loader(layer.weight, weight)
        layer.cpu_linear = torch.nn.functional.linear  # The wheel has no kernels for the CPU.
    x = every(3, 8, dtype=torch.float32)[0][0]
    distributed.tensor_model_parallel_all_reduce(x)
    with launching(all_gather=1, all_reduce=1):
        equal(down(up(x)[0])[0], x @ weights[0].t() @ weights[1].t())


def check_fusion(config, group):
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.compilation.passes.ir.inplace_functionalization import (
        VllmIRInplaceFunctionalizationPass,
    )
    from vllm.config.utils import Range
    from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
    from vllm.utils.import_utils import resolve_obj_by_qualname

    plain, gemma = RMSNorm(64, 1e-5).bfloat16(), GemmaRMSNorm(64, 1e-3).bfloat16()
    for norm in (plain, gemma):
        norm.weight.data = torch.rand(64).bfloat16()

    def model(x):
        """The first norm has no residual, as after an embedding."""
        residual = group.all_reduce(x)
        first = plain(residual)
        second, residual = plain(group.all_reduce(x + 1), residual)
        third, residual = gemma(group.all_reduce(x + 2), residual)
        return first, second, third, residual

    manager = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    manager.configure(config)
    # This pass names kernels that load only on a GPU.
    manager.fix_functionalization = mock.Mock(uuid=lambda: "left out")
    options = {
        "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
        "post_grad_custom_post_pass": manager,
    }
    inputs, own = every(5, 64)
    totals = [sum(inputs), 2 * sum(inputs) + 2, 3 * sum(inputs) + 6]
    expected = [normed(totals[0], plain.weight, 1e-5), normed(totals[1], plain.weight, 1e-5)]
    expected += [normed(totals[2], gemma.weight.float() + 1, 1e-3), totals[2]]
    torch._dynamo.mark_dynamic(own, 0)
    with pass_context(Range(1, 64)), vllm.ir.enable_torch_wrap(True):
        compiled = torch.compile(model, fullgraph=True, options=options)
        compiled(own)
        with launching(all_reduce_rmsnorm=3):
            torch.testing.assert_close(list(compiled(own)), expected)
        # At a size that the engine keeps, the same graph uses its all-reduce.
        with mock.patch.object(group.device_communicator.jitccl, "limit", 0), launching():
            torch.testing.assert_close(list(compiled(own)), expected)


def check_failure(group):
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.worker_base import WorkerWrapperBase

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


def with_plugin(config):
    group = start()
    assert "JITCCL_PLUGIN" in vllm.envs.compile_factors()
    check_collectives(group)
    check_layers()
    check_fusion(config, group)
    check_failure(group)


def without_plugin(_config):
    vllm.plugins.load_general_plugins()
    assert "jitccl" not in current_platform.get_device_communicator_cls()
    assert "jitccl" not in current_platform.get_pass_manager_cls()


def with_adapter(_config):
    from vllm.distributed.device_communicators import custom_all_reduce

    import jitccl.vllm

    custom_all_reduce.CustomAllreduce = jitccl.vllm.CustomAllreduce
    current_platform.get_device_communicator_cls = lambda: CUDA_COMMUNICATOR
    group = start()
    inputs, own = every(4, 8)
    with launching(all_reduce=1):
        equal(group.all_reduce(own), sum(inputs))
    assert group.device_communicator.ca_comm.fully_connected is False


# This would ask for the kernels of a build for the CPU, which no check uses.
current_platform.check_and_update_config = lambda _: None
config = VllmConfig(
    device_config=DeviceConfig("cpu"), compilation_config=CompilationConfig(custom_ops=["none"])
)
with set_current_vllm_config(config), torch.no_grad():
    globals()[CHECK](config)
distributed.destroy_model_parallel()

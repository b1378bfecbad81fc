"""Sets a process up as a rank of vLLM, on the simulator or on a GPU.

vLLM's wheel is built for CUDA. Told that its device is the CPU, it runs what it has in PyTorch.
"""

import contextlib
from unittest import mock

import torch
import vllm.plugins
from vllm import distributed
from vllm.config import CompilationConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.worker.worker_base import WorkerWrapperBase

from common import BACK_END, DEVICE, IS_SIMULATED, LOCAL_RANK, RANK, STORE, WORLD

if IS_SIMULATED:
    from vllm.compilation.passes import pass_manager

    # This would ask for the kernels of a build for the CPU.
    current_platform.check_and_update_config = lambda _: None
    # On a GPU, vLLM's groups call their communicator through operators, which the pass looks for.
    current_platform.use_custom_op_collectives = lambda: True
    # This pass names kernels that load only on a GPU.
    pass_manager.FixFunctionalizationPass = lambda _: mock.Mock(uuid=lambda: "left out")
else:
    distributed.set_custom_all_reduce(False)  # It is not for ranks that share a GPU.


def make_groups():
    distributed.init_distributed_environment(WORLD, RANK, STORE, LOCAL_RANK, BACK_END)
    distributed.initialize_model_parallel(WORLD)


@contextlib.contextmanager
def started(compilation=None, init_device=make_groups, **more):
    """It gives the configuration, once the plugins are loaded and the groups are made."""
    vllm.plugins.load_general_plugins()
    config = VllmConfig(
        device_config=DeviceConfig(DEVICE.type),
        compilation_config=CompilationConfig(custom_ops=["none"], **compilation or {}),
        **more,
    )
    with set_current_vllm_config(config), torch.no_grad():
        wrapper = WorkerWrapperBase()
        wrapper.vllm_config, wrapper.worker = config, mock.Mock(init_device=init_device)
        wrapper.init_device()
        torch.manual_seed(0)
        yield config
    distributed.destroy_model_parallel()


def own_group():
    return distributed.get_tp_group().device_communicator.jitccl

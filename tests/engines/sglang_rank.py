"""Sets a process up as a rank of SGLang, on the simulator or on a GPU."""

import contextlib
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from unittest import mock

import torch
from sglang.srt.plugins import load_plugins

from common import BACK_END, DEVICE, IS_SIMULATED, LOCAL_RANK, MODEL, RANK, STORE, WORLD


class AbsentKernels:
    """With a GPU, SGLang imports its kernels, which are not installed. To call one then raises."""

    def find_spec(self, name, *_):
        is_absent = name.partition(".")[0] == "sgl_kernel"
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, _):
        return None

    def exec_module(self, module):
        module.__getattr__ = self.kernel

    def kernel(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.Mock(side_effect=NotImplementedError(f"sgl_kernel's {name} is absent"))


if not IS_SIMULATED:
    sys.meta_path.append(AbsentKernels())
# The server loads its plugins before most of itself, and so do the checks.
load_plugins()


def do_without_a_gpu():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import flashinfer_comm_fusion  # noqa: F401

    # This operator is only for a GPU's tensors. Its own code declines them where FlashInfer is off.
    fused = torch.ops.sglang.flashinfer_allreduce_residual_rmsnorm.default
    torch.library.impl(fused.name(), "CPU", partial(fused._op_dk, torch.DispatchKey.CUDA))
    # So are the groups' operators, which call the same methods.
    parallel_state._is_cpu = True
    do_without_nccl()


def do_without_nccl():
    from sglang.srt.distributed import parallel_state

    make_group = parallel_state.init_model_parallel_group
    parallel_state.init_model_parallel_group = lambda *args, **kwargs: make_group(
        *args, **kwargs | {"use_pynccl": False}
    )


@contextlib.contextmanager
def started(attention_backend="torch_native", **options):
    """It gives the tensor-parallel group of a server with these options."""
    from sglang.srt import runtime_context
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.server_args import ServerArgs

    if IS_SIMULATED:
        do_without_a_gpu()
    elif BACK_END == "gloo":
        do_without_nccl()
    arguments = ServerArgs(
        model_path=MODEL,
        device=DEVICE.type,
        tp_size=WORLD,
        attention_backend=attention_backend,
        **options,
    )
    ranks = runtime_context.SpawnRanks(world_rank=RANK, gpu_id=LOCAL_RANK)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    parallel_state.set_custom_all_reduce(False)
    bootstrap._init_parallel_groups(
        backend=BACK_END, dist_init_method=STORE, server_args=arguments, gpu_id=LOCAL_RANK
    )
    torch.manual_seed(0)
    with torch.no_grad():
        yield parallel_state.get_tp_group()
    parallel_state.destroy_model_parallel()

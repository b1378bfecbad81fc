"""Sets a process up as a rank of SGLang on the simulator."""

import contextlib
from functools import partial

import torch
from sglang.srt.plugins import load_plugins

from common import MODEL, RANK, STORE, WORLD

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

    do_without_a_gpu()
    arguments = ServerArgs(
        model_path=MODEL,
        device="cpu",
        tp_size=WORLD,
        attention_backend=attention_backend,
        **options,
    )
    ranks = runtime_context.SpawnRanks(world_rank=RANK, gpu_id=RANK)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)
    parallel_state.set_custom_all_reduce(False)
    bootstrap._init_parallel_groups(
        backend="gloo", dist_init_method=STORE, server_args=arguments, gpu_id=RANK
    )
    torch.manual_seed(0)
    with torch.no_grad():
        yield parallel_state.get_tp_group()
    parallel_state.destroy_model_parallel()

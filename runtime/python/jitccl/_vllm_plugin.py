"""Puts jitccl into vLLM: its communicator, fused norms and sleep, and a check of each step."""

from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from . import __version__, _engine_group
from ._lane import is_simulated
from ._plugins import SWITCH, report

_THEIRS = "vllm.distributed.device_communicators.cuda_communicator.CudaCommunicator"


def install() -> None:
    if current_platform.get_device_communicator_cls() != _THEIRS and not is_simulated():
        report(f"vLLM runs without jitccl, whose plugin is not for {current_platform.device_name}")
        return
    # These are named and not imported, since most of vLLM's processes never need them.
    current_platform.get_device_communicator_cls = (
        lambda: "jitccl._vllm_communicator.JitcclCommunicator"
    )
    current_platform.get_pass_manager_cls = lambda: "jitccl._vllm_fusion.PassManager"
    # vLLM's variables are part of its cache's key, so graphs with and without jitccl stay apart.
    envs.environment_variables[SWITCH] = lambda: __version__

    execute_model = WorkerWrapperBase.execute_model
    WorkerWrapperBase.execute_model = lambda *args, **kwargs: _checked(
        execute_model(*args, **kwargs)
    )
    WorkerWrapperBase.sample_tokens = lambda self, *args, **kwargs: _checked(
        self.worker.sample_tokens(*args, **kwargs)
    )
    WorkerWrapperBase.init_device = _with_start_up(WorkerWrapperBase.init_device)
    WorkerWrapperBase.sleep = _sleep
    WorkerWrapperBase.wake_up = _wake_up


def _with_start_up(init_device: Callable[[Any], None]) -> Callable[[Any], None]:
    def start_up(wrapper: Any) -> None:
        """vLLM makes its groups here, and loads the model afterwards."""
        from vllm.distributed import get_tp_group

        from . import _vllm_norm_helpers

        init_device(wrapper)
        group = get_tp_group()
        if group.world_size == 1:
            _engine_group.tell(group.unique_name, group.cpu_group, _engine_group.ALONE)
        else:
            _vllm_norm_helpers.install()

    return start_up


def _ranks_of_this_engine() -> Any:
    """Under data parallelism, each engine may be put to sleep by a request of its own."""
    from vllm.distributed import get_tp_group

    return get_tp_group().ranks


def _sleep(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    wrapper.worker.sleep(*args, **kwargs)
    _engine_group.suspend_within(_ranks_of_this_engine())


def _wake_up(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Even a waking of the weights alone resumes, since loading them may take collectives."""
    _engine_group.resume_within(_ranks_of_this_engine())
    wrapper.worker.wake_up(*args, **kwargs)


def _checked(output: Any) -> Any:
    """Raises a failure once a step's results are on the host, before the scheduler gets them."""
    if isinstance(output, AsyncModelRunnerOutput):
        get_output = output.get_output

        def get_checked_output() -> Any:
            del output.get_output  # The cycle would keep the step's tensors alive.
            return _checked(get_output())

        output.get_output = get_checked_output
    else:
        _engine_group.check_all()
    return output

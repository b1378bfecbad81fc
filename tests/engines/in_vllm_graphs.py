"""Checks of a graph that holds vLLM's groups and parallel layers, behind its worker's wrapper."""

import contextlib
from unittest import mock

import torch
from vllm import distributed
from vllm.config import get_current_vllm_config
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.worker_base import WorkerWrapperBase

from common import CHECK, DEVICE, RANK, every
from graphs import EPS, HIDDEN, SIZES, Graph
from vllm_rank import make_groups, own_group, started


class VllmGraph(Graph):
    def make_layers(self):
        from vllm.model_executor.layers.layernorm import RMSNorm
        from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear

        self.norm = RMSNorm(HIDDEN, EPS)
        self.norm.weight.data = self.weight
        with DEVICE:
            self.up = ColumnParallelLinear(HIDDEN, 64, bias=False, gather_output=True)
            self.down = RowParallelLinear(64, HIDDEN, bias=False, input_is_parallel=False)
        self.matrices = [
            every(*it, dtype=torch.float32)[0][0] for it in [(64, HIDDEN), (HIDDEN, 64)]
        ]
        for layer, matrix in zip((self.up, self.down), self.matrices, strict=True):
            layer.weight.weight_loader(layer.weight, matrix)
            layer.cpu_linear = torch.nn.functional.linear  # The wheel has no kernels for the CPU.

    def step(self):
        from vllm.models.common.ops.fused_allreduce_rms_norm import fused_allreduce_rms_norm

        group, x = self.group, self.x
        return [
            *fused_allreduce_rms_norm(x, self.residual, self.norm),
            total := group.all_reduce(x),
            group.all_gather(x),
            group.all_gatherv(x[: SIZES[RANK]], sizes=SIZES),
            group.reduce_scatter(x, 0),
            group.reduce_scatterv(x, 0, SIZES),
            self.down(self.up(total.float())[0])[0],
        ]

    def expected(self, inputs):
        up, down = self.matrices
        return [*super().expected(inputs), sum(inputs).float() @ up.t() @ down.t()]

    def wrapper(self):
        """As with asynchronous scheduling, only `get_output` waits for the device."""

        class Later(AsyncModelRunnerOutput):
            get_output = get_kv_connector_output = lambda _: self.on_the_host()

        wrapper = WorkerWrapperBase()
        wrapper.mm_receiver_cache = None
        wrapper.worker = mock.Mock(
            execute_model=lambda _: self.replay(), sample_tokens=lambda _: Later()
        )
        return wrapper

    def serve(self):
        wrapper = self.wrapper()
        wrapper.execute_model(None)
        return wrapper.sample_tokens(None).get_output()

    @contextlib.contextmanager
    def asleep(self):
        self.wrapper().sleep(level=1)
        yield
        self.wrapper().wake_up()


def make_groups_that_may_sleep():
    """A real model's configuration would import the model, and with it vLLM's own kernels."""
    model = mock.Mock(
        dtype=torch.bfloat16, enable_sleep_mode=CHECK == "sleep_and_abort", is_moe=False
    )
    with mock.patch.object(get_current_vllm_config(), "model_config", model):
        make_groups()


with started(init_device=make_groups_that_may_sleep):
    graph = VllmGraph(
        distributed.get_tp_group(),
        own_group(),
        lambda: distributed.graph_capture(DEVICE),
        all_reduce=2,
        all_gather=2,
    )
    getattr(graph, CHECK)()

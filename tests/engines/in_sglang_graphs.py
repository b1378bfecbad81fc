"""Checks of a graph that holds SGLang's groups and norm, ahead of its sender of tokens."""

import contextlib
import types
from unittest import mock

import torch

from common import CHECK, IS_SIMULATED, RANK
from graphs import EPS, HIDDEN, SIZES, Graph
from sglang_rank import started


class SglangGraph(Graph):
    def make_layers(self):
        from sglang.srt.layers.layernorm import RMSNorm

        self.norm = RMSNorm(HIDDEN, EPS)
        self.norm.weight.data = self.weight

    def step(self):
        group, x = self.group, self.x
        return [
            *self.norm.forward_with_allreduce_fusion(x, self.residual),
            group.all_reduce(x.clone()),
            group.all_gather(x),
            *group.all_gatherv(x[: SIZES[RANK]], SIZES),
            group.reduce_scatter_along_dim(x, 0),
            group.reduce_scatterv(x, sizes=SIZES),
        ]

    def serve(self):
        from sglang.srt.managers.scheduler_components.output_sender import SenderWrapper

        self.replay()
        SenderWrapper(None).send_output(results := self.on_the_host())
        return results

    @contextlib.contextmanager
    def asleep(self):
        """The scheduler's own manager gets the requests, with no allocator for weights."""
        from sglang.srt.managers import io_struct
        from sglang.srt.managers.scheduler_components import weight_updater

        runner = types.SimpleNamespace(model=torch.nn.Identity())
        manager = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=mock.MagicMock(model_runner=runner),
            draft_worker=None,
            memory_saver_adapter=mock.Mock(enabled=True),
            flush_cache=lambda: True,
            is_fully_idle=lambda **_: True,
        )
        with mock.patch("torch.cuda.synchronize") if IS_SIMULATED else contextlib.nullcontext():
            manager.release_memory_occupation(io_struct.ReleaseMemoryOccupationReqInput())
            yield
            manager.resume_memory_occupation(io_struct.ResumeMemoryOccupationReqInput())


with started(enable_memory_saver=CHECK == "sleep_and_abort") as group:
    from sglang.srt.distributed.parallel_state import graph_capture

    graph = SglangGraph(group, group.jitccl, graph_capture, all_reduce=1, all_gather=1)
    getattr(graph, CHECK)()

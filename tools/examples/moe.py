"""Runs a layer of experts across the ranks, and compares it with transformers' on one rank.

torchrun --nproc-per-node 4 tools/examples/moe.py
"""

import argparse
import os

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm, silu
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import jitccl


class ExpertParallel(nn.Module):  # type: ignore[misc]
    """Has the router of a whole layer, and this rank's share of its experts."""

    def __init__(self, comm: jitccl.Communicator, whole: nn.Module, capacity: int) -> None:
        super().__init__()
        self.comm, self.capacity = comm, capacity
        self.gate, self.experts = whole.gate, whole.experts.num_experts
        own = comm.local_experts(self.experts)
        self.gate_up = nn.Parameter(whole.experts.gate_up_proj[own].detach())
        self.down = nn.Parameter(whole.experts.down_proj[own].detach())

    def forward(self, tokens: Tensor) -> Tensor:
        _, weights, ids = self.gate(tokens)
        got = self.comm.moe_dispatch(
            tokens, ids, weights, experts=self.experts, capacity=self.capacity, grouped=True
        )
        ends = got.expert_counts.cumsum(0, dtype=torch.int32)
        gate, up = grouped_mm(got.tokens, self.gate_up.mT, offs=ends).chunk(2, -1)
        return self.comm.moe_combine(grouped_mm(silu(gate) * up, self.down.mT, offs=ends), got)


def compare(comm: jitccl.Communicator, capacity: int) -> None:
    torch.manual_seed(0)
    config = Qwen3MoeConfig(
        hidden_size=256, moe_intermediate_size=64, num_experts=32, num_experts_per_tok=4
    )
    whole = Qwen3MoeSparseMoeBlock(config).to(comm.device)
    for parameter in whole.parameters():
        nn.init.normal_(parameter, std=0.1)
    layer = ExpertParallel(comm, whole, capacity)

    # Each rank has fewer tokens than the one before.
    counts = [capacity // (rank + 1) for rank in range(comm.world_size)]
    everyones = torch.randn(sum(counts), config.hidden_size).to(comm.device).requires_grad_()
    expected = whole(everyones[None])[0]
    expected.square().sum().backward()

    tokens = everyones.split(counts)[comm.rank].detach().requires_grad_()
    result = layer(tokens)
    result.square().sum().backward()

    own = comm.local_experts(config.num_experts)
    assert everyones.grad is not None
    for name, got, wanted in [
        ("results", result, expected.split(counts)[comm.rank]),
        ("tokens' gradients", tokens.grad, everyones.grad.split(counts)[comm.rank]),
        ("experts' gradients", layer.gate_up.grad, whole.experts.gate_up_proj.grad[own]),
    ]:
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        print(f"rank {comm.rank}: the {name} match\n", end="")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tokens", type=int, default=16, help="the most that a rank has")
arguments = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start it with torchrun")
with jitccl.Communicator.from_env() as communicator:
    if communicator.device != "cpu":
        torch.cuda.set_device(communicator.device)
    compare(communicator, arguments.tokens)

"""Times a decode step with the shapes of Llama-3-8B and random weights. Start it with torchrun.

Only the all-reduce differs between the rivals: the jitccl back end, or PyTorch's symmetric memory.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from torch import Tensor
from torch.nn import functional

import jitccl  # noqa: F401
from torch_timing import start_ranks, time_in_turns

LAYERS, HIDDEN, FEED_FORWARD, HEADS, KV_HEADS, HEAD, CONTEXT = 32, 4096, 14336, 32, 8, 128, 1024

RowParallel = Callable[[Tensor, Tensor], Tensor]
"""The sum over the ranks of an input times a weight."""


def random(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(0, shape[-1] ** -0.5)


class Layer:
    def __init__(self, world: int) -> None:
        self.heads, kv_heads = HEADS // world, KV_HEADS // world
        self.qkv = random((self.heads + 2 * kv_heads) * HEAD, HIDDEN)
        self.cache = random(2, 1, kv_heads, CONTEXT, HEAD)
        self.out = random(HIDDEN, self.heads * HEAD)
        self.gate_up = random(2 * FEED_FORWARD // world, HIDDEN)
        self.down = random(HIDDEN, FEED_FORWARD // world)

    def __call__(self, x: Tensor, row_parallel: RowParallel) -> Tensor:
        qkv = functional.linear(functional.rms_norm(x, (HIDDEN,)), self.qkv).view(1, -1, 1, HEAD)
        self.cache[..., -1:, :] = qkv[:, self.heads :].view(2, 1, -1, 1, HEAD)
        attended = functional.scaled_dot_product_attention(
            qkv[:, : self.heads], *self.cache, enable_gqa=True
        )
        x = x + row_parallel(attended.reshape(1, -1), self.out)
        gate, up = functional.linear(functional.rms_norm(x, (HIDDEN,)), self.gate_up).chunk(2, -1)
        return x + row_parallel(functional.silu(gate) * up, self.down)


def main() -> None:
    group = start_ranks()
    torch.manual_seed(0)
    token = random(1, HIDDEN)
    torch.manual_seed(1 + dist.get_rank())
    layers = [Layer(dist.get_world_size()) for _ in range(LAYERS)]
    ranks = dist.new_group(backend="jitccl")
    shared = symmetric.empty(1, HIDDEN, dtype=token.dtype, device=token.device)
    symmetric.rendezvous(shared, group)

    def through_jitccl(x: Tensor, weight: Tensor) -> Tensor:
        product = x @ weight.t()
        dist.all_reduce(product, group=ranks)
        return product

    def through_symmetric_memory(x: Tensor, weight: Tensor) -> Tensor:
        torch.mm(x, weight.t(), out=shared)
        return torch.ops.symm_mem.one_shot_all_reduce(shared, "sum", group)

    def step(row_parallel: RowParallel) -> Tensor:
        x = token
        for layer in layers:
            x = layer(x, row_parallel)
        return x

    ours, theirs = step(through_jitccl).float(), step(through_symmetric_memory).float()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    times = time_in_turns([lambda: step(through_jitccl), lambda: step(through_symmetric_memory)], 2)
    if dist.get_rank() == 0:
        rates = "jitccl {:.1f}, symmetric memory {:.1f}".format(*(1e6 / us for us in times))
        print(f"{dist.get_world_size()} ranks, tokens a second: {rates}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""Decodes with a tensor-parallel Llama under a CUDA graph, and compares with the unsharded model.

torchrun --nproc-per-node 2 tools/examples/llama.py [--checkpoint NAME_OR_FOLDER]
"""

import argparse
import copy
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

import jitccl

PROMPT_TOKENS = 8
# The first have their outputs split, and the second their inputs, so that those need a sum.
SPLIT_OUTPUT = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
SPLIT_INPUT = ("o_proj", "down_proj")


def load(checkpoint: str | None, dtype: torch.dtype) -> Any:
    if checkpoint is not None:
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
        if not isinstance(model, LlamaForCausalLM):
            sys.exit(f"{checkpoint} is a {type(model).__name__}, not a Llama")
        return model.eval()
    sizes = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 768}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes, **heads)).to(dtype).eval()


def shard(whole: Any, comm: jitccl.Communicator) -> Any:
    """This rank's heads and hidden units. Attention finds its number of heads from the weights."""
    for size in ("num_key_value_heads", "intermediate_size"):
        if getattr(whole.config, size) % comm.world_size != 0:
            sys.exit(f"{comm.world_size} ranks cannot share {size} = {getattr(whole.config, size)}")

    def part(weight: torch.Tensor, dim: int) -> torch.nn.Parameter:
        return torch.nn.Parameter(weight.chunk(comm.world_size, dim)[comm.rank].clone())

    model = copy.deepcopy(whole)
    for name, layer in model.named_modules():
        if name.endswith(SPLIT_OUTPUT):
            layer.weight = part(layer.weight, 0)
            layer.bias = None if layer.bias is None else part(layer.bias, 0)
        elif name.endswith(SPLIT_INPUT):
            layer.weight = part(layer.weight, 1)
            layer.bias = layer.bias if comm.rank == 0 else None
            layer.register_forward_hook(lambda _, __, partial: comm.all_reduce(partial, partial))
    return model


class Decoder:
    """Takes one token at a time. Its tensors stay in place, so a step can be replayed."""

    def __init__(self, model: Any, length: int) -> None:
        self.model = model
        self.places = torch.arange(length, device=model.device)
        self.position = torch.zeros(1, dtype=torch.long, device=model.device)
        self.token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.cache: dict[int, torch.Tensor] = {}

    def update(self, key: torch.Tensor, value: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        """What attention asks of its cache."""
        if layer not in self.cache:
            self.cache[layer] = key.new_zeros(2, 1, key.shape[1], len(self.places), key.shape[3])
        return self.cache[layer].index_copy_(3, self.position, torch.stack([key, value])).unbind()

    def step(self) -> torch.Tensor:
        body = self.model.model
        hidden = body.embed_tokens(self.token)
        rotation = body.rotary_emb(hidden, self.position[None])
        mask = (
            torch.where(self.places <= self.position, 0, -torch.inf)
            .to(hidden.dtype)
            .view(1, 1, 1, -1)
        )
        for layer in body.layers:
            hidden = layer(
                hidden, attention_mask=mask, position_embeddings=rotation, past_key_values=self
            )
        return self.model.lm_head(body.norm(hidden))[0, 0]


def as_graph(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits.clone()

    return replay


def decode(model: Any, tokens: list[int], count: int) -> torch.Tensor:
    """Appends `count` greedy tokens, and returns the logits at every position but the last."""
    decoder = Decoder(model, len(tokens) + count)
    step = as_graph(decoder.step) if model.device.type == "cuda" else decoder.step
    logits = []
    for position in range(len(tokens) + count - 1):
        decoder.position.fill_(position)
        decoder.token.fill_(tokens[position])
        logits.append(step())
        if position + 1 == len(tokens):
            tokens.append(int(logits[-1].argmax()))
    return torch.stack(logits)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="by default, a small model with random weights")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ or arguments.tokens < 1:
        parser.error("start it with torchrun, and ask for at least one token")

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    with torch.no_grad(), jitccl.Communicator.from_process_group() as comm:
        whole = load(arguments.checkpoint, getattr(torch, arguments.dtype)).to(comm.device)
        tokens = torch.randint(whole.config.vocab_size, (PROMPT_TOKENS,)).tolist()
        got = decode(shard(whole, comm), tokens, arguments.tokens).float()
        comm.synchronize()
        expected = whole(torch.tensor([tokens[:-1]], device=comm.device)).logits[0].float()
    dist.destroy_process_group()

    error, largest = float((got - expected).abs().max()), float(expected.abs().max())
    matches = error <= largest * (1e-4 if arguments.dtype == "float32" else 5e-2)
    print(
        f"rank {comm.rank} of {comm.world_size} on {comm.device_name}: the logits "
        f"{'match' if matches else 'differ'}, "
        f"with errors up to {error:.1e} in values up to {largest:.1f}"
    )
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())

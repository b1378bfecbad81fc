"""Generates text with vLLM's model, its weight loader and its compiler, but not its scheduler.

The wheel has no attention for the CPU, so that is plain PyTorch here.
"""

import json
import os
from pathlib import Path

import torch
import vllm.ir
from transformers import AutoTokenizer
from vllm.config import CompilationMode, CUDAGraphMode, ModelConfig, ParallelConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import utils
from vllm.model_executor.model_loader import get_model
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend

from common import CHECK, MODEL, NEW_TOKENS, QUESTION, RANK, WORLD, counted_step
from vllm_rank import own_group, started


class PlainAttention:
    """It serves one sequence. Its metadata is the position of the step's first token."""

    supports_quant_query_input = False

    def __init__(self, _heads, _head_size, scale, *_, **__):
        self.scale, self.seen = scale, None

    def process_weights_after_loading(self, _dtype):
        pass

    def forward(self, _layer, query, key, value, _cache, first, output, **_):
        new = torch.stack([key, value])
        self.seen = torch.cat([self.seen, new], 1) if first else new
        visible = torch.ones(len(query), self.seen.shape[1], dtype=torch.bool).tril(first)
        by_heads = [it.transpose(0, 1) for it in (query, *self.seen)]
        result = torch.nn.functional.scaled_dot_product_attention(
            *by_heads, visible, scale=self.scale, enable_gqa=True
        )
        output.copy_(result.transpose(0, 1))


class PlainBackend(AttentionBackend):
    get_name = staticmethod(lambda: "CUSTOM")
    get_impl_cls = staticmethod(lambda: PlainAttention)


def step(config, model, tokens, first):
    """The scores of the token that follows."""
    with set_forward_context(first, config, slot_mapping={}):
        hidden = model(torch.tensor(tokens), torch.arange(first, first + len(tokens)))
    return model.compute_logits(hidden[-1:])[0].log_softmax(-1)


def generate(config):
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), get_model(vllm_config=config)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    counters = own_group().comm.counters() if WORLD > 1 else None
    step(config, model, [0] * 8, 0)  # This is the engine's warm-up, in which Inductor compiles.

    # Two sums in each layer and the embedding's are each followed by a norm.
    norms = 2 * config.model_config.hf_config.num_hidden_layers + 1
    calls = {"all_reduce_rmsnorm": norms, "all_gather": 1} if WORLD > 1 else {}
    tokens, scores, first = list(prompt), [], 0
    for _ in range(NEW_TOKENS):
        with counted_step(**calls):
            score, token = step(config, model, tokens[first:], first).max(-1)
        first = len(tokens)
        tokens.append(int(token))
        scores.append(float(score))
    assert WORLD == 1 or own_group().comm.counters() == counters
    if RANK == 0:
        result = {"text": tokenizer.decode(tokens[len(prompt) :]), "scores": scores}
        Path(os.environ["RESULT"]).write_text(json.dumps(result))


current_platform.get_attn_backend_cls = lambda *_, **__: "__main__.PlainBackend"
utils.cpu_ops._supports_onednn = False
# The lone rank is the reference, so it runs eagerly.
mode = CompilationMode.VLLM_COMPILE if WORLD > 1 else CompilationMode.NONE
with started(
    {
        "mode": mode,
        "cudagraph_mode": CUDAGraphMode.NONE,
        "backend": "inductor",
        "compile_sizes": [],
    },
    # In bf16, each rank would round its own part of a sum, which could change a close choice.
    model_config=ModelConfig(MODEL, dtype="float32", max_model_len=256),
    parallel_config=ParallelConfig(tensor_parallel_size=WORLD, distributed_executor_backend="mp"),
) as config:
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    globals()[CHECK](config)

"""Answers a prompt with a Llama that transformers shards over the ranks.

torchrun --nproc-per-node 3 tools/examples/llama.py "Why is the sky blue?"
"""

import argparse
import os

import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import jitccl  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt")
parser.add_argument(
    "--checkpoint",
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    help="a name or a folder; the ranks must share its key-value heads evenly, and this one has 3",
)
parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
arguments = parser.parse_args()
if "LOCAL_RANK" not in os.environ:
    parser.error("start it with torchrun")

dist.init_process_group("jitccl")

sharding = DistributedConfig(tp_size=dist.get_world_size())
model = AutoModelForCausalLM.from_pretrained(
    arguments.checkpoint, dtype=arguments.dtype, distributed_config=sharding
)
tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
if tokenizer.chat_template:
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
else:
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
tokens = model.generate(**prompt.to(model.device), max_new_tokens=arguments.tokens, do_sample=False)
if dist.get_rank() == 0:
    print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))
dist.destroy_process_group()

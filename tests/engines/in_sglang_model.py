"""Generates text with SGLang's own engine: its tokenizer, its schedulers and its Llama.

The engine starts a process for each rank, which imports this file again. With no kernels for the
CPU, its layers run what they have in PyTorch.
"""

import json
import os
from pathlib import Path
from unittest import mock

from common import MODEL, NEW_TOKENS, QUESTION, WORLD, compiling_nothing, counted_step
from sglang_rank import do_without_a_gpu


def generate():
    import sglang

    engine = sglang.Engine(
        model_path=MODEL,
        tp_size=WORLD,
        # In bf16, each rank would round its own part of a sum, which could change a close choice.
        dtype="float32",
        device="cpu",
        attention_backend="torch_native",
        disable_custom_all_reduce=True,
        context_length=256,
        max_total_tokens=256,
        host="127.0.0.1",
    )
    try:
        chat = [{"role": "user", "content": QUESTION}]
        tokenizer = engine.tokenizer_manager.tokenizer
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        greedy = {"temperature": 0, "max_new_tokens": NEW_TOKENS}
        reply = engine.generate(input_ids=prompt, sampling_params=greedy, return_logprob=True)
    finally:
        engine.shutdown()
    scores = [score for score, *_ in reply["meta_info"]["output_token_logprobs"]]
    Path(os.environ["RESULT"]).write_text(json.dumps({"text": reply["text"], "scores": scores}))


def count_each_step():
    from sglang.srt.distributed import get_tp_group
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward = ModelRunner.forward

    def counted(runner, *args, **kwargs):
        # Each layer has two sums. The last of all is not fused, and nor is the embedding's.
        norms = 2 * runner.model_config.num_hidden_layers - 1
        with (
            compiling_nothing(get_tp_group().jitccl.comm),
            counted_step(all_reduce_rmsnorm=norms, all_reduce=2, all_gather=1),
        ):
            return forward(runner, *args, **kwargs)

    ModelRunner.forward = counted


if __name__ == "__main__":
    generate()
else:
    do_without_a_gpu()
    # Without the kernels there are no threads to bind.
    mock.patch("sglang.srt.distributed.bootstrap._bind_threads_if_cpu").start()
    if WORLD > 1:
        count_each_step()

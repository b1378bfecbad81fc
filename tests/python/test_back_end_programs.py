"""Whole programs on the back end: how they start, and how they end."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from ranks import IS_SIMULATED, needs_gpu, needs_simulator
from tensors import needs_device, torch

pytestmark = needs_device
HERE = Path(__file__).parent

PROGRAM = """
import jitccl, sys, time
assert "torch" not in sys.modules
import datetime, torch, torch.distributed as dist
rank, device = int(sys.argv[2]), torch.device(sys.argv[3])
dist.init_process_group("jitccl", sys.argv[1], datetime.timedelta(seconds=60), 2, rank)
dist.all_reduce(x := torch.ones(2, device=device))
assert x.tolist() == [2, 2]
"""


def run_both(body, device="cpu" if IS_SIMULATED else "cuda:0", **variables):
    with socket.create_server(("127.0.0.1", 0)) as free:
        store = f"tcp://127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", PROGRAM + body, store]
    ranks = [
        subprocess.Popen(
            ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", *command, str(rank), device],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ
            | {"JITCCL_WORKSPACE_SIZE": "4M"}
            | {name: value.format(rank=rank) for name, value in variables.items()},
        )
        for rank in range(2)
    ]
    try:
        return [(rank.communicate(timeout=50)[1], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_failure_that_no_call_raises_ends_the_process():
    body = "dist.all_reduce(torch.ones(2 + rank, device=device), async_op=True)\ntime.sleep(100)"
    for text, status in run_both(body):
        assert status == -signal.SIGABRT
        assert "of a process group ends" in text


def test_first_sends_may_come_before_their_receives_and_groups_abort_in_any_order():
    body = """
sent = dist.isend(x + rank, 1 - rank)
time.sleep(0.2)
dist.recv(y := x * 0, 1 - rank)
sent.wait()
assert y.tolist() == [3 - rank] * 2
groups = [dist.new_group(), dist.new_group()]
[dist.all_reduce(x, group=group) for group in groups]
if rank == 0:
    dist.all_reduce(x, group=groups[0], async_op=True)
time.sleep(0.5 + rank)
dist.distributed_c10d._abort_process_group()
"""
    for text, status in run_both(body):
        assert status == 0, text


@needs_gpu
def test_across_nodes_a_pending_irecv_holds_up_no_first_use():
    body = """
y, message = torch.tensor([3, 4 + rank]).to(device), x + rank
(dist.send if rank else dist.recv)(message, 1 - rank)
torch.cuda.synchronize()
work = None if rank else dist.irecv(x, 1)
dist.all_reduce(y)
dist.all_reduce(y, group=dist.new_group())
assert y.tolist() == [12, 18] and (rank or not work.is_completed())
dist.barrier()
dist.send(message, 0) if rank else work.wait()
assert x.tolist() == [3 - rank] * 2
dist.all_reduce(y)
assert y.tolist() == [24, 36]
dist.destroy_process_group()
"""
    for text, status in run_both(body, JITCCL_NODE="node{rank}", NCCL_HOSTID="host{rank}"):
        assert status == 0, text


def test_an_exception_ends_a_program_whose_calls_would_never_end():
    body = """
if rank == 0:
    dist.all_reduce(x, async_op=True)
    dist.irecv(x.clone(), 1)
time.sleep(0.2 + rank)
raise KeyError
"""
    for text, status in run_both(body):
        assert status == 1, text


def test_cpu_tensors_go_to_gloo_outside_the_simulator():
    body = """
dist.all_gather_into_tensor(y := torch.zeros(4), x + rank)
dist.all_gather_object(ranks := [None, None], rank)
both = [dist.P2POp(dist.isend, y[:2] * rank, 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
[work.wait() for work in dist.batch_isend_irecv(both)]
assert (y.tolist(), ranks, x.tolist()) == ([2, 2, 3, 3], [0, 1], [2 - 2 * rank] * 2)
assert dist.group.WORLD.routes.lane_in_use() is None
dist.barrier()
dist.destroy_process_group()
"""
    for text, status in run_both(body, "cpu", JITCCL_DEVICE="auto"):
        assert status == 0, text


@needs_simulator
def test_a_sample_of_pytorchs_own_suite():
    pytest.importorskip("expecttest")
    sample = "batch_isend|div_uneven_inputs|parity_powerSGD|unequal_split|coalescing_m|_v_cuda"
    command = [sys.executable, HERE / "pytorch_suite.py", "nccl", sample]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_simulator  # Transformers gives each rank a GPU of its own.
def test_the_sharded_llama_gives_the_text_of_the_whole_one(tmp_path):
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{it}": it for it in range(64)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.save_pretrained(tmp_path)
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=4, initializer_range=0.5, eos_token_id=None
    )
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 9]]), max_new_tokens=6, do_sample=False)[0, 2:]
    assert len(set(expected.tolist())) > 2

    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={20000 + os.getpid() % 10000}"]
    example = [HERE.parents[1] / "tools/examples/llama.py", "w5 w9", "--tokens=6"]
    text = subprocess.check_output([*launcher, *example, f"--checkpoint={tmp_path}"], text=True)
    assert text.strip() == tokenizer.decode(expected)

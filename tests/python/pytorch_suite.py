"""Runs the distributed tests that PyTorch ships on the back end, in the simulator.

    python tests/python/pytorch_suite.py {nccl,jitccl} [PATTERN]

With `nccl` the suite picks the tests that it would run for NCCL, and with `jitccl` those for any
other back end. Either way every group is jitccl's, and what the tests put on a GPU goes to the CPU.
"""

import collections
import contextlib
import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import time
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

WORLD = 3
SECONDS_A_TEST = 90
LEFT_OUT = {
    "SyncBatchNorm|sync_bn|ddp_inference": "PyTorch has SyncBatchNorm only on a GPU",
    "apply_optim_in_backward|native_mixed_precision": "it needs a GPU's streams or events",
    "ddp_device$|logging_data_gpu": "it checks that tensors are on a GPU",
    "ddp_uneven_inputs$": "its convolutions take too long on a CPU",
    "test_get_backend$|nccl_high_priority_stream": "it asks for NCCL by name",
    "monitored_barrier_allreduce_hang": "it expects NCCL's words for a timeout",
    "ddp_profiling_torch_profiler": "it expects the profiler's events to be asynchronous",
}
os.environ.setdefault("JITCCL_DEVICE", "sim:sm90")
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", JITCCL_WORKSPACE_SIZE="8M")
os.environ.update(WORLD_SIZE=str(WORLD), TORCH_NCCL_ASYNC_ERROR_HANDLING="0")

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# The back end is imported once, before the ranks are forked.
import jitccl._process_group  # noqa: E402, F401


def on_cpu(device):
    is_gpu = type(device) is int or str(device).startswith("cuda")
    return "cpu" if is_gpu else device


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.cuda:
            return args[0].clone()
        if function is torch.Tensor.to and len(args) > 1 and not torch.is_tensor(args[1]):
            args = (args[0], on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = on_cpu(kwargs["device"])
        return function(*args, **kwargs)


def change_arguments(owner, name, **changes):
    original = getattr(owner, name)
    signature = inspect.signature(original)

    def changed(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        for parameter in changes.keys() & bound.arguments.keys():
            bound.arguments[parameter] = changes[parameter](bound.arguments[parameter])
        return original(*bound.args, **bound.kwargs)

    setattr(owner, name, changed)


def load_suite(backend):
    os.environ["BACKEND"] = backend
    from torch.testing._internal import common_distributed as common

    for feature in common.DistTestCases.backend_feature.values():
        feature.add("jitccl")
    common.DistTestCases.skip_collective["sendrecv anysource"].add("jitccl")
    common.skip_if_no_gpu = common.skip_if_small_worldsize = lambda test: test
    for name in ("skip_if_lt_x_gpu", "nccl_skip_if_lt_x_gpu", "require_n_gpus_for_nccl_backend"):
        setattr(common, name, lambda *_: lambda test: test)
    common.requires_nccl_version = lambda *_: lambda test: test
    common.init_multigpu_helper = lambda world, _: {rank: [rank] for rank in range(world)}
    for name in ("set_device", "synchronize"):
        setattr(torch.cuda, name, lambda *_, **__: None)
    torch.cuda.device = lambda _: contextlib.nullcontext()
    torch.cuda.current_device = lambda: "cpu"
    move = torch.nn.Module.to
    torch.nn.Module.to = lambda self, *to, **more: move(self, *map(on_cpu, to), **more)
    none = {"device_ids": lambda _: None, "output_device": lambda _: None}
    change_arguments(torch.nn.parallel.DistributedDataParallel, "__init__", **none)
    for name in ("init_process_group", "new_group"):
        change_arguments(dist, name, backend=lambda it: "jitccl" if it == "nccl" else it)

    is_there, dist.is_nccl_available = dist.is_nccl_available, lambda: True
    from torch.testing._internal.distributed import distributed_test as suite

    dist.is_nccl_available = is_there
    return type("Suite", (suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})


def run_rank(suite, name, rank, folder):
    """Leaves the outcome in a file."""
    os.environ["TEMP_DIR"] = str(folder)
    for stream in (1, 2):
        os.dup2(os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    case = suite(name)
    case.rank, case.file_name = rank, str(folder / "store")
    dist.init_process_group("jitccl", case.init_method, timedelta(seconds=60), WORLD, rank)
    try:
        with OnCpu():
            getattr(suite, name)(case)
        outcome = "passed"
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
    except (unittest.SkipTest, SystemExit) as reason:
        outcome = f"skipped: {reason}"
    except Exception as error:
        outcome = f"failed: {error!r:.200}\n{traceback.format_exc()}"
    (folder / f"next{rank}").write_text(outcome)
    (folder / f"next{rank}").rename(folder / f"outcome{rank}")


def run_test(suite, name):
    for pattern, reason in LEFT_OUT.items():
        if re.search(pattern, name):
            return f"left out: {reason}"
    if reason := getattr(getattr(suite, name), "__unittest_skip_why__", None):
        return f"skipped: {reason}"
    with tempfile.TemporaryDirectory() as made:
        folder = Path(made)
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir()
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=run_rank, args=(suite, name, it, folder)) for it in range(WORLD)]
        for rank in ranks:
            rank.start()
        end = time.monotonic() + SECONDS_A_TEST
        try:
            while time.monotonic() < end:
                is_over = not any(rank.is_alive() for rank in ranks)
                outcomes = [file.read_text() for file in folder.glob("outcome*")]
                if others := [outcome for outcome in outcomes if outcome != "passed"]:
                    return others[0]
                if is_over:
                    return "passed" if len(outcomes) == WORLD else "failed: a rank died"
                time.sleep(0.02)
            return "failed: it did not end"
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def main(backend, pattern=""):
    suite = load_suite(backend)
    counts = collections.Counter()
    for name in filter(re.compile(f"^test_.*({pattern})").search, dir(suite)):
        outcome = run_test(suite, name)
        counts[outcome.partition(":")[0]] += 1
        print(name, outcome, flush=True)
    print(dict(counts))
    return counts["failed"] != 0 or counts["passed"] == 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

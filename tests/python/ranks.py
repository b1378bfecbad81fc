"""Runs test bodies on ranks: two processes with PyTorch, or threads with NumPy."""

import importlib
import multiprocessing
import os
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest

import jitccl

os.environ.setdefault("JITCCL_DEVICE", "sim:sm90")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
IS_SIMULATED = os.environ["JITCCL_DEVICE"].startswith("sim")
WORLD = 2
OPTIONS = {"workspace_bytes": 4 << 20, "timeout": 30}

NEEDS_GPU = "needs a GPU"
NEEDS_SIMULATOR = "NumPy arrays need the simulator"  # The run on the simulator has these tests.
SEES_NO_GPU = "PyTorch sees no GPU"
DEVICE_REASONS = (NEEDS_GPU, NEEDS_SIMULATOR, SEES_NO_GPU)

needs_gpu = pytest.mark.skipif(IS_SIMULATED, reason=NEEDS_GPU)
needs_simulator = pytest.mark.skipif(not IS_SIMULATED, reason=NEEDS_SIMULATOR)


def on_threads(world, body, **options):
    """Returns each rank's `body(comm)`."""
    group = jitccl.Communicator.unique_group()

    def run(rank):
        with jitccl.Communicator.join(group, rank, world, **(OPTIONS | options)) as comm:
            return body(comm)

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(run, range(world)))


def on_processes(body):
    """Makes a test of `body(comm)`."""

    def test(processes):
        processes.run(body.__module__, body.__name__)

    test.body = body
    return test


def serve(rank, store, pipe):
    os.environ.update(NCCL_HOSTID=f"host{rank}", PYTORCH_ALLOC_CONF="expandable_segments:True")
    import torch
    import torch.distributed as dist

    if not IS_SIMULATED:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=WORLD)
    with jitccl.Communicator.from_process_group(**OPTIONS) as comm:
        for module, name in iter(pipe.recv, None):
            try:
                torch.manual_seed(1)
                getattr(importlib.import_module(module), name).body(comm)
                comm.synchronize()
                pipe.send("")
            except BaseException:
                pipe.send(f"rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Processes:
    """They last for many tests, since importing PyTorch is slow."""

    def __init__(self, store):
        context = multiprocessing.get_context("spawn")
        self.pipes, ends = zip(*(context.Pipe() for _ in range(WORLD)), strict=True)
        self.workers = [
            context.Process(target=serve, args=(rank, store, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for worker, end in zip(self.workers, ends, strict=True):
            worker.start()
            end.close()

    def run(self, module, name):
        for pipe in self.pipes:
            pipe.send((module, name))
        failures = [pipe.recv() if pipe.poll(300) else "no answer" for pipe in self.pipes]
        if any(failures):
            pytest.fail("\n".join(failures), pytrace=False)

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)
        for worker in self.workers:
            worker.join(30)
            assert worker.exitcode == 0

"""Runs test bodies on ranks: processes with PyTorch, or threads with NumPy."""

import importlib
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import jitccl

os.environ.setdefault("JITCCL_DEVICE", "sim:sm90")
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
IS_SIMULATED = os.environ["JITCCL_DEVICE"].startswith("sim")
WORLD = 2
BACK_END_WORLD = 4
OPTIONS = {"workspace_bytes": 4 << 20, "timeout": 30}

NEEDS_GPU = "needs a GPU"
NEEDS_SIMULATOR = "needs the simulator"  # The run on the simulator has these tests.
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


def on_back_end(body):
    """Makes a test of `body(device)`, in processes whose default group is jitccl's."""

    def test(back_end):
        back_end.run(body.__module__, body.__name__)

    test.body = body
    return test


def start_torch(rank):
    os.environ.update(NCCL_HOSTID=f"host{rank}", PYTORCH_ALLOC_CONF="expandable_segments:True")
    import torch

    if not IS_SIMULATED:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    return torch


def answer(pipe, run):
    for module, name in iter(pipe.recv, None):
        try:
            sys.modules["torch"].manual_seed(1)
            run(getattr(importlib.import_module(module), name).body)
            pipe.send("")
        except BaseException:
            pipe.send(traceback.format_exc())


def serve_communicator(rank, world, store, pipe):
    dist = start_torch(rank).distributed
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world)
    with jitccl.Communicator.from_process_group(**OPTIONS) as comm:
        answer(pipe, lambda body: (body(comm), comm.synchronize()))
    dist.destroy_process_group()


def serve_back_end(rank, world, store, pipe):
    os.environ["JITCCL_WORKSPACE_SIZE"] = "4M"
    torch = start_torch(rank)
    dist = torch.distributed
    timeout = timedelta(seconds=60)
    dist.init_process_group("jitccl", f"file://{store}", timeout, world, rank)
    device = torch.device("cpu" if IS_SIMULATED else f"cuda:{torch.cuda.current_device()}")
    answer(pipe, lambda body: (body(device), dist.barrier()))
    dist.destroy_process_group()


class Processes:
    """They last for many tests, since importing PyTorch is slow."""

    def __init__(self, serve, world, store):
        context = multiprocessing.get_context("spawn")
        self.pipes, ends = zip(*(context.Pipe() for _ in range(world)), strict=True)
        self.workers = [
            context.Process(target=serve, args=(rank, world, store, end), daemon=True)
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
            told = [f"rank {rank}: {text}" for rank, text in enumerate(failures) if text]
            pytest.fail("\n".join(told), pytrace=False)

    def close(self):
        for pipe in self.pipes:
            pipe.send(None)
        for worker in self.workers:
            worker.join(30)
            assert worker.exitcode == 0

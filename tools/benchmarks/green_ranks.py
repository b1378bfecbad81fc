"""Ranks as threads, each on a green context of one GPU, and the timing of their CUDA graphs."""

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from cuda.bindings import driver

T = TypeVar("T")
Enqueue = Callable[[int], object]
"""Enqueues a call of the given rank on its stream."""


def checked(returned: Sequence[Any]) -> Any:
    """What a function of cuda.bindings returns beside its status."""
    status, *values = returned
    if status != 0:
        raise RuntimeError(status.name)
    return values[0] if len(values) == 1 else values


class GreenRanks:
    def __init__(self, world: int) -> None:
        torch.cuda.synchronize()  # This starts the driver.
        device = checked(driver.cuCtxGetDevice())
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        whole = checked(driver.cuDeviceGetDevResource(device, kind))
        self.world = world
        self.multiprocessors: int = whole.sm.smCount // world // 8 * 8
        # With flag 1, the parts need not be able to launch clusters.
        for flags in (0, 1):
            split = driver.cuDevSmResourceSplitByCount(world, whole, flags, self.multiprocessors)
            parts, made, _ = checked(split)
            if made == world:
                break
        self._graphs: list[Any] = []  # They own the arguments of captured launches.
        self._threads = [ThreadPoolExecutor(1) for _ in range(world)]
        self.streams = self._in_turn(lambda rank: _enter(device, parts[rank]))
        self._events = self.each(lambda _: [checked(driver.cuEventCreate(0)) for _ in range(2)])

    def each(self, work: Callable[[int], T]) -> list[T]:
        """Runs `work(rank)` on all ranks' threads at once."""
        started = [thread.submit(work, rank) for rank, thread in enumerate(self._threads)]
        return [it.result() for it in started]

    def capture(self, rank: int, enqueue: Enqueue) -> Any:
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        checked(driver.cuStreamBeginCapture(self.streams[rank], relaxed))
        enqueue(rank)
        return checked(driver.cuStreamEndCapture(self.streams[rank]))

    def time(self, enqueue: Enqueue, calls: int, replays: int) -> float:
        """Microseconds a call: the median over the replays of the slowest rank's time."""

        def repeated(rank: int) -> None:
            for _ in range(calls):
                enqueue(rank)

        def replay_twice(rank: int) -> None:
            # The first replay hides how far apart the ranks start.
            for event in self._events[rank]:
                checked(driver.cuGraphLaunch(graphs[rank], self.streams[rank]))
                checked(driver.cuEventRecord(event, self.streams[rank]))

        graphs = self._instantiate(repeated)
        times = []
        for _ in range(replays):
            self._in_turn(replay_twice)
            self._synchronize()
            times.append(max(checked(driver.cuEventElapsedTime(*it)) for it in self._events))
        self._destroy(graphs)
        return float(statistics.median(times)) * 1000 / calls

    def replay_once(self, enqueue: Enqueue) -> None:
        graphs = self._instantiate(enqueue)
        self._in_turn(lambda rank: checked(driver.cuGraphLaunch(graphs[rank], self.streams[rank])))
        self._synchronize()
        self._destroy(graphs)

    def launches_of(self, enqueue: Enqueue) -> list[list[Any]]:
        """The parameters of each rank's kernels, which `launcher` can give other shapes."""

        def captured(rank: int) -> list[Any]:
            self._graphs.append(graph := self.capture(rank, enqueue))
            _, count = checked(driver.cuGraphGetNodes(graph, 0))
            nodes, _ = checked(driver.cuGraphGetNodes(graph, count))
            return [checked(driver.cuGraphKernelNodeGetParams(it)) for it in nodes]

        return self.each(captured)

    def launcher(
        self, rank: int, kernel: Any, blocks: int, threads: int, pdl: bool, shared_bytes: int = 0
    ) -> Any:
        """A function that takes the kernel's arguments, and launches it."""
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = int(pdl)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.hStream, config.attrs, config.numAttrs = self.streams[rank], [early], 1
        return lambda arguments: checked(driver.cuLaunchKernelEx(config, kernel, arguments, 0))

    def _in_turn(self, work: Callable[[int], T]) -> list[T]:
        """Threads that ask the driver at the same moment can be given the same hardware queue."""
        return [thread.submit(work, rank).result() for rank, thread in enumerate(self._threads)]

    def _instantiate(self, enqueue: Enqueue) -> list[Any]:
        def instantiate(rank: int) -> Any:
            ready = checked(driver.cuGraphInstantiate(graphs[rank], 0))
            checked(driver.cuGraphDestroy(graphs[rank]))
            checked(driver.cuGraphUpload(ready, self.streams[rank]))
            checked(driver.cuStreamSynchronize(self.streams[rank]))
            return ready

        torch.cuda.synchronize()
        graphs = self.each(lambda rank: self.capture(rank, enqueue))
        return self._in_turn(instantiate)

    def _synchronize(self) -> None:
        self.each(lambda rank: checked(driver.cuStreamSynchronize(self.streams[rank])))

    def _destroy(self, graphs: list[Any]) -> None:
        self.each(lambda rank: checked(driver.cuGraphExecDestroy(graphs[rank])))


def _enter(device: Any, part: Any) -> Any:
    """Makes a green context and a stream current on this thread, and returns the stream."""
    description = checked(driver.cuDevResourceGenerateDesc([part], 1))
    flags = driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    green = checked(driver.cuGreenCtxCreate(description, device, flags))
    checked(driver.cuCtxSetCurrent(checked(driver.cuCtxFromGreenCtx(green))))
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    torch.cuda.set_stream(torch.cuda.ExternalStream(int(stream)))
    return stream

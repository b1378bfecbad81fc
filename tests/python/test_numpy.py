"""The package on NumPy arrays. Its ranks are threads, which would hang if a call kept the GIL."""

import gc
import json
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest

import jitccl
from ranks import needs_simulator, on_threads

pytestmark = needs_simulator


def data(rank, shape=(6, 12), dtype=np.float32):
    return np.random.default_rng(rank).integers(-9, 9, shape).astype(dtype)


def read_only(x):
    return np.broadcast_to(x, x.shape)


class Foreign:
    """An array of another library, which only DLPack describes."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


def test_every_collective_gives_what_numpy_does():
    def body(comm):
        rank, x, every = comm.rank, data(comm.rank), [data(peer) for peer in range(3)]
        equal = np.testing.assert_array_equal
        equal(comm.all_reduce(x), sum(every))
        equal(comm.all_reduce(x, op="max"), np.max(every, 0))
        equal(comm.all_gather(x, dim=-1), np.concatenate(every, 1))
        equal(comm.reduce_scatter(x, dim=1), np.split(sum(every), 3, 1)[rank])
        equal(comm.all_to_all(x), np.concatenate([np.split(one, 3)[rank] for one in every]))
        equal(comm.broadcast(x, root=2), every[2])
        equal(comm.send_recv(x, to=(rank + 1) % 3, source=(rank - 1) % 3), every[rank - 1])
        equal(comm.all_gather(np.array(rank, np.int64)), [0, 1, 2])
        assert comm.all_reduce(np.zeros((0, 3), np.float32)).shape == (0, 3)
        equal(comm.all_reduce(read_only(x), Foreign(np.empty_like(x))).array, sum(every))
        comm.barrier()
        if rank == 0:
            comm.send(x, 2)
        if rank == 2:
            equal(comm.recv(np.empty_like(x), 0), every[0])
        assert comm.all_reduce(x, x) is x
        equal(x, sum(every))

    on_threads(3, body)


def test_a_registered_array_outlives_its_communicator_and_its_first_reference():
    def body(comm):
        x = comm.empty(2, 4, dtype=np.float32)
        x[...] = comm.rank + 1
        return comm.all_reduce(x, x)[1]

    rows = on_threads(2, body)
    gc.collect()
    assert [row.tolist() for row in rows] == [[3] * 4] * 2


@pytest.mark.parametrize("schedule", ["ring", "pipeline"])
def test_a_chunk_outlives_its_scratch_memory_and_its_communicator(schedule):
    def body(comm):
        kept = []

        def multiply(chunk):
            chunk.tensor[...] = 7
            kept.append(chunk.tensor)

        # The second call needs more scratch memory than the first has left.
        for rows in (4, 4096):
            comm.overlap_gemm_reduce_scatter(data(0, (rows, 32)), multiply, schedule=schedule)
        return kept

    chunks = [chunk for kept in on_threads(2, body) for chunk in kept]
    gc.collect()
    assert {value for chunk in chunks for value in np.unique(chunk)} == {7}


def test_lent_memory_is_held_until_it_is_reclaimed():
    def body(comm):
        x = comm.empty(64, dtype=np.float32)[:32]  # Peers cannot map what NumPy allocates.
        lent = weakref.ref(x)
        comm.register(x)
        del x
        is_held = lent() is not None
        comm.reclaim()
        return is_held, lent()

    assert on_threads(2, body) == [(True, None)] * 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c, x: c.all_reduce(x.T), "input is not contiguous: it has strides (1, 12)"),
        (lambda c, x: c.all_reduce(x, x.astype(np.float16)), "out has dtype f16, and needs f32"),
        (
            lambda c, x: c.all_reduce(x, x.reshape(12, 6)),
            "out has shape (12, 6), and needs (6, 12)",
        ),
        (lambda c, x: c.all_reduce(x, op="xor"), "all_reduce of f32 does not take bit_xor"),
        (lambda c, x: c.all_reduce(x.astype(np.complex64)), "jitccl cannot compute with"),
        (lambda c, x: c.all_reduce(x, op="median"), "Valid values: sum, avg, max, min"),
        (lambda c, x: c.all_reduce(x, read_only(x)), "read-only"),
        (lambda c, x: c.all_reduce(x, memoryview(x).toreadonly()), "out is read-only"),
        (lambda c, x: c.all_reduce(x, Foreign(read_only(x))), "out is read-only"),
        (lambda c, x: c.all_reduce(x, c.register(read_only(x))), "out is read-only"),
        (lambda c, x: c.recv(read_only(x), 1 - c.rank), "out is read-only"),
        (lambda c, x: c.all_gather_gemm(x[:3], x, gathered=read_only(x)), "gathered is read-only"),
        (
            lambda c, x: c.all_reduce_rmsnorm(x, x[0], residual_out=read_only(x)),
            "residual_out is read-only",
        ),
        (lambda c, x: c.all_reduce(np.ma.masked_less(x, 0)), "input is a masked array"),
        (lambda c, x: c.gemm(x, x, bias=np.ma.masked_less(x[0], 0)), "bias is a masked array"),
        (lambda c, x: c.all_reduce(x.astype(x.dtype.newbyteorder())), "input is not in this"),
        (lambda c, x: c.all_gather(x, x), "needs (12, 12)"),
        (lambda c, x: c.all_gather(x, dim=2), "there is no dimension 2"),
        (lambda c, x: c.reduce_scatter(x[:5]), "2 ranks cannot share evenly"),
        (lambda c, x: c.gemm(x, x[:, :8].copy()), "weight has shape (6, 8), and needs (6, 12)"),
        (
            lambda c, x: c.all_reduce_rmsnorm(x, x),
            "weight has shape (6, 12), and needs 1 row of 12",
        ),
        (lambda c, x: c.all_reduce(x, op=max), "unknown reduction '<built-in function max>'"),
        (lambda c, x: c.gemm(x, x, input_scale=2.0), "input_scale must be a tensor, not float"),
        (lambda c, x: c.gemm_reduce_scatter(x, x, dim=1), "none of the input's leading"),
        (lambda c, x: c.all_gather_gemm(x, x, total=3), "but its input has 6"),
        (lambda c, x: c.send(x, -1), "there is no rank -1"),
        (lambda c, x: c.recv(x, -1), "there is no rank -1"),
        (lambda c, x: c.overlap_all_gather(x[:3], read_only(x), print), "read-only"),
        (lambda c, x: c.empty(-1, dtype=np.uint8), "not the shape"),
    ],
)
def test_a_wrong_argument_is_named(call, words):
    def body(comm):
        with pytest.raises(ValueError) as caught:
            call(comm, data(0))
        assert words in str(caught.value)
        assert caught.value.code == jitccl.ErrorCode.INVALID_ARGUMENT
        assert comm.all_reduce(np.ones(1, np.float32)) == 2

    on_threads(2, body)


@pytest.mark.parametrize("arguments", [lambda x: [x.T], lambda x: [x, read_only(x)]])
def test_a_call_that_one_rank_refuses_does_not_pair_with_its_next(arguments):
    def body(comm):
        x = data(0)
        if comm.rank == 0:
            with pytest.raises(jitccl.ArgumentError):
                comm.all_reduce(*arguments(x))
        with pytest.raises(jitccl.Error) as caught:
            comm.all_reduce(x)
        return caught.value.code, caught.value.rank

    assert on_threads(2, body) == [(jitccl.ErrorCode.MISMATCH, 1), (jitccl.ErrorCode.MISMATCH, 0)]


def test_wrong_options_and_a_closed_communicator_are_errors():
    with pytest.raises(TypeError, match="unknown option 'time_out'"):
        jitccl.Communicator.join("alone", 0, 1, time_out=1)
    with pytest.raises(jitccl.ArgumentError, match="timeout"):
        jitccl.Communicator.join("alone", 0, 1, timeout=float("nan"))
    with pytest.raises(ZeroDivisionError):
        jitccl.Communicator.from_all_gather(0, 1, lambda mine: 1 / 0)
    (comm,) = on_threads(1, lambda comm: comm)
    with pytest.raises(jitccl.ArgumentError, match="closed"):
        comm.barrier()
    with pytest.raises(TypeError, match="not list"):
        comm.all_reduce([1, 2])


def test_a_trace_is_written(tmp_path):
    def body(comm):
        comm.all_reduce(data(comm.rank))
        assert sum(comm.counters().values()) == 1
        return comm.write_trace(tmp_path / "trace.json")

    assert "exposed" in on_threads(2, body, trace=True)[1]
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


def test_the_package_has_the_command_and_looks_for_libraries_among_the_wheels(tmp_path):
    folder = tmp_path / "nvidia" / "cu13" / "lib"
    folder.mkdir(parents=True)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    script = """if True:
        import jitccl, sys
        assert "torch" not in sys.modules
        try: jitccl.Communicator.join("alone", 0, 1, transport="nvshmem")
        except jitccl.Error as error: print(error)"""

    def output(*arguments):
        environment = os.environ | {"PYTHONPATH": paths}
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    assert jitccl.__version__ in output("-m", "jitccl", "--version")
    # The error lists the folders in which every library is sought.
    error = output("-c", script)
    assert str(folder) in error or "needs an NVIDIA GPU" in error

"""Epilogues and kernel templates."""

import inspect

import pytest

import jitccl
from ranks import on_processes
from tensors import equal, every, needs_device, own, torch

pytestmark = needs_device
SCALE_AND_ADD = jitccl.Epilogue(
    "[](float x, i64 i, Tensor<T> bias, float by) { return x * by + bias[i % bias.size()]; }"
)
SHIFT = jitccl.CustomKernel("""
template <class T, int World, int Distance = 0>
JITCCL_ENTRY void shift(Ranks<World>& ranks, Tensor<T> input, Peers<T> output) {
  ranks.put(output.on((ranks.rank() + Distance) % World), input);
}""")


@on_processes
def test_an_epilogue_follows_a_reduction_or_a_gemm(comm):
    inputs, bias = every(comm, 4, 8), every(comm, 8)[0]
    mine, epilogue = inputs[comm.rank], SCALE_AND_ADD(bias, 2)
    comm.prepare("all_reduce", mine.dtype, epilogue=SCALE_AND_ADD)
    compiles = comm.counters()
    equal(comm.all_reduce(mine, epilogue=epilogue), sum(inputs) * 2 + bias)
    assert comm.counters() == compiles
    equal(comm.reduce_scatter(mine, epilogue=epilogue), own(comm, sum(inputs) * 2 + bias))
    weight = every(comm, 8, 8)[0]
    equal(comm.gemm(mine, weight, epilogue=epilogue), mine @ weight.t() * 2 + bias)
    compiled = torch.compile(
        lambda x: comm.all_reduce(x + 1, epilogue=epilogue), backend="aot_eager"
    )
    equal(compiled(mine), (sum(inputs) + 2) * 2 + bias)


@on_processes
def test_a_kernel_template_takes_constants_and_registered_tensors(comm):
    inputs = every(comm, 40)
    out = comm.empty(40, dtype=torch.bfloat16)
    version = out._version
    comm.launch(SHIFT.with_constants(Distance=1)(inputs[comm.rank], out), torch.bfloat16)
    equal(out, inputs[1 - comm.rank])
    assert out._version > version


@on_processes
def test_wrong_arguments_are_refused_by_name(comm):
    mine = every(comm, 8)[comm.rank]
    for arguments, problem in [
        ((mine.float(), 2), r"argument 1 \(Tensor<T> bias\) has dtype f32, and needs bf16"),
        ((mine, mine), "argument 2 .* must be a number"),
        ((mine, "2"), "argument 2 .* not str"),
        ((mine,), "takes 2 arguments"),
        ((mine.clone().requires_grad_(), 2), "requires a gradient"),
    ]:
        with pytest.raises(jitccl.ArgumentError, match=problem):
            comm.all_reduce(mine, epilogue=SCALE_AND_ADD(*arguments))
    with pytest.raises(TypeError, match=r"expected a jitccl\.Epilogue"):
        comm.all_reduce(mine, epilogue=SHIFT)


@on_processes
def test_a_mistake_in_the_code_is_reported_at_its_line_of_python(comm):
    line = inspect.currentframe().f_lineno + 2
    broken = jitccl.Epilogue("""[](float x, i64 i) {
        return bais; }""")
    with pytest.raises(jitccl.Error, match=rf"test_custom_code.py:{line}\b.*bais"):
        comm.all_reduce(every(comm, 8)[0], epilogue=broken)

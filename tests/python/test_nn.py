"""The layers and mappings of jitccl.nn give the unsharded model's results and gradients."""

import copy

import pytest

import jitccl
from ranks import IS_SIMULATED, on_processes
from tensors import equal, needs_device, own, torch

pytestmark = needs_device
nn = torch.nn


def whole_numbers(comm, dtype):
    """A model and an input whose sums are exact even in bf16."""
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))
    for parameter in model.parameters():
        parameter.data = torch.randint(-1, 2, parameter.shape).to(comm.device, dtype)
    return model, torch.randint(-1, 2, (2, 4, 8)).to(comm.device, dtype)


def compare(comm, dtype, dim, wrap=lambda model: model):
    from jitccl.nn import ColumnParallelLinear, RowParallelLinear

    whole, input = whole_numbers(comm, dtype)
    sharded = nn.Sequential(
        ColumnParallelLinear.from_linear(whole[0], comm, sequence_dim=dim),
        copy.deepcopy(whole[1]),
        RowParallelLinear.from_linear(whole[2], comm, sequence_dim=dim),
    )

    def part(tensor):
        return tensor if dim is None else own(comm, tensor, dim)

    slope = torch.randint_like(input, -1, 2)
    own_input = part(input).clone().requires_grad_()
    expected = whole(input.requires_grad_())
    got = wrap(sharded)(own_input)
    equal(got, part(expected))
    (expected * slope).sum().backward()
    (got * part(slope)).sum().backward()
    equal(own_input.grad, part(input.grad))
    equal(sharded[0].weight.grad, own(comm, whole[0].weight.grad))
    equal(sharded[0].bias.grad, own(comm, whole[0].bias.grad))
    equal(sharded[2].weight.grad, own(comm, whole[2].weight.grad, 1))
    equal(sharded[2].bias.grad, whole[2].bias.grad)


@on_processes
def test_the_layers_with_and_without_sequence_parallelism(comm):
    for dtype in (torch.float32, torch.bfloat16):
        for dim in (None, 0, 1):
            compare(comm, dtype, dim)


@on_processes
def test_the_layers_follow_autocast(comm):
    with torch.autocast(torch.device(comm.device).type, torch.bfloat16):
        compare(comm, torch.float32, None)
        compare(comm, torch.float32, 1)


@on_processes
def test_the_layers_compile_into_one_graph(comm):
    backend = "aot_eager" if IS_SIMULATED else "inductor"
    for dtype, dim in [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, 1)]:
        compare(comm, dtype, dim, lambda it: torch.compile(it, fullgraph=True, backend=backend))


@on_processes
def test_scatter_and_gather_undo_each_other_in_both_directions(comm):
    from jitccl.nn import gather_from_region, scatter_to_region

    input = torch.randn(3, 4, device=comm.device, requires_grad=True)
    part = scatter_to_region(input, comm)
    equal(part, own(comm, input, 1))
    whole = gather_from_region(part * 2, comm)
    equal(whole, input * 2)
    (whole * whole).sum().backward()
    equal(input.grad, input * 8)


@on_processes
def test_new_layers_are_shards_of_the_linear_of_the_same_seed(comm):
    from jitccl.nn import ColumnParallelLinear, RowParallelLinear

    for kind, dim in [(ColumnParallelLinear, 0), (RowParallelLinear, 1)]:
        torch.manual_seed(2)
        whole = nn.Linear(4, 6, bias=False, device=comm.device)
        torch.manual_seed(2)
        layer = kind(4, 6, comm, bias=False)
        equal(layer.weight, own(comm, whole.weight, dim))
        assert list(layer.state_dict()) == ["weight"]
    with pytest.raises(jitccl.ArgumentError, match="cannot share the 5 of dimension 0"):
        ColumnParallelLinear(4, 5, comm)

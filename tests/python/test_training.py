"""PyTorch's own parallel wrappers train a small model on the back end, as one process would."""

import copy

from ranks import BACK_END_WORLD as WORLD
from ranks import on_back_end
from tensors import needs_device, torch

pytestmark = needs_device
dist = torch.distributed
nn = torch.nn
STEPS = 3
BATCH = 2 * WORLD


def problem(device):
    """A model, its batches, and the weights that one process trains it to."""
    layers = [
        nn.Linear(8, 16),
        nn.Tanh(),
        nn.Linear(16, 8),
        nn.Tanh(),
        nn.Linear(8, 8),
        nn.Linear(8, 8),
    ]
    model = nn.Sequential(*layers).to(device)
    batches = torch.randn(STEPS, BATCH, 8).to(device)
    alone = copy.deepcopy(model)
    train(alone, batches)
    assert not torch.allclose(alone[0].weight, model[0].weight, atol=1e-3)
    return model, batches, alone.state_dict()


def loss_of(output, _target=None):
    return (output - 1).square().mean()


def train(model, batches, step=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        step(batch) if step else loss_of(model(batch)).backward()
        optimizer.step()


def expect_weights(model, expected):
    for name, weight in model.named_parameters():
        whole = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        torch.testing.assert_close(whole, expected[name], rtol=1e-5, atol=1e-6)


def mesh_of(device, *shape, names=None):
    return dist.init_device_mesh(device.type, shape, mesh_dim_names=names)


def split_layers(model, mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, plan)


@on_back_end
def test_ddp(device):
    model, batches, expected = problem(device)
    if dist.get_rank() != 0:
        nn.init.zeros_(model[0].weight)  # DDP starts from the weights of rank 0.
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    train(wrapped, batches.chunk(WORLD, 1)[dist.get_rank()])
    expect_weights(model, expected)


@on_back_end
def test_fsdp2(device):
    from torch.distributed.fsdp import fully_shard

    model, batches, expected = problem(device)
    mesh = mesh_of(device, WORLD)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    train(model, batches.chunk(WORLD, 1)[dist.get_rank()])
    expect_weights(model, expected)


@on_back_end
def test_parallelize_module(device):
    model, batches, expected = problem(device)
    split_layers(model, mesh_of(device, WORLD))
    train(model, batches)
    expect_weights(model, expected)


@on_back_end
def test_fsdp2_with_tensor_parallelism_on_a_mesh(device):
    from torch.distributed.fsdp import fully_shard

    model, batches, expected = problem(device)
    mesh = mesh_of(device, 2, 2, names=("data", "tensor"))
    split_layers(model, mesh["tensor"])
    fully_shard(model, mesh=mesh["data"])
    train(model, batches.chunk(2, 1)[mesh.get_local_rank("data")])
    expect_weights(model, expected)


@on_back_end
def test_a_pipeline(device):
    from torch.distributed import pipelining

    model, batches, expected = problem(device)
    rank = dist.get_rank()
    part = (model[:2], model[2:4], model[4:5], model[5:])[rank]
    stage = pipelining.PipelineStage(part, rank, WORLD, device)
    schedule = pipelining.Schedule1F1B(stage, WORLD, loss_of)
    train(part, batches, lambda batch: schedule.step(*[batch][: rank == 0], target=batch))
    expect_weights(part, expected)

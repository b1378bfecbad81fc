"""The GEMMs at the shapes and formats that models have."""

from ranks import on_processes
from tensors import equal, every, needs_device, torch

pytestmark = needs_device
F = torch.nn.functional


def chunk(comm, whole, dim, rank=None):
    """As torch.chunk has it, but the last parts may be empty."""
    size = -(-whole.shape[dim] // comm.world_size)
    first = min(size * (comm.rank if rank is None else rank), whole.shape[dim])
    return whole.narrow(dim, first, min(size, whole.shape[dim] - first)).contiguous()


@on_processes
def test_the_ranks_share_any_length_of_a_sequence_and_any_columns(comm):
    for length, columns in ((5, 13), (1, 16)):
        xs, ws = every(comm, 2, length, 16), every(comm, columns, 16)
        x, w = xs[comm.rank], ws[comm.rank]
        products = [F.linear(*pair) for pair in zip(xs, ws, strict=True)]
        gathered = torch.empty_like(x)
        own = chunk(comm, xs[0], 1)
        got = comm.all_gather_gemm(own, w, dim=1, total=length, gathered=gathered)
        equal(got, F.linear(xs[0], w))
        equal(gathered, xs[0])
        equal(comm.gemm_reduce_scatter(x, w, dim=-2), chunk(comm, sum(products), 1))
        parts = [chunk(comm, it, 1) for it in products]
        out = torch.cat(parts, 1).zero_()
        assert comm.gemm_all_to_all(x, w, out, dim=1) is out
        equal(out, torch.cat(parts, 1))


@on_processes
def test_uneven_gated_products_have_gradients(comm):
    (x, _), ups, downs = every(comm, 2, 3, 8), every(comm, 16, 8), every(comm, 5, 8)
    x, ups = x.clamp(-1, 1), [it.clamp(-1, 1) for it in ups]
    leaves = [it.clone().requires_grad_() for it in (x, *ups, *downs)]

    def gated(product):
        gate, value = product.chunk(2, -1)
        return gate * value

    whole, *weights = leaves
    expected = sum(
        F.linear(gated(F.linear(whole.float(), up.float())), down.float())
        for up, down in zip(weights[:2], weights[2:], strict=True)
    )
    expected.sum().backward()
    own, up, down = (
        it.clone().requires_grad_() for it in (chunk(comm, x, 1), ups[comm.rank], downs[comm.rank])
    )
    hidden = comm.all_gather_gemm(own, up, gated=True, dim=1, total=3)
    with torch.no_grad():
        equal(hidden, comm.all_gather_gemm(own, up, gated=True, dim=1, total=3))
    got = comm.gemm_reduce_scatter(hidden, down, dim=1)
    got.sum().backward()
    for ours, theirs in (
        (got, chunk(comm, expected, 1)),
        (own.grad, chunk(comm, whole.grad, 1)),
        (up.grad, weights[comm.rank].grad),
        (down.grad, weights[2 + comm.rank].grad),
    ):
        bound = float(theirs.detach().abs().max()) / 64
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=bound)


@on_processes
def test_autocast_applies_as_in_linear(comm):
    xs, ws, (bias, _) = every(comm, 2, 16), every(comm, 8, 16), every(comm, 8)
    x, w = xs[comm.rank].float(), ws[comm.rank].float().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        got = comm.all_gather_gemm(x, w, bias=bias.float())
        equal(got, F.linear(torch.cat(xs).float(), w, bias.float()))
    got.sum().backward()
    equal(w.grad, torch.cat(xs).float().sum(0).expand(8, 16))


@on_processes
def test_the_norms_block_scales_feed_a_block_scaled_gemm(comm):
    fp8 = torch.float8_e4m3fnuz if "gfx942" in comm.device_name else torch.float8_e4m3fn
    torch.manual_seed(comm.rank)
    x = torch.randn(3, 256).to(comm.device, torch.bfloat16)
    spread = torch.logspace(-2, 1, 256).to(x)
    rows, scales = torch.empty_like(x, dtype=fp8), x.new_empty(3, 2, dtype=torch.float32)
    normed = comm.all_reduce_rmsnorm(x, spread, fp8_out=rows, block_scales=scales)
    largest = normed.float().unflatten(1, (2, 128)).abs().amax(2)
    torch.testing.assert_close(scales, largest / torch.finfo(fp8).max)

    weight = torch.randn(130, 256).to(comm.device).to(fp8)
    blocks = torch.rand(2, 2).to(comm.device) + 0.1
    wide = weight.double() * blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130]
    expected = rows.double() * scales.repeat_interleave(128, 1) @ wide.t()
    kept = torch.empty_like(scales)
    own, own_scales = chunk(comm, rows.view(torch.uint8), 0).view(fp8), chunk(comm, scales, 0)
    for got in (
        comm.gemm(rows, weight, input_scale=scales, weight_scale=blocks),
        comm.all_gather_gemm(
            own, weight, input_scale=own_scales, weight_scale=blocks, gathered_scale=kept, total=3
        ),
    ):
        torch.testing.assert_close(got.double(), expected, rtol=2**-8, atol=0.05)
    equal(kept, scales)

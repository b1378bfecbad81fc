"""Checks of the compiler pass, on vLLM's own norms and QuantFP8 under Inductor."""

import contextlib
from unittest import mock

import torch
import vllm.ir
from vllm import distributed
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
from vllm.config.utils import Range
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from common import CHECK, equal, every, fp8_forms, launching, normed, within_a_step
from vllm_rank import own_group, started

HIDDEN = 256
BLOCK = GroupShape(1, 128)


@contextlib.contextmanager
def compiling(config, model):
    """It gives the model, compiled once for any number of tokens as vLLM would have it."""
    manager = resolve_obj_by_qualname(current_platform.get_pass_manager_cls())()
    manager.configure(config)
    options = config.compilation_config.inductor_compile_config | {
        "pre_grad_custom_pass": VllmIRInplaceFunctionalizationPass(config),
        "post_grad_custom_post_pass": manager,
        "guard_filter_fn": torch.compiler.skip_all_guards_unsafe,
    }
    # vLLM's first run has the largest size. This one also equals the hidden size, as it may there.
    example = every(HIDDEN, HIDDEN)[1]
    torch._dynamo.mark_dynamic(example, 0)
    with pass_context(Range(1, HIDDEN)), vllm.ir.enable_torch_wrap(True):
        compiled = torch.compile(model, fullgraph=True, options=options)
        with at_the_engines_sizes():
            compiled(example)
        with torch._dynamo.config.patch(error_on_recompile=True):
            yield compiled


@contextlib.contextmanager
def at_the_engines_sizes():
    with mock.patch.dict(own_group().limits, all_reduce=0), launching():
        yield


def make_norm(kind=RMSNorm, eps=1e-5):
    norm = kind(HIDDEN, eps).bfloat16()
    norm.weight.data = torch.rand(HIDDEN).bfloat16()
    return norm


def norms(config):
    group, plain, gemma = distributed.get_tp_group(), make_norm(), make_norm(GemmaRMSNorm, 1e-3)

    def model(x):
        """The first norm has no residual, as after an embedding."""
        residual = group.all_reduce(x)
        first = plain(residual)
        second, residual = plain(group.all_reduce(x + 1), residual)
        third, residual = gemma(group.all_reduce(x + 2), residual)
        # Models from Transformers add by themselves. A sum that is broadcast is not fused.
        last = group.all_reduce(x + 3) + residual
        unfused = plain(group.all_reduce(x[:1]) + residual)
        return [first, second, third, residual, plain(last), last, unfused]

    inputs, own = every(5, HIDDEN)
    totals = [sum(inputs), 2 * sum(inputs) + 2, 3 * sum(inputs) + 6]
    expected = [normed(totals[0], plain.weight, 1e-5), normed(totals[1], plain.weight, 1e-5)]
    expected += [normed(totals[2], gemma.weight.float() + 1, 1e-3), totals[2]]
    last = totals[2] + sum(inputs) + 6
    expected += [normed(last, plain.weight, 1e-5), last]
    expected += [normed(sum(inputs)[:1] + totals[2], plain.weight, 1e-5)]
    with compiling(config, model) as compiled:
        with launching(all_reduce_rmsnorm=4, all_reduce=1):
            torch.testing.assert_close(compiled(own), expected)
        with at_the_engines_sizes():
            torch.testing.assert_close(compiled(own), expected)


def check_quantisations(config, cases):
    """A case is a function that quantises, and the scales that the kernel is to have for it."""
    group, norm = distributed.get_tp_group(), make_norm()
    # The first block of each row is too small for a scale of its own, and the last row is zeros.
    norm.weight.data[:128] *= 1e-4
    inputs, own = every(5, HIDDEN)
    for tensor in (*inputs, own):
        tensor[-1] = 0

    def model(x):
        results, residual = [], None
        for quantise, _ in cases:
            # Models from Transformers have a batch of one, and add by themselves.
            total = group.all_reduce((x * len(results) + x)[None])
            if len(results) % 2:
                out, residual = norm(total, residual)
            else:
                residual = total if residual is None else residual + total
                out = norm(residual)
            rows = out.view(-1, HIDDEN)  # So do the linear layers.
            results.append((rows, *quantise(rows)))
        return results

    def check(results):
        for count, ((quantise, _), result) in enumerate(zip(cases, results, strict=True), 1):
            out, values, scales = result
            total = sum(inputs) * sum(range(count + 1))
            torch.testing.assert_close(out, normed(total, norm.weight, 1e-5))
            with torch.compiler.set_stance("force_eager"):  # The layer would compile itself.
                theirs = quantise(out)
            yield (values, scales), theirs

    counters = own_group().comm.counters()
    with compiling(config, model) as compiled:
        with launching(all_reduce_rmsnorm=len(cases)) as calls:
            results = compiled(own)
        assert fp8_forms(calls) == [form for _, form in cases], fp8_forms(calls)
        assert own_group().comm.counters() == counters
        for (values, scales), (their_values, their_scales) in check(results):
            equal(scales, their_scales)
            assert scales.stride() == their_scales.stride()
            within_a_step(values, their_values)
        with at_the_engines_sizes():
            # Inductor does not round the norm's result to bf16 before it takes the scales.
            for (values, scales), (their_values, their_scales) in check(compiled(own)):
                torch.testing.assert_close(scales, their_scales, rtol=2**-8, atol=0)
                assert scales.stride() == their_scales.stride()
                within_a_step(values, their_values, share=0.1)


def fp8_by_operators(config):
    static, per_token = QuantFP8(True, GroupShape.PER_TENSOR), QuantFP8(False, GroupShape.PER_TOKEN)
    per_block = QuantFP8(False, BLOCK, use_ue8m0=False)
    by_columns = QuantFP8(False, BLOCK, column_major_scales=True, use_ue8m0=False)
    powers_of_two, halves = (
        QuantFP8(False, BLOCK, use_ue8m0=True),
        QuantFP8(False, GroupShape(1, 64)),
    )
    scale, bound = torch.tensor([1 / 512]), torch.tensor([0.5])  # Both make values saturate.
    cases = [
        (lambda x: static(x, scale), "static_scale"),
        (per_token, "token_scales"),
        (per_block, "block_scales"),
        (by_columns, "block_scales"),
        (lambda x: per_token(x, None, bound), None),
        (powers_of_two, None),
        (halves, None),
    ]
    # On CUDA the layer keeps NaN out of a block's scale, which adds to its graph.
    module = "vllm.model_executor.layers.quantization.input_quant_fp8"
    with mock.patch(f"{module}.current_platform", OnCuda()):
        check_quantisations(config, cases)
    torch._dynamo.reset()
    check_quantisations(config, cases[2:3])


class OnCuda:
    def is_cuda(self):
        return True

    is_cuda_alike = is_cuda


def define_vllms_kernels():
    """Their library needs a GPU's driver. These have its schemas, and the layer's arithmetic."""
    library = torch.library.Library("_C", "FRAGMENT")

    def define(schema, kernel):
        name = library.define(schema + " -> ()")
        library.impl(name, kernel, "CPU")
        library.impl(name, lambda *_: None, "Meta")

    def write(outputs, results):
        for output, result in zip(outputs, results, strict=False):
            output[: len(result)] = result

    static = QuantFP8(True, GroupShape.PER_TENSOR).forward_native
    per_token = QuantFP8(False, GroupShape.PER_TOKEN).forward_native
    per_block = [QuantFP8(False, BLOCK, use_ue8m0=it).forward_native for it in (False, True)]
    define(
        "static_scaled_fp8_quant(Tensor! result, Tensor input, Tensor scale, "
        "int[]? group_shape=None)",
        lambda out, x, scale, _=None: write([out], static(x, scale)),
    )
    define(
        "dynamic_per_token_scaled_fp8_quant(Tensor! result, Tensor input, Tensor! scale, "
        "Tensor? scale_ub)",
        lambda out, x, scales, bound: write([out, scales], per_token(x, None, bound)),
    )
    define(
        "per_token_group_fp8_quant(Tensor input, Tensor! output_q, Tensor! output_s, "
        "int group_size, float eps, float fp8_min, float fp8_max, bool scale_ue8m0, "
        "bool dummy_is_scale_transposed, bool dummy_is_tma_aligned)",
        lambda x, out, scales, *more: write([out, scales], per_block[more[4]](x)),
    )
    return library


def fp8_by_kernels(config):
    _library = define_vllms_kernels()
    static = QuantFP8(True, GroupShape.PER_TENSOR).forward_cuda
    per_token = QuantFP8(False, GroupShape.PER_TOKEN).forward_cuda
    scale, bound = torch.tensor([1 / 512]), torch.tensor([0.5])

    def per_block(use_ue8m0=False, **layout):
        return QuantFP8(False, BLOCK, use_ue8m0=use_ue8m0, **layout).forward_cuda

    cases = [
        (lambda x: static(x, scale), "static_scale"),
        (per_token, "token_scales"),
        (per_block(), "block_scales"),
        (per_block(column_major_scales=True), "block_scales"),
        (per_block(column_major_scales=True, tma_aligned_scales=True), "block_scales"),
        (lambda x: per_token(x, None, bound), None),
        (per_block(use_ue8m0=True), None),
    ]
    with mock.patch.object(type(current_platform), "is_cuda_alike", OnCuda.is_cuda_alike):
        check_quantisations(config, cases)


with started({"pass_config": {"eliminate_noops": True}}) as config:
    globals()[CHECK](config)

// The fused norms and the GEMMs on tensors, with their fp8 scales.

#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "runtime/python/users_code.hpp"

namespace jitccl::python {
namespace {

using Text = std::string_view;
using gemm::ceil_div;

/// Refuses `factors` unless it has one for each row of `matrix`.
/// The count is not enough, as a scale for each block or each column may have the same.
void expect_one_per_row(const Tensor& factors, const Tensor& matrix) {
  const std::array<std::size_t, 2> flat{matrix.rows(), 1};
  const std::size_t dims = matrix.extents().size();
  std::array<std::size_t, Shape::kMaxDims> nested{};
  std::ranges::copy(matrix.extents(), nested.begin());
  nested.at(dims - 1) = 1;
  factors.expect_any(std::array<Tensor::Extents, 4>{
      std::span(flat).first(1), flat, std::span(nested).first(std::max<std::size_t>(dims - 1, 1)),
      std::span(nested).first(dims)});
}

/// The shape of the scales of `matrix`, with one for each block of a row.
std::vector<std::size_t> blocks_of_rows(const Tensor& matrix) {
  std::vector shape(matrix.extents().begin(), matrix.extents().end());
  shape.back() = ceil_div(matrix.columns(), kScaleBlock);
  return shape;
}

/// The arguments that both fused norms have after their input and output.
struct NormTensors {
  const Input& weight;
  const Input& residual;
  const Output& residual_out;
  float eps;
  bool one_plus_weight;
  const Output& fp8_out;
  const Input& static_scale;
  const Output& token_scales;
  const Output& block_scales;
};

/// `sum` has the shape and dtype of the sum.
RmsNorm norm_of(const Communicator& comm, const Tensor& sum, const NormTensors& given) {
  const auto like_sum = [&](Text role, const auto& array, DType dtype) {
    const Tensor tensor(comm, role, array);
    return tensor.expect(dtype).expect_native().expect(sum.extents()).optional_data();
  };
  const Tensor of_all(comm, "static_scale", given.static_scale);
  const Tensor of_rows(comm, "token_scales", given.token_scales);
  if (of_all.count() != 1) of_all.expect(std::array<std::size_t, 1>{1});
  if (of_rows.count() != 1 || sum.rows() != 1) expect_one_per_row(of_rows, sum);
  const Tensor of_blocks(comm, "block_scales", given.block_scales);
  if (sum.columns() % kScaleBlock == 0) of_blocks.expect(blocks_of_rows(sum));
  const Tensor row(comm, "weight", given.weight);
  const auto is_f32 = [](const Tensor& it) { return it && it.dtype() == DType::f32; };
  const bool residual_is_f32 =
      is_f32({comm, "residual", given.residual}) ||
      (!given.residual.view && is_f32({comm, "residual_out", given.residual_out}));
  const DType of_residual = residual_is_f32 ? DType::f32 : sum.dtype();
  return {row.expect(is_f32(row) ? DType::f32 : sum.dtype()).expect(1, sum.columns()).data(),
          like_sum("residual", given.residual, of_residual),
          like_sum("residual_out", given.residual_out, of_residual),
          given.eps,
          given.one_plus_weight,
          like_sum("fp8_out", given.fp8_out, DType::f8_e4m3),
          of_all.expect(DType::f32).optional_data<float>(),
          of_rows.expect(DType::f32).optional_data<float>(),
          Algorithm::automatic,
          is_f32(row),
          residual_is_f32,
          of_blocks.expect(DType::f32).optional_data<float>()};
}

void all_reduce_rmsnorm(const Core& core, Handle handle, const Input& input, const Output& out,
                        const Input& weight, const Input& residual, const Output& residual_out,
                        float eps, bool one_plus_weight, const Output& fp8_out,
                        const Input& static_scale, const Output& token_scales,
                        const Output& block_scales) {
  call(core, kAllReduceRmsNorm, handle, [&](Communicator& comm) {
    const Tensor sum(comm, "input", input);
    const RmsNorm norm = norm_of(comm, sum,
                                 {weight, residual, residual_out, eps, one_plus_weight, fp8_out,
                                  static_scale, token_scales, block_scales});
    void* const result =
        Tensor(comm, "out", out).expect(sum.dtype()).expect(sum.extents()).optional_data();
    return [&, sum, norm, result](Stream stream) {
      comm.all_reduce_rmsnorm(sum.data(), result, sum.rows(), sum.columns(), sum.dtype(), stream,
                              norm);
    };
  });
}

void moe_all_reduce_rmsnorm(const Core& core, Handle handle, const Input& input,
                            const Input& expert_weights, const Input& rows, const Output& out,
                            const Input& weight, const Input& residual, const Output& residual_out,
                            float eps, bool one_plus_weight, const Output& fp8_out,
                            const Input& static_scale, const Output& token_scales,
                            const Output& block_scales) {
  call(core, kMoeAllReduceRmsNorm, handle, [&](Communicator& comm) {
    const Tensor results(comm, "input", input);
    const Tensor sum(comm, "out", out);
    const Tensor factors(comm, "expert_weights", expert_weights);
    const Tensor rows_of_terms(comm, "rows", rows);
    const MoeShape shape{
        .tokens = factors.rows(),
        .hidden = results.columns(),
        .top_k = static_cast<int>(std::min<std::size_t>(factors.columns(), INT_MAX))};
    sum.expect(results.dtype()).expect(shape.tokens, shape.hidden);
    if (!rows_of_terms) results.expect(factors.count(), shape.hidden);
    const ExpertSum experts{
        rows_of_terms.expect(DType::i32).expect(factors.extents()).data<std::int32_t>(),
        factors.expect(DType::f32).data<float>(), results.rows()};
    const RmsNorm norm = norm_of(comm, sum,
                                 {weight, residual, residual_out, eps, one_plus_weight, fp8_out,
                                  static_scale, token_scales, block_scales});
    return [&, results, sum, shape, experts, norm](Stream stream) {
      comm.moe_all_reduce_rmsnorm(results.data(), sum.optional_data(), shape, sum.dtype(), stream,
                                  experts, norm);
    };
  });
}

/// `whole` has all rows of the product, of which `input` may be a shard.
Scale input_scale_of(const Tensor& factors, const Tensor& input, const Tensor& whole,
                     bool is_gathered) {
  const float* const data = factors.expect(DType::f32).optional_data<float>();
  if (!factors) return {};
  if ((input.columns() > kScaleBlock || is_gathered) &&
      std::ranges::equal(factors.extents(), blocks_of_rows(input))) {
    return {.data = data, .is_blockwise = true};
  }
  if (factors.count() != 1) expect_one_per_row(factors, whole);
  return {data, factors.count() != 1};
}

Scale weight_scale_of(const Tensor& factors, GemmShape shape, bool input_is_blockwise) {
  const float* const data = factors.expect(DType::f32).optional_data<float>();
  if (!factors || factors.count() == 1) return {data};
  // A column lies along the weight's rows, and a row along the product's columns.
  const std::array<std::size_t, 2> column{shape.n, 1};
  const std::array<std::size_t, 2> row{1, shape.n};
  const std::array blocks{ceil_div(shape.n, kScaleBlock), ceil_div(shape.k, kScaleBlock)};
  factors.expect_any(
      std::array<Tensor::Extents, 4>{std::span(column).first(1), column, row, blocks});
  const bool is_blockwise =
      std::ranges::equal(factors.extents(), blocks) && (blocks != row || input_is_blockwise);
  return {data, !is_blockwise, is_blockwise};
}

/// The ranks share dimension 0 of `whole` as torch.chunk does, unless the tensor with this rank's
/// `part` shows that they share its rows evenly.
std::size_t shard_rows_of(const Tensor& whole, const Tensor& part, std::size_t parts_held,
                          std::size_t world) {
  const std::size_t rows = whole.rows();
  if (whole.extents().size() < 3 || part.rows() * world == rows * parts_held) return 0;
  const std::size_t first = whole.extents().front();
  return rows == 0 ? 0 : ceil_div(first, world) * (rows / first);
}

template <Op Which>
void multiply(const Core& core, Handle handle, const Input& input, const Output& out,
              const Input& weight, const Input& bias, const Word& activation, const Word& layout,
              const Input& input_scale, const Input& weight_scale, const Output& gathered,
              const Output& gathered_scale, bool gated, const Extras* extras) {
  call(core, operation(Which), handle, [&](Communicator& comm) {
    const GemmOperation& op = gemm::of(Which);
    const int world = comm.world_size();
    const Tensor x(comm, "input", input);
    const Tensor w(comm, "weight", weight);
    const Tensor y(comm, "out", out);
    GemmOptions options{.layout = parse_layout(layout.text),
                        .activation = parse_activation(activation.text),
                        .gated = gated};
    const bool is_nk = options.layout == WeightLayout::nk;
    const Tensor& whole = op.gathers_input ? y : x;
    const GemmShape shape{whole.rows(), is_nk ? w.rows() : w.columns(), x.columns()};
    w.expect(x.expect_native().dtype())
        .expect_native()
        .expect(is_nk ? std::array{shape.n, shape.k} : std::array{shape.k, shape.n});
    options.output_dtype = gemm::is_fp8(x.dtype()) ? y.dtype() : y.expect(x.dtype()).dtype();
    if (extras != nullptr) options.epilogue = extras->bind<Epilogue>(comm, y.dtype());
    if (op.communicates()) {
      options.shard_rows =
          shard_rows_of(whole, op.gathers_input ? x : y, op.peers_write_output ? world : 1, world);
    }
    const gemm::Shards shards{shape.m, options.shard_rows, world};
    if (op.gathers_input && x.rows() != shards.rows_of(comm.rank())) {
      y.expect(x.rows() * world, shape.n);
    }
    y.expect(shards.output_rows(op, comm.rank()), shape.n / (gated ? 2 : 1));
    options.bias = Tensor(comm, "bias", bias).expect(y.dtype()).expect(1, shape.n).optional_data();
    const Tensor kept_scales(comm, "gathered_scale", gathered_scale);
    options.input_scale = input_scale_of(Tensor(comm, "input_scale", input_scale), x, whole,
                                         op.gathers_input && (world > 1 || kept_scales));
    options.weight_scale = weight_scale_of(Tensor(comm, "weight_scale", weight_scale), shape,
                                           options.input_scale.is_blockwise);
    options.gathered = Tensor(comm, "gathered", gathered)
                           .expect(x.dtype())
                           .expect_native()
                           .expect(shape.m, shape.k)
                           .optional_data();
    options.gathered_scale = kept_scales.expect(DType::f32)
                                 .expect(shape.m, ceil_div(shape.k, kScaleBlock))
                                 .optional_data<float>();
    return [&, x, w, y, shape, options](Stream stream) {
      gemm::submit(comm, Which, x.data(), w.data(), y.data(), shape, x.dtype(), stream, options);
    };
  });
}

}  // namespace

void define_products(nanobind::class_<Core>& core) {
  define(core, "all_reduce_rmsnorm", all_reduce_rmsnorm);
  define(core, "moe_all_reduce_rmsnorm", moe_all_reduce_rmsnorm);
  define_with_extras<multiply<Op::gemm>>(core, "gemm");
  define_with_extras<multiply<Op::all_gather_gemm>>(core, "all_gather_gemm");
  define_with_extras<multiply<Op::gemm_reduce_scatter>>(core, "gemm_reduce_scatter");
  define_with_extras<multiply<Op::gemm_all_to_all>>(core, "gemm_all_to_all");
  define_with_extras<multiply<Op::gemm_all_reduce>>(core, "gemm_all_reduce");
}

}  // namespace jitccl::python

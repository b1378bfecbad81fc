#include "runtime/dispatch/gemm/problem.hpp"

#include <fmt/core.h>

#include "runtime/base/dtypes.hpp"
#include "runtime/base/fingerprint.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/custom/epilogue.hpp"
#include "runtime/dispatch/gemm/plan.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"

namespace jitccl::gemm {
namespace {

/// Kernels count a matrix's rows, and the bytes of one, in 32 bits.
constexpr std::size_t kMaxExtent = std::size_t{1} << 28;
/// Kernels count the packs of a gathered input in 32 bits.
constexpr std::size_t kMaxGatheredBytes = std::size_t{32} << 30;

bool has_blocks(const Scale& scale) { return scale.data != nullptr && scale.is_blockwise; }

void check_shape(const Problem& call) {
  const auto [m, n, k] = call.shape;
  const auto require_multiple = [&](std::string_view side, std::size_t extent, std::size_t step,
                                    std::string_view use) {
    if (extent != 0 && extent % step == 0) return;
    refuse(call.op, fmt::format("{} must be a positive multiple of {} for {}, not {}", side, step,
                                use, extent));
  };
  const GemmOptions& options = call.options;
  const std::size_t halves = options.gated ? 2 : 1;
  require_multiple("k", k, is_fp8(call.dtype) ? 16 : 8, name(call.dtype));
  if (n == 0) refuse(call.op, "n must be positive");
  require_multiple("n", n, halves, "a gated product");
  if (options.layout == WeightLayout::kn) require_multiple("n", n, 8 * halves, "a kn weight");
  if (options.gated && has_blocks(options.weight_scale)) {
    require_multiple("n", n, 2 * kScaleBlock, "a gated product with block scales");
  }
  if (std::max({m, n, k}) > kMaxExtent || std::max({m * n, m * k, n * k}) > kMaxCount) {
    refuse(call.op,
           fmt::format("{}x{}x{} is above the limit of 2^28 a side and 2^40 a matrix", m, n, k));
  }
  if (call.shard_rows() > m || call.shard_rows() * call.world < m) {
    refuse(call.op, fmt::format("{} ranks cannot share {} rows in shards of {}", call.world, m,
                                call.shard_rows()));
  }
  if (call.op.gathers_input &&
      call.world * call.shard_rows() * call.input_pitch() > kMaxGatheredBytes) {
    refuse(call.op, "the gathered input is above the limit of 32 GiB");
  }
}

bool has_epilogue(const GemmOptions& options) {
  return static_cast<bool>(custom::Access::code(options.epilogue));
}

/// A plain collective takes one epilogue, which would have to add the bias too. It would also show
/// the epilogue the rows that pad a short shard.
bool must_fuse(const Problem& call) {
  return call.op.reduces() && call.world > 1 && has_epilogue(call.options) &&
         (call.options.bias != nullptr || call.is_uneven());
}

/// Products go from rank to rank in whole packs.
bool can_fuse(const Problem& call) { return call.op.gathers_input || call.shape.n % 8 == 0; }

void check_algorithm(const Problem& call) {
  const Algorithm algorithm = call.options.algorithm;
  if (algorithm != Algorithm::automatic && algorithm != Algorithm::unfused && !can_fuse(call)) {
    refuse(call.op, fmt::format("n must be a multiple of 8 for the algorithm {}, not {}",
                                name(algorithm), call.shape.n));
  }
  if (!must_fuse(call) || (algorithm != Algorithm::unfused && can_fuse(call))) return;
  refuse(
      call.op,
      call.options.bias != nullptr
          ? "the unfused pair takes a bias or an epilogue, not both; add the bias in the epilogue"
          : "the unfused pair takes an epilogue only if the ranks share the rows evenly");
}

}  // namespace

Problem::Problem(const Operation& operation, GemmShape product, DType input_dtype,
                 const GemmOptions& chosen, int ranks)
    : op(of(operation)),
      shape(product),
      dtype(input_dtype),
      output_dtype(chosen.output_dtype.value_or(is_fp8(dtype) ? DType::bf16 : dtype)),
      options(chosen),
      world(op.communicates() ? ranks : 1) {
  jitccl::validate(specialization(
      {options.algorithm == Algorithm::automatic ? Algorithm::unfused : options.algorithm}));
  check_shape(*this);
  if (!is_fp8(dtype) && output_dtype != dtype) {
    refuse(op, "only fp8 inputs take an output of another dtype");
  }
  if (!is_fp8(dtype) &&
      (options.input_scale.data != nullptr || options.weight_scale.data != nullptr)) {
    refuse(op, "only fp8 inputs take scales");
  }
  if (options.activation != Activation::none && has_epilogue(options)) {
    refuse(op, fmt::format("give an activation or an epilogue, not both; an epilogue can call {}",
                           name(options.activation)));
  }
  if (options.gathered != nullptr && !op.gathers_input) {
    refuse(op, "only all_gather_gemm has a gathered input");
  }
  if (options.gathered_scale != nullptr && !gathers_scales()) {
    refuse(op, "only all_gather_gemm with block scales for its input has gathered scales");
  }
  for (const Scale& scale : {options.input_scale, options.weight_scale}) {
    if (scale.is_vector && scale.is_blockwise)
      refuse(op, "a scale is a vector or blockwise, not both");
  }
  if (options.gated && op.communicates() && !op.gathers_input) {
    refuse(op, "only gemm and all_gather_gemm take a gate");
  }
  check_algorithm(*this);
}

Request Problem::request() const {
  const Algorithm possible = can_fuse(*this) ? options.algorithm : Algorithm::unfused;
  return {.bytes = shape.m,
          .algorithm = must_fuse(*this) ? Algorithm::fused : possible,
          .product = {shape.n, shape.k, is_fp8(dtype)},
          .tiling = options.tiling,
          .layout = options.layout,
          .has_weight_blocks = has_blocks(options.weight_scale),
          .is_gated = options.gated,
          .shard_rows = shard_rows()};
}

Specialization Problem::specialization(const Choice& choice, custom::CodeRef code) const {
  return {.op = op.id,
          .algorithm = choice.algorithm,
          .dtype = dtype,
          .world = choice.algorithm == Algorithm::unfused ? 1 : world,
          .gemm = {options.layout, output_dtype, choice.tiling},
          .code = std::move(code)};
}

const Epilogue& Problem::epilogue() const {
  return options.activation == Activation::none ? options.epilogue
                                                : custom::plain_activation(options.activation);
}

Epilogue Problem::epilogue_of_sum() const {
  if (options.bias == nullptr && options.activation == Activation::none) return options.epilogue;
  return custom::activation_with_bias(options.activation)(
      TensorRef{options.bias, options.bias != nullptr ? shape.n : 0});
}

std::vector<Specialization> Problem::kernels(const Topology& topology) const {
  static_cast<void>(gemm::plan(op, topology, request()));
  const bool sums = op.reduces() && world > 1;
  GemmOptions for_any_shape = options;
  for_any_shape.gated = false;
  for_any_shape.shard_rows = 0;
  std::vector<Specialization> all;
  bool has_pair = gathers_scales();
  const Problem any_shape(op, kEmptyShape, dtype, for_any_shape, world);
  for (const Choice& choice : reachable_choices(op, topology, any_shape.request())) {
    const bool fused = choice.algorithm != Algorithm::unfused;
    all.push_back(canonical(specialization(
        choice, fused || !sums ? custom::Access::code(epilogue()) : custom::CodeRef{})));
    has_pair = has_pair || !fused;
  }
  // A lone rank needs an all-gather only to keep its input.
  if (!has_pair || (world == 1 && !op.gathers_input)) return all;
  const Operation& collective = *op.collective;
  // It ends the copy out of a padded shard.
  if (op.scatters_output || op.peers_write_output) all.push_back(barrier_specialization());
  for (const Algorithm algorithm : reachable_algorithms(collective, topology)) {
    all.push_back({.op = collective.id,
                   .algorithm = algorithm,
                   .dtype = output_dtype,
                   .world = world,
                   .code = sums ? custom::Access::code(epilogue_of_sum()) : custom::CodeRef{}});
  }
  return all;
}

Tensors::Tensors(const Problem& call, int rank, const void* input_data, const void* weight_data,
                 void* output_data) {
  constexpr std::array<std::string_view, roles> kNames{
      "output", "gathered input", "gathered scale", "input",
      "weight", "bias",           "input scale",    "weight scale"};
  const GemmOptions& options = call.options;
  const auto [m, n, k] = call.shape;
  if (m == 0) return;
  const auto optional = [](const void* data, std::size_t bytes) {
    return Extent{data, data != nullptr ? bytes : 0};
  };
  const auto scale = [&](const Scale& factors, std::size_t count, std::size_t rows_of_blocks) {
    return optional(factors.data, factors.is_blockwise
                                      ? rows_of_blocks * call.scale_pitch()
                                      : sizeof(float) * (factors.is_vector ? count : 1));
  };
  const std::size_t input_rows = call.op.gathers_input ? call.rows_of(rank) : m;
  of = {Extent{output_data, call.shards().output_rows(call.op, rank) * call.output_pitch()},
        optional(options.gathered, m * call.input_pitch()),
        optional(options.gathered_scale, m * call.scale_pitch()),
        {input_data, input_rows * call.input_pitch()},
        {weight_data, n * call.input_pitch()},
        optional(options.bias, n * size_of(call.output_dtype)),
        scale(options.input_scale, m, input_rows),
        scale(options.weight_scale, n, ceil_div(n, kScaleBlock))};

  for (int role = 0; role < roles; ++role) {
    const auto [data, bytes] = of.at(role);
    if (bytes == 0) continue;
    const bool is_scale = role >= input_scale || role == gathered_scale;
    check_buffer(call.op, kNames.at(role), data, bytes, is_scale ? DType::f32 : DType::u8);
    if (!is_scale && reinterpret_cast<std::uintptr_t>(data) % kPackBytes != 0) {
      refuse(call.op, fmt::format("the {} ({}) is not aligned to 16 bytes", kNames.at(role), data));
    }
    for (int written = 0; written < std::min<int>(role, input); ++written) {
      const Extent other = of.at(written);
      const bool is_gathered_there = (written == gathered && role == input) ||
                                     (written == gathered_scale && role == input_scale);
      const bool in_place =
          is_gathered_there && data == static_cast<const std::byte*>(other.data) +
                                           rank * call.shard_rows() * (other.bytes / m);
      if (other.bytes == 0 || in_place || !overlap(data, bytes, other.data, other.bytes)) continue;
      refuse(call.op,
             fmt::format("the {} and the {} overlap", kNames.at(written), kNames.at(role)));
    }
  }
}

std::array<Poison, 3> Tensors::outputs(jit::Family family, const Problem& call) const {
  return {poison_of(family, of[output].data, of[output].bytes, call.output_dtype),
          poison_of(family, of[gathered].data, of[gathered].bytes, call.dtype),
          poison_of(family, of[gathered_scale].data, of[gathered_scale].bytes, DType::f32)};
}

}  // namespace jitccl::gemm

#include "runtime/dispatch/gemm/problem.hpp"

#include <fmt/core.h>

#include "runtime/base/dtypes.hpp"
#include "runtime/base/fingerprint.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/custom/epilogue.hpp"
#include "runtime/dispatch/gemm/plan.hpp"

namespace jitccl::gemm {
namespace {

/// Kernels count a matrix's rows, and the bytes of one, in 32 bits.
constexpr std::size_t kMaxExtent = std::size_t{1} << 28;
/// Kernels count the packs of a gathered input in 32 bits.
constexpr std::size_t kMaxGatheredBytes = std::size_t{32} << 30;

void check_shape(const Problem& call) {
  const auto [m, n, k] = call.shape;
  const std::size_t step = is_fp8(call.dtype) ? 16 : 8;
  for (const auto& [label, extent] : {std::pair("n", n), {"k", k}}) {
    if (extent != 0 && extent % step == 0) continue;
    refuse(call.op, fmt::format("{} must be a positive multiple of {} for {}, not {}", label, step,
                                name(call.dtype), extent));
  }
  if (std::max({m, n, k}) > kMaxExtent || std::max({m * n, m * k, n * k}) > kMaxCount) {
    refuse(call.op,
           fmt::format("{}x{}x{} is above the limit of 2^28 a side and 2^40 a matrix", m, n, k));
  }
  if (call.op.gathers_input && call.gathered_bytes() > kMaxGatheredBytes) {
    refuse(call.op, "the gathered input is above the limit of 32 GiB");
  }
  if (!call.op.signature.finishes_for_peers && m % call.world != 0) {
    refuse(call.op, fmt::format("m is {}, which {} ranks cannot share evenly", m, call.world));
  }
}

bool has_epilogue(const GemmOptions& options) {
  return static_cast<bool>(custom::Access::code(options.epilogue));
}

/// A plain collective takes one epilogue, which would have to add the bias too.
bool must_fuse(const Problem& call) {
  return call.op.reduces() && call.world > 1 && call.options.bias != nullptr &&
         has_epilogue(call.options);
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
  if (options.algorithm == Algorithm::unfused && must_fuse(*this)) {
    refuse(op,
           "the unfused pair takes a bias or an epilogue, not both; add the bias in the epilogue");
  }
}

Request Problem::request() const {
  return {.bytes = shape.m,
          .algorithm = must_fuse(*this) ? Algorithm::fused : options.algorithm,
          .product = {shape.n, shape.k, is_fp8(dtype)},
          .tiling = options.tiling};
}

Specialization Problem::specialization(const Choice& choice, custom::CodeRef code) const {
  return {.op = op.id,
          .algorithm = choice.algorithm,
          .dtype = dtype,
          .world = choice.algorithm == Algorithm::fused ? world : 1,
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
  std::vector<Specialization> all;
  bool has_pair = false;
  for (const Choice& choice : reachable_choices(op, topology, request())) {
    const bool fused = choice.algorithm == Algorithm::fused;
    all.push_back(canonical(specialization(
        choice, fused || !sums ? custom::Access::code(epilogue()) : custom::CodeRef{})));
    has_pair = has_pair || !fused;
  }
  // A lone rank needs an all-gather only to keep its input.
  if (!has_pair || (world == 1 && !op.gathers_input)) return all;
  const Operation& collective = *op.collective;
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
      "output", "gathered input", "input", "weight", "bias", "input scale", "weight scale"};
  const GemmOptions& options = call.options;
  const auto [m, n, k] = call.shape;
  if (m == 0) return;
  const auto optional = [](const void* data, std::size_t bytes) {
    return Extent{data, data != nullptr ? bytes : 0};
  };
  const auto scale = [&](const Scale& factors, std::size_t count) {
    return optional(factors.data, sizeof(float) * (factors.is_vector ? count : 1));
  };
  const auto share = [&](bool is_split) { return is_split ? call.world : 1; };
  of = {Extent{output_data, call.product_bytes() / share(call.op.scatters_output)},
        optional(options.gathered, call.gathered_bytes()),
        {input_data, call.gathered_bytes() / share(call.op.gathers_input)},
        {weight_data, n * k * size_of(call.dtype)},
        optional(options.bias, n * size_of(call.output_dtype)),
        scale(options.input_scale, m),
        scale(options.weight_scale, n)};

  for (int role = 0; role < roles; ++role) {
    const auto [data, bytes] = of.at(role);
    if (bytes == 0) continue;
    check_buffer(call.op, kNames.at(role), data, bytes,
                 role >= input_scale ? DType::f32 : DType::u8);
    if (role < input_scale && reinterpret_cast<std::uintptr_t>(data) % kPackBytes != 0) {
      refuse(call.op, fmt::format("the {} ({}) is not aligned to 16 bytes", kNames.at(role), data));
    }
    for (int written = 0; written < std::min<int>(role, input); ++written) {
      const Extent other = of.at(written);
      const bool in_place = written == gathered && role == input &&
                            data == static_cast<const std::byte*>(other.data) + rank * bytes;
      if (other.bytes == 0 || in_place || !overlap(data, bytes, other.data, other.bytes)) continue;
      refuse(call.op,
             fmt::format("the {} and the {} overlap", kNames.at(written), kNames.at(role)));
    }
  }
}

std::array<Poison, 2> Tensors::outputs(jit::Family family, const Problem& call) const {
  return {poison_of(family, of[output].data, of[output].bytes, call.output_dtype),
          poison_of(family, of[gathered].data, of[gathered].bytes, call.dtype)};
}

}  // namespace jitccl::gemm

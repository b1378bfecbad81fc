// A GEMM's matrices are random, but their rows repeat with a prime period. That makes an fp64
// reference cheap at any size, and a tile that lands in the wrong place still shows.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "templates/abi.cuh"
#include "tools/harness/gemm_timing.hpp"

namespace jitccl::harness {
namespace {

constexpr std::size_t kRowPeriod = 61;
constexpr std::size_t kColumnPeriod = 67;
constexpr double kFp8Spread = 16;

double activate(Activation activation, double x) {
  const double cubic = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  switch (activation) {
    case Activation::gelu:
      return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(cubic)) / 2;
    case Activation::silu:
      return x / (1 + std::exp(-x));
    default:
      return x;
  }
}

/// One period of a matrix.
struct Table {
  std::size_t rows;
  std::size_t columns;
  std::vector<Bits> bits;

  /// The matrix with rows of `width`, from row `first` on.
  [[nodiscard]] Content tiled(std::size_t width, std::size_t first, DType dtype) const {
    std::vector<Bits> period(rows * width);
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t column = 0; column < width; ++column) {
        period[row * width + column] = bits[(first + row) % rows * columns + column % columns];
      }
    }
    return repeating(period, size_of(dtype));
  }

  [[nodiscard]] Table transposed() const {
    Table result{columns, rows, bits};
    for (std::size_t i = 0; i < bits.size(); ++i) {
      result.bits[i % columns * rows + i / columns] = bits[i];
    }
    return result;
  }
};

struct Model {
  Call call;
  int world;
  bool fnuz;

  enum Role { input, weight, bias, input_scale, weight_scale };

  [[nodiscard]] bool fp8() const { return gemm::is_fp8(call.dtype); }
  [[nodiscard]] DType output_dtype() const { return fp8() ? call.gemm.fp8_output : call.dtype; }
  [[nodiscard]] double value(Bits bits, DType dtype) const {
    return gemm::is_fp8(dtype) ? from_e4m3(bits, fnuz) : to_double(bits, dtype);
  }

  /// The products' elements have a deviation of about 1.
  [[nodiscard]] Table table(Role role, int rank, std::uint64_t seed) const {
    const bool is_common = role == bias || (role != weight && call.op == Op::all_gather_gemm);
    std::mt19937_64 random(seed * 64 + role * 8 + (is_common ? 0 : rank));
    std::normal_distribution<double> normal;
    const double shrink = 1 / std::sqrt(static_cast<double>(call.gemm.shape.k));
    const std::size_t period = role == input || role == input_scale ? kRowPeriod : kColumnPeriod;
    Table result{1, role == bias || call.gemm.has_scale_vectors ? period : 1};
    if (role == input || role == weight) result = {period, call.gemm.shape.k};
    result.bits.resize(result.rows * result.columns);
    for (Bits& bits : result.bits) {
      const double x = normal(random);
      if (role >= input_scale) {
        bits = from_double(
            (1 + std::tanh(x) / 2) / kFp8Spread * (role == weight_scale ? shrink : 1), DType::f32);
      } else if (role != bias && fp8()) {
        bits = to_e4m3(x * kFp8Spread, fnuz);
      } else {
        bits = from_double(role == weight ? x * shrink : x, output_dtype());
      }
    }
    return result;
  }

  /// One period of a rank's product, rounded.
  [[nodiscard]] std::vector<double> product(int rank, std::uint64_t seed) const {
    const auto values = [&](const Table& of, DType dtype) {
      std::vector<double> wide(of.bits.size());
      std::ranges::transform(of.bits, wide.begin(), [&](Bits bits) { return value(bits, dtype); });
      return wide;
    };
    const auto a = values(table(input, rank, seed), call.dtype);
    const auto b = values(table(weight, rank, seed).transposed(), call.dtype);
    const auto rows = values(table(input_scale, rank, seed), DType::f32);
    const auto columns = values(table(weight_scale, rank, seed), DType::f32);
    const std::size_t depth = call.gemm.shape.k;
    std::vector<double> sums(kRowPeriod * kColumnPeriod);
    for (std::size_t row = 0; row < kRowPeriod; ++row) {
      double* const out = &sums[row * kColumnPeriod];
      for (std::size_t k = 0; k < depth; ++k) {
        const double factor = a[row * depth + k];
        for (std::size_t j = 0; j < kColumnPeriod; ++j) out[j] += factor * b[k * kColumnPeriod + j];
      }
      for (std::size_t j = 0; j < kColumnPeriod; ++j) {
        if (fp8()) out[j] *= rows[row % rows.size()] * columns[j % columns.size()];
        out[j] = to_double(from_double(out[j], output_dtype()), output_dtype());
      }
    }
    return sums;
  }

  /// The sum of some ranks' products, with the bias and the activation.
  [[nodiscard]] Table finished(int first, int end, std::uint64_t seed) const {
    std::vector<double> sums(kRowPeriod * kColumnPeriod);
    for (int rank = first; rank < end; ++rank) {
      std::ranges::transform(sums, product(rank, seed), sums.begin(), std::plus());
    }
    const Table offsets = table(bias, 0, seed);
    Table result{kRowPeriod, kColumnPeriod};
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (call.gemm.has_bias) sums[i] += to_double(offsets.bits[i % kColumnPeriod], output_dtype());
      result.bits.push_back(from_double(activate(call.gemm.activation, sums[i]), output_dtype()));
    }
    return result;
  }

  [[nodiscard]] Content output(int rank, std::uint64_t seed) const {
    const auto [m, n, k] = call.gemm.shape;
    const DType dtype = output_dtype();
    if (call.op == Op::gemm_all_reduce) return finished(0, world, seed).tiled(n, 0, dtype);
    const std::size_t own = m / world * rank;
    if (call.op == Op::gemm_reduce_scatter) return finished(0, world, seed).tiled(n, own, dtype);
    if (call.op != Op::gemm_all_to_all) return finished(rank, rank + 1, seed).tiled(n, 0, dtype);
    std::vector<Content> parts(world);
    for (int peer = 0; peer < world; ++peer) {
      parts[peer] = finished(peer, peer + 1, seed).tiled(n, own, dtype);
    }
    return interleaved(parts, m / world * n * size_of(dtype));
  }

  /// Adding in fp32 can move a rank's product to the next number, which is this far at most.
  [[nodiscard]] bool is_close(Bits got, Bits expected) const {
    const DType dtype = output_dtype();
    const double unit = dtype == DType::bf16 ? 0x1p-8 : fp8() ? 0x1p-10 : 0x1p-11;
    const double wanted = to_double(expected, dtype);
    return std::abs(to_double(got, dtype) - wanted) <= unit * (12 + 2 * std::abs(wanted));
  }
};

}  // namespace

Workload gemm_workload(const Call& call, int rank, const Topology& topology) {
  const Model model{call, topology.world, has_fnuz(topology.family)};
  const GemmCall gemm = call.gemm;
  const std::size_t m = gemm.shape.m;
  const std::size_t n = gemm.shape.n;
  const std::size_t k = gemm.shape.k;
  const bool gathers = gemm::of(call.op).gathers_input;
  const std::size_t input_rows = gathers ? m / topology.world : m;
  const std::size_t output_rows = gemm::of(call.op).scatters_output ? m / topology.world : m;
  const auto operand = [=](Model::Role role, std::size_t rows, std::size_t width, DType dtype,
                           std::size_t first = 0) {
    const bool transposes = role == Model::weight && gemm.layout == WeightLayout::kn;
    return Operand{.bytes = rows * width * size_of(dtype),
                   .dtype = dtype,
                   .content =
                       [=](std::uint64_t seed) {
                         const Table table = model.table(role, rank, seed);
                         return transposes ? table.transposed().tiled(rows, 0, dtype)
                                           : table.tiled(width, first, dtype);
                       },
                   .alignment = kPackBytes};
  };

  Workload work{.needs_rehearsal = true,
                .quick_repeats = repeats_for(gemm.shape, topology.world) / kCarefulFactor + 1};
  work.inputs = {operand(Model::input, input_rows, k, call.dtype, gathers ? input_rows * rank : 0),
                 operand(Model::weight, n, k, call.dtype),
                 operand(Model::bias, 1, n, model.output_dtype()),
                 operand(Model::input_scale, 1, gemm.has_scale_vectors ? m : 1, DType::f32),
                 operand(Model::weight_scale, 1, gemm.has_scale_vectors ? n : 1, DType::f32)};
  work.outputs = {{.bytes = output_rows * n * size_of(model.output_dtype()),
                   .dtype = model.output_dtype(),
                   .content = [=](std::uint64_t seed) { return model.output(rank, seed); },
                   .tolerates = [=](Bits got, Bits wanted) { return model.is_close(got, wanted); },
                   .alignment = kPackBytes}};
  const bool keeps = gathers && gemm.keeps_input;
  if (keeps) {
    work.outputs.insert(work.outputs.begin(), operand(Model::input, m, k, call.dtype));
    const auto own = static_cast<std::ptrdiff_t>(rank * work.inputs[0].bytes);
    if (call.in_place) work.outputs[0].overlays = {0, -own};
  }
  work.enqueue = [=](Communicator& comm, auto in, auto out, Stream stream) {
    GemmOptions options{.layout = gemm.layout,
                        .bias = gemm.has_bias ? in[Model::bias] : nullptr,
                        .activation = gemm.activation,
                        .output_dtype = model.output_dtype(),
                        .gathered = keeps ? out[0] : nullptr,
                        .algorithm = call.algorithm,
                        .tiling = gemm.tiling};
    if (model.fp8()) {
      options.input_scale = {static_cast<float*>(in[Model::input_scale]), gemm.has_scale_vectors};
      options.weight_scale = {static_cast<float*>(in[Model::weight_scale]), gemm.has_scale_vectors};
    }
    gemm::submit(comm, call.op, in[0], in[1], out.back(), gemm.shape, call.dtype, stream, options);
  };
  return work;
}

}  // namespace jitccl::harness

// A GEMM's matrices are random, but their rows repeat with a prime period. That makes an fp64
// reference cheap at any size, and a tile that lands in the wrong place still shows.

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <random>

#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/dispatch/gemm/tilings.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "templates/abi.cuh"
#include "tools/harness/gemm_timing.hpp"

namespace jitccl::harness {
namespace {

constexpr std::size_t kRowPeriod = 61;
constexpr std::size_t kColumnPeriod = 67;
constexpr double kFp8Spread = 16;
/// A weight's block scales repeat after this many rows of blocks.
constexpr std::size_t kBlockPeriod = 3;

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
  [[nodiscard]] bool has_blocks() const { return fp8() && call.gemm.scales == Scales::block; }
  [[nodiscard]] std::size_t depth_blocks() const {
    return gemm::ceil_div(call.gemm.shape.k, kScaleBlock);
  }
  [[nodiscard]] std::size_t shard_rows() const {
    return std::max(call.gemm.shard_rows, gemm::ceil_div(call.gemm.shape.m, world));
  }
  [[nodiscard]] std::size_t rows_of(int rank) const {
    const std::size_t m = call.gemm.shape.m;
    return std::min(m, (rank + 1) * shard_rows()) - std::min(m, rank * shard_rows());
  }
  [[nodiscard]] std::size_t output_columns() const {
    return call.gemm.shape.n / (call.gemm.is_gated ? 2 : 1);
  }
  /// The product's columns repeat after this many.
  [[nodiscard]] std::size_t column_period() const {
    return has_blocks() ? std::min(kColumnPeriod * kBlockPeriod * kScaleBlock, call.gemm.shape.n)
                        : kColumnPeriod;
  }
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
    Table result{1, role == bias || call.gemm.scales == Scales::vector ? period : 1};
    if (role >= input_scale && has_blocks())
      result = {role == input_scale ? period : kBlockPeriod, depth_blocks()};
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
    const std::size_t step = has_blocks() ? kScaleBlock : depth;
    std::vector<double> rounded(kRowPeriod * column_period());
    for (std::size_t row = 0; row < kRowPeriod; ++row) {
      std::array<std::array<double, kColumnPeriod>, kBlockPeriod> sums{};
      for (std::size_t first = 0; first < depth; first += step) {
        std::array<double, kColumnPeriod> part{};
        for (std::size_t k = first; k < std::min(first + step, depth); ++k) {
          const double factor = a[row * depth + k];
          for (std::size_t j = 0; j < kColumnPeriod; ++j)
            part[j] += factor * b[k * kColumnPeriod + j];
        }
        const auto scale = [&](std::size_t block, std::size_t j) {
          if (!has_blocks())
            return fp8() ? rows[row % rows.size()] * columns[j % columns.size()] : 1;
          return rows[row * depth_blocks() + first / step] *
                 columns[block * depth_blocks() + first / step];
        };
        for (std::size_t n = 0; n < kBlockPeriod * kColumnPeriod; ++n) {
          const auto [block, j] = std::pair(n / kColumnPeriod, n % kColumnPeriod);
          sums[block][j] += part[j] * scale(block, j);
        }
      }
      for (std::size_t j = 0; j < column_period(); ++j) {
        rounded[row * column_period() + j] =
            round(sums[j / kScaleBlock % kBlockPeriod][j % kColumnPeriod]);
      }
    }
    return rounded;
  }

  [[nodiscard]] double round(double x) const {
    return to_double(from_double(x, output_dtype()), output_dtype());
  }

  /// The sum of some ranks' products, with the bias, the activation and the gate.
  [[nodiscard]] Table finished(int first, int end, std::uint64_t seed) const {
    const std::size_t period = column_period();
    std::vector<double> sums(kRowPeriod * period);
    for (int rank = first; rank < end; ++rank) {
      std::ranges::transform(sums, product(rank, seed), sums.begin(), std::plus());
    }
    const Table offsets = table(bias, 0, seed);
    const auto biased = [&](std::size_t row, std::size_t j) {
      return sums[row * period + j % period] +
             (call.gemm.has_bias ? to_double(offsets.bits[j % kColumnPeriod], output_dtype()) : 0);
    };
    Table result{kRowPeriod, period};
    for (std::size_t i = 0; i < sums.size(); ++i) {
      double value = activate(call.gemm.activation, biased(i / period, i % period));
      if (call.gemm.is_gated)
        value = round(value) * round(biased(i / period, i % period + output_columns()));
      result.bits.push_back(from_double(value, output_dtype()));
    }
    return result;
  }

  [[nodiscard]] Content output(int rank, std::uint64_t seed) const {
    const std::size_t n = output_columns();
    const DType dtype = output_dtype();
    if (call.op == Op::gemm_all_reduce) return finished(0, world, seed).tiled(n, 0, dtype);
    const std::size_t own = shard_rows() * rank;
    if (call.op == Op::gemm_reduce_scatter) return finished(0, world, seed).tiled(n, own, dtype);
    if (call.op != Op::gemm_all_to_all) return finished(rank, rank + 1, seed).tiled(n, 0, dtype);
    std::vector<Content> parts(world);
    for (int peer = 0; peer < world; ++peer) {
      parts[peer] = finished(peer, peer + 1, seed).tiled(n, own, dtype);
    }
    return interleaved(parts, rows_of(rank) * n * size_of(dtype));
  }

  /// Adding in fp32 can move a rank's product to the next number, which is this far at most. A gate
  /// multiplies that by a value of up to about 4.
  [[nodiscard]] bool is_close(Bits got, Bits expected) const {
    const DType dtype = output_dtype();
    const double unit = dtype == DType::bf16 ? 0x1p-8 : fp8() ? 0x1p-10 : 0x1p-11;
    const double wanted = to_double(expected, dtype);
    return std::abs(to_double(got, dtype) - wanted) <=
           unit * (12 + 2 * std::abs(wanted)) * (call.gemm.is_gated ? 4 : 1);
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
  const std::size_t input_rows = gathers ? model.rows_of(rank) : m;
  const std::size_t first_row = gathers ? model.shard_rows() * rank : 0;
  std::size_t output_rows = gemm::of(call.op).scatters_output ? model.rows_of(rank) : m;
  if (call.op == Op::gemm_all_to_all) output_rows = topology.world * model.rows_of(rank);
  const bool is_vector = gemm.scales == Scales::vector;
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
  work.inputs = {operand(Model::input, input_rows, k, call.dtype, first_row),
                 operand(Model::weight, n, k, call.dtype),
                 operand(Model::bias, 1, n, model.output_dtype()),
                 operand(Model::input_scale, 1, is_vector ? m : 1, DType::f32),
                 operand(Model::weight_scale, 1, is_vector ? n : 1, DType::f32)};
  const std::size_t blocks = model.depth_blocks();
  if (model.has_blocks()) {
    work.inputs[Model::input_scale] =
        operand(Model::input_scale, input_rows, blocks, DType::f32, first_row);
    work.inputs[Model::weight_scale] =
        operand(Model::weight_scale, gemm::ceil_div(n, kScaleBlock), blocks, DType::f32);
  }
  work.outputs = {{.bytes = output_rows * model.output_columns() * size_of(model.output_dtype()),
                   .dtype = model.output_dtype(),
                   .content = [=](std::uint64_t seed) { return model.output(rank, seed); },
                   .tolerates = [=](Bits got, Bits wanted) { return model.is_close(got, wanted); },
                   .alignment = kPackBytes}};
  if (gathers) work.inputs[0].room = model.shard_rows() * k * size_of(call.dtype);
  if (call.op == Op::gemm_reduce_scatter || call.op == Op::gemm_all_to_all) {
    work.outputs[0].room =
        model.shard_rows() * (call.op == Op::gemm_all_to_all ? topology.world : 1) * n * 2;
  }
  const bool keeps = gathers && gemm.keeps_input;
  const bool keeps_scales = keeps && model.has_blocks();
  if (keeps_scales)
    work.outputs.insert(work.outputs.begin(), operand(Model::input_scale, m, blocks, DType::f32));
  if (keeps) {
    work.outputs.insert(work.outputs.begin(), operand(Model::input, m, k, call.dtype));
    const auto own = static_cast<std::ptrdiff_t>(std::min(first_row, m) * k * size_of(call.dtype));
    if (call.in_place) work.outputs[0].overlays = {0, -own};
  }
  work.enqueue = [=](Communicator& comm, auto in, auto out, Stream stream) {
    GemmOptions options{.layout = gemm.layout,
                        .bias = gemm.has_bias ? in[Model::bias] : nullptr,
                        .activation = gemm.activation,
                        .output_dtype = model.output_dtype(),
                        .gathered = keeps ? out[0] : nullptr,
                        .algorithm = call.algorithm,
                        .tiling = gemm.tiling,
                        .gated = gemm.is_gated,
                        .gathered_scale = keeps_scales ? static_cast<float*>(out[1]) : nullptr,
                        .shard_rows = gemm.shard_rows};
    if (model.fp8()) {
      options.input_scale = {static_cast<float*>(in[Model::input_scale]), is_vector,
                             model.has_blocks()};
      options.weight_scale = {static_cast<float*>(in[Model::weight_scale]), is_vector,
                              model.has_blocks()};
    }
    gemm::submit(comm, call.op, in[0], in[1], out.back(), gemm.shape, call.dtype, stream, options);
  };
  return work;
}

}  // namespace jitccl::harness

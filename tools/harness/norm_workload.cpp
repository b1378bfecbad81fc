// The reference for the fused norms. It follows the documented order of operations, so results
// are compared bit for bit.

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <memory>

#include "templates/abi.cuh"
#include "tools/harness/routing.hpp"

namespace jitccl::harness {
namespace {

constexpr std::size_t kDistinctRows = 5;  ///< Rows repeat after this many.
constexpr std::size_t kZeroRow = 3;       ///< All zeros, in calls with awkward data.
constexpr float kStaticScale = 0.37F;     ///< Small enough that some results saturate.
constexpr int kResidual = kMaxRanks;      ///< Data is drawn for these as for further ranks.
constexpr int kWeight = kMaxRanks + 1;

using Lanes = std::array<float, 32>;

float butterfly(Lanes lanes) {
  for (std::size_t half = lanes.size() / 2; half > 0; half /= 2) {
    for (std::size_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

float sum_of_squares(const std::vector<float>& row, std::size_t pack_elements) {
  Lanes groups{};
  const std::size_t group_elements = groups.size() * pack_elements;
  for (std::size_t start = 0; start < row.size(); start += group_elements) {
    Lanes packs{};
    for (std::size_t i = start; i < std::min(row.size(), start + group_elements); ++i) {
      packs[(i - start) / pack_elements] += row[i] * row[i];
    }
    groups[start / group_elements % groups.size()] += butterfly(packs);
  }
  return butterfly(groups);
}

struct Model {
  Call call;
  int world;
  bool fnuz;

  [[nodiscard]] std::size_t hidden() const { return call.hidden(); }
  /// The rows of the input that make one token.
  [[nodiscard]] std::size_t terms() const { return is_moe(call.op) ? call.moe.top_k : 1; }
  [[nodiscard]] std::size_t rows() const { return std::min(call.rows, kDistinctRows); }
  [[nodiscard]] bool writes_scales() const { return call.fp8 >= Fp8::token_scales; }
  [[nodiscard]] std::size_t scaled_together() const {
    return call.fp8 == Fp8::block_scales ? kScaleBlock : hidden();
  }
  [[nodiscard]] DType dtype_of(int which) const {
    const bool is_f32 =
        which == kWeight ? call.weight_is_f32 : which == kResidual && call.residual_is_f32;
    return is_f32 ? DType::f32 : call.dtype;
  }
  [[nodiscard]] float value(Bits bits, int which = 0) const {
    return static_cast<float>(to_double(bits, dtype_of(which)));
  }

  [[nodiscard]] std::vector<Bits> tensor(int which, std::uint64_t seed) const {
    const std::size_t length = hidden() * (which < kResidual ? terms() : 1);
    std::vector<Bits> elements(length * (which == kWeight ? 1 : rows()));
    for (std::size_t i = 0; i < elements.size(); ++i) {
      if (call.data == Data::awkward && i / length == kZeroRow) continue;
      elements[i] = element(seed * 2, which, i, dtype_of(which), Data::ordinary);
    }
    return elements;
  }

  /// The row of each term. In a grouped input a token's rows are reversed, and some are skipped.
  [[nodiscard]] std::vector<std::int32_t> rows_of_terms(std::size_t tokens) const {
    std::vector<std::int32_t> all;
    for (std::size_t token = 0; token < tokens; ++token) {
      for (std::size_t k = 0; k < terms(); ++k) {
        const std::size_t row = token * terms() + (call.moe.is_grouped ? terms() - 1 - k : k);
        const bool is_skipped = call.moe.is_grouped && (token % kDistinctRows + k) % 3 == 0;
        all.push_back(is_skipped ? -1 : static_cast<std::int32_t>(row));
      }
    }
    return all;
  }

  [[nodiscard]] std::vector<float> weights_of_terms(int rank, std::uint64_t seed) const {
    std::vector<float> all(rows() * terms());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = routing_weight(seed, rank, i);
    return all;
  }

  /// What a rank adds to the sum.
  [[nodiscard]] std::vector<Bits> share(int rank, std::uint64_t seed) const {
    std::vector<Bits> input = tensor(rank, seed);
    if (!is_moe(call.op)) return input;
    const std::vector<std::int32_t> row_of = rows_of_terms(rows());
    const std::vector<float> weights = weights_of_terms(rank, seed);
    std::vector<Bits> sums(rows() * hidden());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      float sum = 0;
      for (std::size_t k = 0; k < terms(); ++k) {
        const std::size_t term = i / hidden() * terms() + k;
        if (row_of[term] < 0) continue;
        sum = std::fma(weights[term], value(input[row_of[term] * hidden() + i % hidden()]), sum);
      }
      sums[i] = from_double(sum, call.dtype);
    }
    return sums;
  }

  [[nodiscard]] std::vector<Bits> sum_and_residual(std::uint64_t seed) const {
    std::vector<std::vector<Bits>> inputs(world);
    for (int rank = 0; rank < world; ++rank) inputs[rank] = share(rank, seed);
    std::vector<Bits> result = tensor(kResidual, seed);
    std::vector<Bits> column(world);
    for (std::size_t i = 0; i < result.size(); ++i) {
      for (int rank = 0; rank < world; ++rank) column[rank] = inputs[rank][i];
      const Bits sum = reduce(column, call.dtype, ReduceOp::sum);
      result[i] =
          from_double(call.has_residual ? value(sum) + value(result[i], kResidual) : value(sum),
                      dtype_of(kResidual));
    }
    return result;
  }

  /// The output, the new residual, the fp8 output and its scales.
  [[nodiscard]] std::array<std::vector<Bits>, 4> results(std::uint64_t seed) const {
    std::array<std::vector<Bits>, 4> all{{{}, sum_and_residual(seed)}};
    auto& [output, residual, fp8, scales] = all;
    const std::vector<Bits> weights = tensor(kWeight, seed);
    const float most = fnuz ? 240 : 448;
    for (std::size_t start = 0; start < residual.size(); start += hidden()) {
      std::vector<float> row(hidden());
      for (std::size_t i = 0; i < row.size(); ++i) row[i] = value(residual[start + i], kResidual);
      const float mean = sum_of_squares(row, kPackBytes / size_of(call.dtype)) *
                         (1 / static_cast<float>(row.size()));
      const float factor = 1 / std::sqrt(mean + kNormEpsilon);
      for (std::size_t i = 0; i < row.size(); ++i) {
        const float weight =
            call.one_plus_weight ? 1 + value(weights[i], kWeight) : value(weights[i], kWeight);
        output.push_back(from_double(row[i] * weight * factor, call.dtype));
      }
    }
    for (std::size_t start = 0; start < output.size(); start += scaled_together()) {
      const auto together = std::span(output).subspan(start, scaled_together());
      float largest = 0;
      for (const Bits bits : together) largest = std::max(largest, std::abs(value(bits)));
      const float scale =
          writes_scales() ? std::max(largest / most, 1 / (most * 512)) : kStaticScale;
      scales.push_back(std::bit_cast<u32>(scale));
      for (const Bits bits : together) fp8.push_back(to_e4m3(value(bits) * (1 / scale), fnuz));
    }
    return all;
  }
};

}  // namespace

Workload norm_workload(const Call& call, int rank, const Topology& topology) {
  const Model model{call, topology.world, has_fnuz(topology.family)};
  const std::size_t size = size_of(call.dtype);
  const std::size_t bytes = call.count * size;
  const auto input = [=](int which, std::size_t count) {
    const DType dtype = model.dtype_of(which);
    return Operand{count * size_of(dtype), dtype,
                   [=](auto seed) { return repeating(model.tensor(which, seed), size_of(dtype)); }};
  };
  // The four results are worked out together, once a seed.
  const auto known =
      std::make_shared<std::optional<std::pair<std::uint64_t, std::array<std::vector<Bits>, 4>>>>();
  const auto output = [=](int which, std::size_t length, DType dtype) {
    return Operand{length, dtype, [=](std::uint64_t seed) {
                     auto& cached = *known;
                     if (!cached || cached->first != seed) cached = {seed, model.results(seed)};
                     return repeating(cached->second[which], size_of(dtype));
                   }};
  };
  const auto scale = [](auto) {
    return repeating({std::bit_cast<u32>(kStaticScale)}, sizeof(float));
  };

  Workload work;
  const std::size_t terms = is_moe(call.op) ? call.rows * model.terms() : 0;
  work.inputs = {input(rank, call.count * model.terms()),
                 input(kResidual, call.count),
                 input(kWeight, model.hidden()),
                 {sizeof(float), DType::f32, scale},
                 {terms * sizeof(std::int32_t), DType::i32,
                  [=](auto) { return repeating(model.rows_of_terms(call.rows)); }},
                 {terms * sizeof(float), DType::f32,
                  [=](auto seed) { return repeating(model.weights_of_terms(rank, seed)); }}};
  work.outputs = {
      output(0, bytes, call.dtype), output(1, work.inputs[1].bytes, work.inputs[1].dtype),
      output(2, call.fp8 != Fp8::none ? call.count : 0, DType::f8_e4m3),
      output(3, model.writes_scales() ? call.count / model.scaled_together() * sizeof(float) : 0,
             DType::f32)};
  if (call.in_place) {
    if (!is_moe(call.op)) work.outputs[0].overlays = {0, 0};
    work.outputs[1].overlays = {1, 0};
  }
  work.enqueue = [=](Communicator& comm, auto in, auto out, Stream stream) {
    const RmsNorm norm{
        .weight = in[2],
        .residual = call.has_residual ? in[1] : nullptr,
        .residual_out = out[1],
        .epsilon = kNormEpsilon,
        .one_plus_weight = call.one_plus_weight,
        .fp8_output = call.fp8 != Fp8::none ? out[2] : nullptr,
        .static_scale = call.fp8 == Fp8::static_scale ? static_cast<float*>(in[3]) : nullptr,
        .token_scales = call.fp8 == Fp8::token_scales ? static_cast<float*>(out[3]) : nullptr,
        .algorithm = call.algorithm,
        .weight_is_f32 = call.weight_is_f32,
        .residual_is_f32 = call.residual_is_f32,
        .block_scales = call.fp8 == Fp8::block_scales ? static_cast<float*>(out[3]) : nullptr};
    if (!is_moe(call.op)) {
      comm.all_reduce_rmsnorm(in[0], out[0], call.rows, model.hidden(), call.dtype, stream, norm);
      return;
    }
    const ExpertSum experts{call.moe.is_grouped ? static_cast<std::int32_t*>(in[4]) : nullptr,
                            static_cast<float*>(in[5]), terms};
    comm.moe_all_reduce_rmsnorm(in[0], out[0], {call.rows, 0, model.hidden(), call.moe.top_k},
                                call.dtype, stream, experts, norm);
  };
  work.traffic = static_cast<double>((3 + model.terms()) * bytes + work.outputs[2].bytes);
  return work;
}

}  // namespace jitccl::harness

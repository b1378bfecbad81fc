// The fused norm, beside the plain all-reduce and beside all-reduce followed by a norm kernel.

#include <fmt/core.h>

#include "runtime/base/names.hpp"
#include "templates/norm_abi.cuh"
#include "tools/harness/own_kernel.hpp"
#include "tools/harness/timing.hpp"

namespace jitccl {
namespace {

// The usual norm kernel: a block a row, which it holds in registers. It overlaps its launch with
// the all-reduce, and adds in the fused kernel's order, so that the same reference checks both.
constexpr std::string_view kSeparateNorm = R"(
#include "collectives/elements.cuh"
#include "norm_abi.cuh"
namespace jitccl {
JITCCL_DEVICE float sum_of_32_lanes(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += shuffle_xor(value, distance);
  return value;
}
JITCCL_DEVICE void separate_norm(const NormArgs& args) {
  using Values = Elements<bf16>;
  JITCCL_SHARED float totals[32];
  const u32 at = block_index() * args.row_packs + thread_index();
  const Values weight = Values::of(load(static_cast<const Pack*>(args.weight) + thread_index()));
  await_previous_kernel();
  admit_next_kernel();
  Values row = Values::of(load(static_cast<const Pack*>(args.sum.output) + at));
  const Values residual = Values::of(load(static_cast<const Pack*>(args.residual) + at));
  for (int k = 0; k < 8; ++k) row.at[k] += residual.at[k];
  store(static_cast<Pack*>(args.residual_out) + at, row.rounded());
  row = Values::of(row.rounded());
  float squares = 0;
  for (const float value : row.at) squares += value * value;
  squares = sum_of_32_lanes(squares);
  const u32 lane = thread_index() % 32;
  if (lane == 0) totals[thread_index() / 32] = squares;
  block_sync();
  squares = sum_of_32_lanes(lane < thread_count() / 32 ? totals[lane] : 0);
  const float factor = 1 / square_root(squares * args.inverse_hidden + args.epsilon);
  for (int k = 0; k < 8; ++k) row.at[k] = row.at[k] * weight.at[k] * factor;
  store(static_cast<Pack*>(args.sum.output) + at, row.rounded());
}
})";

void compare(harness::Rank& rank, const Function& separate_norm, u32 tokens, u32 hidden) {
  const u32 bytes = tokens * hidden * 2;
  const harness::Call call{
      .op = Op::all_reduce_rmsnorm, .count = std::size_t{tokens} * hidden, .rows = tokens};
  harness::Batch batch(rank, {call});
  const auto in = batch.inputs(0);
  const auto out = batch.outputs(0);
  const NormArgs args{.sum = {.output = out[0]},
                      .residual = in[1],
                      .residual_out = out[1],
                      .weight = in[2],
                      .row_packs = hidden / 8,
                      .inverse_hidden = 1 / static_cast<float>(hidden),
                      .epsilon = harness::kNormEpsilon};
  const auto plain = [&] {
    rank.comm.all_reduce(in[0], out[0], call.count, DType::bf16, rank.stream);
  };
  const auto unfused = [&] {
    plain();
    rank.engine.device->launch({separate_norm.get(), static_cast<int>(tokens),
                                static_cast<int>(args.row_packs),
                                std::as_bytes(std::span(&args, 1)), rank.stream});
  };
  const auto checked = [&](const std::function<void()>& enqueue) {
    batch.load(1);
    const double us = time_in_graph(rank, harness::repeats_for(bytes), enqueue);
    for (const auto& mistake : batch.verify()) throw std::runtime_error(mistake.text);
    return us;
  };
  const double fused_us = checked([&] { batch.enqueue(); });
  const double unfused_us = checked(unfused);
  const double plain_us = time_in_graph(rank, harness::repeats_for(bytes), plain);
  if (rank.index() != 0) return;
  fmt::print("{:5} {:6} {:6} {:10.2f} {:8.2f} {:8.2f} {:+8.2f}\n", rank.world(), tokens, hidden,
             plain_us, unfused_us, fused_us, fused_us - plain_us);
}

void run() {
  harness::allow_many_streams();
  const Settings settings = read_settings();
  fmt::print("ranks tokens hidden all-reduce  unfused    fused    extra\n");
  for (const int world : {2, 4, 8}) {
    harness::run_ranks({world, settings, /*partition=*/true}, [&](harness::Rank& rank) {
      const Function separate_norm =
          harness::load_own_kernel(rank, kSeparateNorm, "separate_norm", "NormArgs", 1024);
      for (const u32 hidden : {4096, 8192}) {
        for (const u32 tokens : {1, 2, 4, 8, 16, 32, 128, 512, 4096}) {
          compare(rank, separate_norm, tokens, hidden);
        }
      }
    });
  }
}

}  // namespace
}  // namespace jitccl

int main() try { jitccl::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

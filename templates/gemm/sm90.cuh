#pragma once

#include "gemm/compose.cuh"

namespace jitccl::gemm {

/// The main loop of sm90. The first three warps run the prologue and the epilogue, the fourth
/// issues the TMA loads, and each further warpgroup multiplies 64 rows of a tile. So a tile is
/// stored, sent or reduced while the next one is computed.
template <class In, class Out, Layout Weights, class Tiles>
class Sm90 {
 public:
  using Input = In;
  using Output = Out;
  using Shape = Tiles;
  /// Where the stages leave room for only half a tile, the other half waits in registers.
  static constexpr bool kHalves =
      (Shape::kM + Shape::kN) * 128 * Shape::kStages + Shape::kM * Shape::kN * 2 > kSm90RoomBytes;
  static constexpr u32 kStrip = kHalves ? Shape::kN / 2 : Shape::kN;

  struct EpilogueWarps {
    static constexpr u32 kThreads = 96;
    static constexpr u32 kMostLoads =
        kHasOldAssembler ? 8 : 16;  ///< A thread has this many in flight.
    static JITCCL_DEVICE bool all(bool mine) { return first_threads_all<kThreads>(mine); }
  };

  template <class Work>
  static JITCCL_DEVICE void run(const GemmArgs& args, Work& work) {
    const Sm90 loop(args, shared_memory<0>());
    const u32 wave = uniform(thread_index() / kWaveSize);
    if (thread_index() == 0) loop.set_up_barriers();
    cluster_sync<kCluster>();
    if (wave >= 4) {
      if constexpr (kHalves) take_registers<192>();
      loop.multiply(work, wave - 4);
    } else {
      if constexpr (kHalves) yield_registers<120>();
      // Without the shuffle, the assembler reads a special register for the address in every turn
      // of the loop, which slows small products by a tenth.
      wave == 3 ? Sm90(args, uniform(loop.base_)).fetch(work) : loop.serve(work);
    }
    // The other block of a cluster may still signal this one.
    if constexpr (kCluster > 1) cluster_barrier();
  }

 private:
  static constexpr u32 kM = Shape::kM;
  static constexpr u32 kN = Shape::kN;
  static constexpr u32 kStages = Shape::kStages;
  static constexpr u32 kCluster = Shape::kCluster;
  static constexpr u32 kRowBytes = 128;
  static constexpr u32 kStageBytes = (kM + kN) * kRowBytes;
  static constexpr u32 kMultiplyingWaves = kM / 16;
  /// Weights stored [K, N] lie in panels of 64 columns.
  static constexpr u32 kPanelBytes = Shape::kK * kRowBytes;
  static constexpr bool kIsFp8 = kSame<In, f8>;
  static_assert(Shape::kK * sizeof(In) == kRowBytes && (!kIsFp8 || Weights == Layout::nk));

  /// A place in the ring of stages.
  struct Cursor {
    JITCCL_DEVICE void advance() {
      if (++stage != kStages) return;
      stage = 0;
      parity ^= 1;
    }
    u32 stage = 0;
    u32 parity = 0;
  };

  JITCCL_DEVICE Sm90(const GemmArgs& args, SharedAddress base) : args_(args), base_(base) {}

  [[nodiscard]] JITCCL_DEVICE SharedAddress inputs(u32 stage) const {
    return base_ + stage * kStageBytes;
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress weights(u32 stage) const {
    return inputs(stage) + kM * kRowBytes;
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress staged() const { return inputs(kStages); }
  [[nodiscard]] JITCCL_DEVICE SharedAddress full(u32 stage) const {
    return staged() + kM * kStrip * sizeof(Out) + stage * sizeof(u64);
  }
  [[nodiscard]] JITCCL_DEVICE SharedAddress empty(u32 stage) const { return full(kStages + stage); }
  [[nodiscard]] JITCCL_DEVICE SharedAddress strip_ready() const { return full(2 * kStages); }
  [[nodiscard]] JITCCL_DEVICE SharedAddress strip_taken() const { return full(2 * kStages + 1); }
  [[nodiscard]] JITCCL_DEVICE u32 depth() const { return ceil_div(args_.k, Shape::kK); }

  JITCCL_DEVICE void set_up_barriers() const {
#pragma unroll 1
    for (u32 stage = 0; stage < kStages; ++stage) {
      make_barrier(full(stage), 1);
      make_barrier(empty(stage), kMultiplyingWaves * kCluster);
    }
    make_barrier(strip_ready(), kMultiplyingWaves * kWaveSize);
    make_barrier(strip_taken(), EpilogueWarps::kThreads);
    publish_barriers();
  }

  /// These waits end because those for peers do, and a block's tile waits for few of them. Only a
  /// defect outlasts 16 deadlines, as the host counts them: the job may have been suspended.
  template <bool Naps = false>
  JITCCL_DEVICE void await(SharedAddress barrier, u32 parity) const {
    await_phase<Naps>(barrier, parity, &args_.team.host->clock, u64{16} * args_.team.timeout + 64);
  }

  template <class Work>
  JITCCL_DEVICE void serve(Work& work) const {
    u32 parity = 0;
    work.serve(
        staged(), [&](const Tile&) { await<true>(strip_ready(), parity); },
        [&] {
          arrive(strip_taken());
          parity ^= 1;
        });
  }

  template <class Work>
  JITCCL_DEVICE void fetch(Work& work) const {
    Cursor at;
#pragma unroll 1
    for (u32 step = 0; step < work.tiles(); ++step) {
      const Tile tile = work.tile(step);
      const Source source = work.source(tile, kWaveSize);
      fence_async_proxy();
      if (thread_index() % kWaveSize != 0) continue;
#pragma unroll 1
      for (u32 slab = 0; slab < depth(); ++slab, at.advance()) {
        await(empty(at.stage), at.parity ^ 1);
        expect_bytes(full(at.stage), kStageBytes);
        copy_box<1>(inputs(at.stage), source.map, slab * kRowBytes, source.row, full(at.stage));
        fetch_weights(tile, slab, at.stage);
      }
    }
  }

  /// The blocks of a cluster need the same weights, so each fetches a share for all.
  JITCCL_DEVICE void fetch_weights(const Tile& tile, u32 slab, u32 stage) const {
    const u32 row =
        block_index() % kCluster * ((Weights == Layout::nk ? kN : Shape::kK) / kCluster);
    const SharedAddress to = weights(stage) + row * kRowBytes;
    if constexpr (Weights == Layout::nk) {
      copy_box<kCluster>(to, &args_.weight_map, slab * kRowBytes, tile.column + row, full(stage));
    } else {
#pragma unroll
      for (u32 panel = 0; panel < kN * sizeof(In) / kRowBytes; ++panel) {
        copy_box<kCluster>(to + panel * kPanelBytes, &args_.weight_map,
                           tile.column * sizeof(In) + panel * kRowBytes, slab * Shape::kK + row,
                           full(stage));
      }
    }
  }

  JITCCL_DEVICE void start_product(float (&sums)[kN / 2], u32 group, u32 stage, bool adds) const {
    constexpr bool kTransposed = Weights == Layout::kn;
    constexpr u32 kStepBytes = 32;
    begin_warpgroup_mma();
#pragma unroll
    for (u32 step = 0; step < kRowBytes / kStepBytes; ++step) {
      warpgroup_mma<In, kTransposed>(
          sums,
          describe_operand(inputs(stage) + group * 64 * kRowBytes, 0) + step * kStepBytes / 16,
          describe_operand(weights(stage), kTransposed ? kPanelBytes : 0) +
              step * (kTransposed ? 16 * kRowBytes : kStepBytes) / 16,
          adds || step != 0);
    }
    commit_warpgroup_mma();
  }

  JITCCL_DEVICE void release(u32 stage) const {
    const u32 lane = thread_index() % kWaveSize;
    if (lane < kCluster) kCluster == 1 ? arrive(empty(stage)) : arrive_in_block(empty(stage), lane);
  }

  /// It calls `meanwhile()` while the tensor cores are busy.
  template <class Meanwhile>
  JITCCL_DEVICE void accumulate(float (&sums)[kN / 2], u32 group, Cursor& at,
                                Meanwhile meanwhile) const {
#ifdef JITCCL_TRACE
    await(full(at.stage), at.parity);  // Until its input has come, a tile is not being computed.
#endif
    const Timed timed(args_.team, Activity::compute, thread_index() == 4 * kWaveSize);
    if constexpr (kIsFp8) {
      // The tensor cores keep fewer bits when they add fp8 products, so each stage's sum is added
      // to the total in fp32.
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll 1
      for (u32 slab = 0; slab < depth(); ++slab, at.advance()) {
        float part[kN / 2];
        await(full(at.stage), at.parity);
        start_product(part, group, at.stage, false);
        await_warpgroup_mma<0>();
        release(at.stage);
        take_up(part);
#pragma unroll
        for (u32 k = 0; k < kN / 2; ++k) sums[k] += part[k];
      }
    } else {
      if constexpr (kHasOldAssembler) {
#pragma unroll
        for (float& sum : sums) sum = 0;
      }
      u32 before = 0;
#pragma unroll 1
      for (u32 slab = 0; slab < depth(); ++slab, at.advance()) {
        await(full(at.stage), at.parity);
        start_product(sums, group, at.stage, slab != 0);
        await_warpgroup_mma<1>();
        if (slab != 0) release(before);
        before = at.stage;
        meanwhile();
      }
      await_warpgroup_mma<0>();
      release(before);
      take_up(sums);
    }
  }

  /// Sum k is in row lane / 4 + 8 * (k / 2 % 2), and column 8 * (k / 4) + lane % 4 * 2 + k % 2.
  JITCCL_DEVICE void scale(float (&sums)[kN / 2], const Tile& tile, u32 wave) const {
    const u32 lane = thread_index() % kWaveSize;
    const float rows[2] = {row_scale(args_, tile, wave * 16 + lane / 4),
                           row_scale(args_, tile, wave * 16 + lane / 4 + 8)};
#pragma unroll
    for (u32 k = 0; k < kN / 2; ++k) {
      sums[k] =
          sums[k] * rows[k / 2 % 2] * column_scale(args_, tile, k / 4 * 8 + lane % 4 * 2 + k % 2);
    }
  }

  static JITCCL_DEVICE Pack rounded(const float* sums) {
    Pack pack;
#pragma unroll
    for (u32 i = 0; i < 4; ++i) pack.word[i] = narrow(Out{}, {sums[2 * i], sums[2 * i + 1]});
    return pack;
  }

  /// `pack(i)` is this thread's part of 16 columns.
  template <class GetPack>
  JITCCL_DEVICE void hand_over(u32 wave, u32& parity, GetPack pack) const {
    const u32 lane = thread_index() % kWaveSize;
    await(strip_taken(), parity);
    parity ^= 1;
#pragma unroll
    for (u32 i = 0; i < kStrip / 16; ++i) {
      // The swizzle repeats every 128 bytes; saying so spares a register for each address.
      const u32 offset =
          swizzled<kStrip * sizeof(Out)>(wave * 16 + lane % 16, 2 * i % 8 + lane / 16);
      store_matrices(staged() + offset + i / 4 * 128, pack(i));
    }
    arrive(strip_ready());
  }

  template <class Work>
  JITCCL_DEVICE void multiply(const Work& work, u32 wave) const {
    Cursor at;
    u32 parity = 1;
    Pack held[kStrip / 16] = {};
    bool holds = false;
    const auto let_go = [&] {
      hand_over(wave, parity, [&](u32 i) { return held[i]; });
      holds = false;
    };
#pragma unroll 1
    for (u32 step = 0; step < work.tiles(); ++step) {
      float sums[kN / 2];
      accumulate(sums, wave / 4, at, [&] {
        if (holds && wave_all(phase_has_ended<false>(strip_taken(), parity))) let_go();
      });
      if constexpr (kIsFp8) scale(sums, work.tile(step), wave);
      if (holds) let_go();
      hand_over(wave, parity, [&](u32 i) { return rounded(sums + 8 * i); });
      if constexpr (kHalves) {
#pragma unroll
        for (u32 i = 0; i < kStrip / 16; ++i) held[i] = rounded(sums + kStrip / 2 + 8 * i);
        holds = true;
      }
    }
    if (holds) let_go();
  }

  const GemmArgs& args_;
  SharedAddress base_;
};

}  // namespace jitccl::gemm

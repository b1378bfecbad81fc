#pragma once

#include "gemm/amd.cuh"

namespace jitccl::gemm {

/// How gfx942 and gfx950 fill their stages and read their operands.
struct CdnaMatrix {
  static constexpr u32 kStepBytes = 64;
  /// Each quarter of the wave has another pack of the 16 rows.
  using Operand = Pack;

  /// Packs pass through registers, as gfx942 copies only 4 bytes a lane straight to LDS. A
  /// stage's are written there when the next stage's are started, or when they are waited for.
  template <u32 Count>
  class Copies {
   public:
    JITCCL_DEVICE void start(u32 index, SharedAddress to, const u8* from, bool exists) {
      if (index == 0) land();
      places_[index] = to;
      packs_[index] = exists ? load(reinterpret_cast<const Pack*>(from)) : Pack{};
    }
    JITCCL_DEVICE void commit() { holds_ = true; }
    template <u32 Groups>
    JITCCL_DEVICE void await_copies(Pending<Groups> /*allowed*/) {
      if constexpr (Groups == 0) land();
    }

   private:
    JITCCL_DEVICE void land() {
      if (!holds_) return;
      holds_ = false;
#pragma unroll
      for (u32 index = 0; index < Count; ++index) write_pack(places_[index], packs_[index]);
    }

    Pack packs_[Count] = {};
    SharedAddress places_[Count] = {};
    bool holds_ = false;
  };

  template <u32 RowBytes>
  static JITCCL_DEVICE Operand read_rows(SharedAddress rows, u32 step) {
    return read_pack(rows + swizzled<RowBytes>(lane() % 16, 4 * step + lane() / 16));
  }

  /// gfx942 has no transposing read, so a lane gathers its column. Odd quarters of the wave start
  /// at their fifth row, which puts them in the other half of the banks.
  template <u32 RowBytes>
  static JITCCL_DEVICE Operand read_columns(SharedAddress rows, u32 first) {
    const u32 column = first + lane() % 16;
    const bool is_odd = lane() / 16 % 2 != 0;
    const auto element = [&](u32 k) {
      const u32 row = lane() / 16 * 8 + (is_odd ? k ^ 4 : k);
      return read_half(rows + swizzled<RowBytes>(row, column / 8) + column % 8 * 2);
    };
    u32 words[4];
#pragma unroll
    for (u32 k = 0; k < 4; ++k) {
      words[k] = element(2 * k);
      words[k] |= element(2 * k + 1) << 16;
    }
    Pack pack;
#pragma unroll
    for (u32 k = 0; k < 4; ++k) pack.word[k] = is_odd ? words[k ^ 2] : words[k];
    return pack;
  }
};

}  // namespace jitccl::gemm

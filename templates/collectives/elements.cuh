#pragma once

#include "collectives/reduce.cuh"

namespace jitccl {

/// The elements of a pack of floating-point type T, in fp32.
template <class T>
struct Elements {
  static constexpr int kCount = kPackBytes / sizeof(T);

  static JITCCL_DEVICE Elements of(Pack pack) {
    Elements wide;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kSame<T, f32>) {
        wide.at[k] = bit_cast<float>(pack.word[k]);
      } else {
        wide.at[2 * k] = widen(T{}, pack.word[k]).low;
        wide.at[2 * k + 1] = widen(T{}, pack.word[k]).high;
      }
    }
    return wide;
  }

  [[nodiscard]] JITCCL_DEVICE Pack rounded() const {
    Pack pack;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if constexpr (kSame<T, f32>) {
        pack.word[k] = bit_cast<u32>(at[k]);
      } else {
        pack.word[k] = narrow(T{}, {at[2 * k], at[2 * k + 1]});
      }
    }
    return pack;
  }

  float at[kCount];
};

}  // namespace jitccl

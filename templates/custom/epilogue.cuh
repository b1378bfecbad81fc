#pragma once

#include "collectives/elements.cuh"
#include "custom/arguments.cuh"
#include "custom/math.cuh"

namespace jitccl::custom {

/// Stands where a collective takes its reduction, whose results then pass through
/// `UserEpilogue::apply(x, i, arguments)` before they are rounded. See `result_of`.
template <class Op, class UserEpilogue>
struct Then {
  using Epilogue = UserEpilogue;

  template <class T, int World>
  static JITCCL_DEVICE Pack finish(const CollectiveArgs& call, u32 index,
                                   const Packs<World>& packs) {
    const auto& args = static_cast<const EpilogueArgs&>(call);
    const u32 count = args.bytes / sizeof(T);
    const u32 start = index * Elements<T>::kCount;
    if (start >= count) return {};
    Elements<T> result;
    float x = 0;
#pragma unroll
    for (int k = 0; k < Elements<T>::kCount; ++k) {
      const float reduced =
          fold<Op, World>([&](int rank) { return Elements<T>::of(packs.of[rank]).at[k]; });
      // The user's epilogue must see only real elements, so padding repeats the last one. A branch
      // would make each element's loads wait for those of the one before.
      x = start + k < count ? reduced : x;
      const u64 i = args.first + min(start + k, count - 1);
      result.at[k] = UserEpilogue::apply(x, static_cast<i64>(i), args.arguments);
    }
    return result.rounded();
  }
};

}  // namespace jitccl::custom

#pragma once

#include "collectives/elements.cuh"
#include "custom/arguments.cuh"
#include "custom/math.cuh"

namespace jitccl::custom {

/// Stands where a collective takes its reduction, whose results then pass through
/// `Snippet::apply(x, i, arguments)` before they are rounded. See `result_of`.
template <class Op, class Snippet>
struct Then {
  using Epilogue = Snippet;

  template <class T, int World>
  static JITCCL_DEVICE Pack finish(const CollectiveArgs& call, u32 index,
                                   const Packs<World>& packs) {
    const auto& args = static_cast<const EpilogueArgs&>(call);
    const u32 count = args.bytes / sizeof(T);
    Elements<T> result;
#pragma unroll
    for (int k = 0; k < Elements<T>::kCount; ++k) {
      const u32 at = index * Elements<T>::kCount + k;
      const float x =
          fold<Op, World>([&](int rank) { return Elements<T>::of(packs.of[rank]).at[k]; });
      // The snippet may index its tensors with i, so it must not see padding.
      result.at[k] =
          at < count ? Snippet::apply(x, static_cast<i64>(args.first + at), args.arguments) : x;
    }
    return result.rounded();
  }
};

}  // namespace jitccl::custom

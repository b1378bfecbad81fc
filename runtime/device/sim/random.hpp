#pragma once

#include "templates/abi.cuh"

namespace jitccl::sim {

/// SplitMix64. Unlike the standard distributions, it gives the same schedule with any library.
class Random {
 public:
  explicit Random(u64 seed = 0) : state_(seed) {}

  u64 next() {
    u64 x = state_ += 0x9E37'79B9'7F4A'7C15;
    x = (x ^ x >> 30) * 0xBF58'476D'1CE4'E5B9;
    x = (x ^ x >> 27) * 0x94D0'49BB'1331'11EB;
    return x ^ x >> 31;
  }
  /// Makes what follows depend on `fact` too.
  void stir(u64 fact) { state_ = next() ^ fact; }

  u32 below(u64 bound) { return static_cast<u32>((next() >> 32) * bound >> 32); }
  bool one_in(u32 odds) { return below(odds) == 0; }
  /// From 1 to 2^bits, with each order of magnitude about as likely as the next.
  u32 spread(u32 bits) { return 1 + below(u64{1} << below(bits + 1)); }

 private:
  u64 state_;
};

}  // namespace jitccl::sim

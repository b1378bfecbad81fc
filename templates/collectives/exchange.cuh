#pragma once

#include "collectives/parts.cuh"
#include "collectives/pieces.cuh"

namespace jitccl {

// In an exchange, part r of every rank's output comes from rank r. These say what rank r sends.

/// The whole input, to all.
struct AllGather {
  JITCCL_DEVICE explicit AllGather(const CollectiveArgs& args) : input(args.input, args.bytes) {}
  [[nodiscard]] JITCCL_DEVICE Pack get(int /*receiver*/, u32 index) const {
    return input.get(index);
  }
  Span<u8> input;
};

/// Part p of the input, to rank p.
struct AllToAll : Parts<u8> {
  JITCCL_DEVICE explicit AllToAll(const CollectiveArgs& args) : Parts(args.input, args) {}
};

}  // namespace jitccl

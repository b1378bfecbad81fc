#pragma once

#include "runtime/engine/engine.hpp"

namespace jitccl {

/// Enqueues a check that every rank has the same bytes in `tensors`, ahead of a call of `kernel`.
/// It does nothing if they are all empty, or if that kernel applies none for the peers. With
/// `for_call_check`, their hash also goes into the next mark that crosses the network.
void enqueue_comparison(Engine& engine, const Kernel& kernel, std::span<const Extent> tensors,
                        Stream stream, bool for_call_check = false);

}  // namespace jitccl

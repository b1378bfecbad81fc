#pragma once

// Overlap for callers who keep their own GEMM. docs/overlap.md describes it.

#include <cstddef>
#include <functional>
#include <jitccl/types.hpp>

namespace jitccl {

/// A block of the caller's product, which a callback is to enqueue.
struct Chunk {
  Stream stream = nullptr;
  /// What the work should keep to, so that the communication finds room beside it.
  int multiprocessors = 0;
  std::size_t first_row = 0;
  std::size_t rows = 0;
  std::size_t first_column = 0;
  std::size_t columns = 0;
  const void* input = nullptr;  ///< After an all-gather: these rows of the input, dense.
  void* output = nullptr;       ///< Before a reduce-scatter: takes `rows` x `columns`, dense.
};

using ChunkWork = std::function<void(const Chunk&)>;

/// How a GEMM and its reduce-scatter are cut up.
enum class Schedule {
  ring,      ///< A chunk for each rank's rows. The copy engine sends them, and their owner sums.
  pipeline,  ///< Chunks of columns. A kernel sums each while the next is multiplied.
};

struct OverlapOptions {
  Schedule schedule = Schedule::pipeline;
  int chunks = 4;  ///< A pipeline has 1 to 64. A narrow product gets fewer.
  /// For a collective beside the caller's work. The last chunk has none beside it, and takes more.
  int multiprocessors = 16;
};

}  // namespace jitccl

#pragma once

// The exchange of tokens in a mixture of experts. docs/moe.md is the manual.
//
// Each rank has `capacity` slots for every source rank, and slot t is for that rank's token t. What
// is laid out "by source" is thus world_size x capacity rows. All pointers are to device memory.

#include <cstddef>
#include <cstdint>
#include <jitccl/types.hpp>

namespace jitccl {

/// All but `tokens` is the same on every rank.
struct MoeShape {
  std::size_t tokens = 0;    ///< This rank's, up to the capacity.
  std::size_t capacity = 0;  ///< A call's time grows with it, so keep it near the most tokens.
  std::size_t hidden = 0;
  int top_k = 1;  ///< From 1 to 32.
};

/// The ranks have consecutive experts, up to 1024 each. The first `experts % world_size` ranks have
/// one more than the others.
constexpr int first_expert(int experts, int world_size, int rank) {
  const int rest = experts % world_size;
  return experts / world_size * rank + (rank < rest ? rank : rest);
}
constexpr int local_experts(int experts, int world_size, int rank) {
  return first_expert(experts, world_size, rank + 1) - first_expert(experts, world_size, rank);
}

struct MoeDispatch {
  int experts = 0;            ///< Those of all ranks.
  const void* ids = nullptr;  ///< tokens x top_k. An id of -1 is skipped.
  bool ids_are_i64 = false;   ///< Otherwise they are i32.
  /// top_k for each slot. It takes the ids of this rank's experts, and -1 for all others.
  std::int32_t* received_ids = nullptr;
  const float* weights = nullptr;  ///< They are read if `received_weights` is given.
  float* received_weights = nullptr;

  /// A second payload, such as the block scales of fp8 tokens. It has these bytes for each token.
  std::size_t scale_bytes = 0;
  const void* scales = nullptr;
  void* received_scales = nullptr;  ///< It goes with `output`.

  // The rest groups tokens by expert, if `rows` is given. Then `output` may be null.
  /// As `received_ids`, it takes the row that a token has for each of its experts, or -1.
  std::int32_t* rows = nullptr;
  std::int32_t* expert_counts = nullptr;  ///< It takes the rows of each of this rank's experts.
  void* grouped = nullptr;                ///< It takes the tokens in those rows, if it is given.
  void* grouped_scales = nullptr;         ///< It goes with `grouped`.
  std::size_t grouped_rows = 0;           ///< If more are needed, the communicator fails.
  std::size_t alignment = 1;              ///< Each expert has a multiple of this many rows.

  Algorithm algorithm = Algorithm::automatic;
};

/// How the rows of experts' results make one row for each token. Both arrays have top_k entries for
/// each token, or in a combine for each slot.
struct ExpertSum {
  const std::int32_t* rows = nullptr;  ///< An entry of -1 is skipped.
  const float* weights = nullptr;      ///< If it is null, all are 1.
  std::size_t input_rows = 0;          ///< A row beyond these makes the communicator fail.
};

/// It takes `received_ids` or `grouped.rows`, as the dispatch wrote them.
struct MoeCombine {
  /// The input is by source. Each slot that has a token holds its weighted sum on this rank.
  const std::int32_t* received_ids = nullptr;
  /// The input is grouped by expert.
  ExpertSum grouped{};
  Algorithm algorithm = Algorithm::automatic;
};

}  // namespace jitccl

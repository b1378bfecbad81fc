#pragma once

// The part of NCCL that jitccl uses. RCCL has the same names. Both are opened at run time.

#include <array>
#include <cstddef>

namespace jitccl::nccl {

using Handle = void*;  ///< A communicator or a stream.

/// The first with non-blocking communicators, without which no host call could have a deadline.
inline constexpr int kOldestVersion = 21400;
inline constexpr int kInProgress = 7;
inline constexpr int kI8 = 0;
inline constexpr int kU8 = 1;
inline constexpr int kI32 = 2;
inline constexpr int kU32 = 3;
inline constexpr int kI64 = 4;
inline constexpr int kU64 = 5;
inline constexpr int kF16 = 6;
inline constexpr int kF32 = 7;
inline constexpr int kF64 = 8;
inline constexpr int kBf16 = 9;
inline constexpr int kSum = 0;
inline constexpr int kProduct = 1;
inline constexpr int kMax = 2;
inline constexpr int kMin = 3;
inline constexpr int kAvg = 4;

struct UniqueId {
  std::array<char, 128> bytes;
};

/// As that version has it. Later ones fill in their further fields by `size` and `version`.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = kOldestVersion;
  int blocking = 0;
};

// X(member, symbol, parameters...). All return a status, which is 0 on success.
// clang-format off
#define JITCCL_NCCL_FUNCTIONS(X) \
  X(version, ncclGetVersion, int*) \
  X(unique_id, ncclGetUniqueId, UniqueId*) \
  X(create, ncclCommInitRankConfig, Handle*, int, UniqueId, int, Config*) \
  X(state, ncclCommGetAsyncError, Handle, int*) \
  X(abort, ncclCommAbort, Handle) \
  X(destroy, ncclCommDestroy, Handle) \
  X(group_start, ncclGroupStart) \
  X(group_end, ncclGroupEnd) \
  X(all_reduce, ncclAllReduce, const void*, void*, std::size_t, int, int, Handle, Handle) \
  X(reduce_scatter, ncclReduceScatter, const void*, void*, std::size_t, int, int, Handle, Handle) \
  X(all_gather, ncclAllGather, const void*, void*, std::size_t, int, Handle, Handle) \
  X(broadcast, ncclBroadcast, const void*, void*, std::size_t, int, int, Handle, Handle) \
  X(send, ncclSend, const void*, std::size_t, int, int, Handle, Handle) \
  X(receive, ncclRecv, void*, std::size_t, int, int, Handle, Handle)
// clang-format on

}  // namespace jitccl::nccl

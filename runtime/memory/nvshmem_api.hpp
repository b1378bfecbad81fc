#pragma once

// The part of NVSHMEM 3's host library that jitccl uses. It is opened at run time.

#include <array>
#include <cstddef>

namespace jitccl::nvshmem {

inline constexpr unsigned kInitWithUniqueId = 1U << 3;
/// It and all higher ones say that the heap exists.
inline constexpr int kStatusInitialized = 2;

/// Each struct starts with its version and its size.
constexpr int first_version(std::size_t bytes) { return (1 << 16) + static_cast<int>(bytes); }

struct UniqueId {
  int version = first_version(sizeof(UniqueId));
  std::array<char, 124> internal{};
};

struct UniqueIdArguments {
  int version = first_version(sizeof(UniqueIdArguments));
  UniqueId* id = nullptr;
  int rank = -1;
  int ranks = -1;
};

struct InitArguments {
  int version = first_version(sizeof(InitArguments));
  UniqueIdArguments unique_id;
  std::array<char, 96> content{};
};

struct InitAttributes {
  int version = first_version(sizeof(InitAttributes));
  void* mpi_communicator = nullptr;
  InitArguments arguments;
};

// X(member, symbol, type)
#define JITCCL_NVSHMEM_FUNCTIONS(X)                                    \
  X(status, nvshmemx_init_status, int())                               \
  X(unique_id, nvshmemx_get_uniqueid, int(UniqueId*))                  \
  X(start, nvshmemx_hostlib_init_attr, int(unsigned, InitAttributes*)) \
  X(end, nvshmemx_hostlib_finalize, void())                            \
  X(own_pe, nvshmem_my_pe, int())                                      \
  X(pes, nvshmem_n_pes, int())                                         \
  X(allocate, nvshmem_malloc, void*(std::size_t))                      \
  X(free, nvshmem_free, void(void*))                                   \
  X(pointer_on, nvshmem_ptr, void*(const void*, int))

}  // namespace jitccl::nvshmem

#pragma once

// For programs that use MPI. The library itself does not link it.

#include <mpi.h>

#include <jitccl/communicator.hpp>
#include <jitccl/error.hpp>
#include <string>

namespace jitccl {

/// Collective: joins the ranks of `comm`, on any number of hosts. It uses `comm` only until it
/// returns.
inline Communicator from_mpi(MPI_Comm comm, const Options& options = {}) {
  const auto check = [](int status) {
    if (status == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    MPI_Error_string(status, text.data(), &length);
    throw Error(ErrorCode::system, "MPI failed: " + text.substr(0, length));
  };
  int has_started = 0;
  check(MPI_Initialized(&has_started));
  if (has_started == 0 || comm == MPI_COMM_NULL) {
    throw Error(ErrorCode::invalid_argument,
                "from_mpi needs MPI_Init, and a communicator that is not null");
  }
  int rank = 0;
  int size = 0;
  check(MPI_Comm_rank(comm, &rank));
  check(MPI_Comm_size(comm, &size));
  const auto all_gather = [&](const void* mine, void* all, std::size_t bytes) {
    const auto count = static_cast<int>(bytes);
    check(MPI_Allgather(mine, count, MPI_BYTE, all, count, MPI_BYTE, comm));
  };
  return Communicator::from_all_gather(rank, size, all_gather, options);
}

}  // namespace jitccl

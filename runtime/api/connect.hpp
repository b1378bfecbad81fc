#pragma once

// Makes communicators, for the C++, C and Python interfaces.

#include <jitccl/communicator.hpp>
#include <jitccl/error.hpp>

namespace jitccl {

/// The options, and what only one of the interfaces knows.
struct Wishes {
  Options options;
  /// Why this rank cannot take part. It still meets the others, to tell them.
  std::optional<Error> refusal{};
  std::optional<int> current_device{};  ///< DeviceRequest explains this and the next.
  bool is_from_python = false;
};

Communicator connect_from_env(const Wishes& wishes);
Communicator connect_from_all_gather(int rank, int world, const Communicator::AllGather& all_gather,
                                     const Wishes& wishes);
Communicator connect_to_group(std::string_view group, int rank, int world, const Wishes& wishes);

}  // namespace jitccl

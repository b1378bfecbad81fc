#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "jit/origin.hpp"
#include "jit/target.hpp"

namespace jitccl::jit {

/// A user's code, which stands between the includes and the entry point.
struct UsersText {
  std::string before;  ///< Whole lines, as is `after`.
  std::string text;
  std::string after;
  Origin origin;  ///< For errors alone.
};

/// A second instantiation in the same module.
struct Companion {
  std::string name;
  std::string header;
  std::string function;  ///< With its template arguments.
  std::string args_type;
};

/// One instantiation of a template: all that is needed to write its source.
struct KernelSpec {
  Target target;
  std::string op;        ///< "all_reduce"; labels the cache entry.
  std::string title;     ///< "all_reduce, 2-stage: bf16, 8 ranks"; heads the source.
  std::string name;      ///< The entry point, "all_reduce_two_stage_bf16_sum_w8".
  std::string header;    ///< "collectives/all_reduce_two_stage.cuh"
  std::string function;  ///< "jitccl::all_reduce_two_stage"
  std::vector<std::string> template_arguments;  ///< {"jitccl::bf16", "/*World=*/8"}
  std::string args_type;                        ///< "jitccl::CollectiveArgs"
  int max_threads = 512;
  int min_blocks = 1;  ///< Blocks that must fit on one multiprocessor; bounds the registers.
  std::optional<UsersText> user;
  std::string more_primitives;         ///< A second file under arch/, without ".cuh", if any.
  std::size_t shared_bytes = 0;        ///< What a block needs. On NVIDIA the launch has to give it.
  std::optional<std::uint32_t> trace;  ///< What it calls itself on a timeline, if it keeps one.
  std::optional<Companion> companion;
};

/// Returns the form of a kernel that keeps a timeline.
KernelSpec traced(KernelSpec spec);

}  // namespace jitccl::jit

#pragma once

// What every function of the C interface needs: its handles, and exceptions turned into a status.

#include <fmt/core.h>
#include <jitccl/jitccl.h>

#include <cstring>
#include <jitccl/jitccl.hpp>

// NOLINTBEGIN(readability-identifier-naming): the header names them.
struct jitccl_comm : jitccl::Communicator {};
struct jitccl_buffer : jitccl::Buffer {};
// NOLINTEND(readability-identifier-naming)

namespace jitccl::c {

// Both sides list their values in one order.
static_assert(JITCCL_ABORTED == static_cast<int>(ErrorCode::aborted));
static_assert(JITCCL_BOOLEAN == static_cast<int>(DType::boolean));
static_assert(JITCCL_PREMUL_SUM == static_cast<int>(ReduceOp::premul_sum));
static_assert(JITCCL_GEMM_ALL_REDUCE == static_cast<int>(Op::gemm_all_reduce));
static_assert(JITCCL_MOE_ALL_REDUCE_RMSNORM == static_cast<int>(Op::moe_all_reduce_rmsnorm));
static_assert(JITCCL_SILU == static_cast<int>(Activation::silu));

inline thread_local std::string last_error;
inline thread_local int last_rank = -1;

template <class Work>
jitccl_status guarded(Work work) noexcept {
  const auto note = [](ErrorCode code, const char* text, int rank) {
    last_error = text;
    last_rank = rank;
    return static_cast<jitccl_status>(code);
  };
  try {
    work();
    return JITCCL_OK;
  } catch (const Error& error) {
    return note(error.code(), error.what(), error.rank());
  } catch (const std::exception& error) {
    return note(ErrorCode::system, error.what(), -1);
  }
}

template <class T>
T& given(T* pointer, std::string_view what) {
  if (pointer != nullptr) return *pointer;
  throw Error(ErrorCode::invalid_argument, fmt::format("the {} is a null pointer", what));
}

template <class Work>
jitccl_status with(jitccl_comm* comm, Work work) noexcept {
  return guarded([&] { work(given(comm, "communicator")); });
}

/// Null stands for all zeros, and so do the fields that a program of an earlier release lacks.
template <class Options>
Options read(const Options* options) {
  if (options == nullptr) return {};
  const std::size_t size = options->size;
  if (size > sizeof size && size <= sizeof(Options) && size % alignof(Options) == 0) {
    Options all{};
    std::memcpy(&all, options, size);
    return all;
  }
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format(
          "the options give their size as {}, but this release takes {}. Set it with sizeof",
          options->size, sizeof(Options)));
}

}  // namespace jitccl::c

#pragma once

// Checks of a caller's arguments. Each throws Error{invalid_argument}, before anything is enqueued.

#include "runtime/ops/operation.hpp"

namespace jitccl {

std::size_t byte_count(const Operation& op, std::size_t count, DType dtype);
void check_buffer(const Operation& op, std::string_view role, const void* data, std::size_t bytes,
                  DType dtype);
void check_disjoint(const Operation& op, const void* input, std::size_t input_bytes,
                    const void* output, std::size_t output_bytes);

}  // namespace jitccl

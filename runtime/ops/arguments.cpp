#include "runtime/ops/arguments.hpp"

#include <fmt/core.h>

#include <jitccl/error.hpp>

#include "runtime/ops/names.hpp"

namespace jitccl {
namespace {

constexpr std::size_t kMaxCount = std::size_t{1} << 40;

[[noreturn]] void refuse(const Operation& op, std::string_view problem) {
  throw Error(ErrorCode::invalid_argument, fmt::format("{}: {}", op.name, problem));
}

std::uintptr_t address(const void* data) { return reinterpret_cast<std::uintptr_t>(data); }

}  // namespace

std::size_t byte_count(const Operation& op, std::size_t count, DType dtype) {
  if (count > kMaxCount) refuse(op, fmt::format("a count of {} is above the limit of 2^40", count));
  return count * size_of(dtype);
}

void check_buffer(const Operation& op, std::string_view role, const void* data, std::size_t bytes,
                  DType dtype) {
  if (bytes == 0) return;
  if (data == nullptr) refuse(op, fmt::format("the {} is a null pointer", role));
  if (address(data) % size_of(dtype) != 0) {
    refuse(op,
           fmt::format("the {} ({}) is not aligned to an element of {}", role, data, name(dtype)));
  }
}

void check_disjoint(const Operation& op, const void* input, std::size_t input_bytes,
                    const void* output, std::size_t output_bytes) {
  if (address(input) < address(output) + output_bytes &&
      address(output) < address(input) + input_bytes) {
    refuse(op, "the input and the output overlap, but not as an in-place call would have them");
  }
}

}  // namespace jitccl

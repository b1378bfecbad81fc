#include <fmt/core.h>

#include <algorithm>
#include <jitccl/communicator.hpp>
#include <jitccl/error.hpp>

namespace jitccl {

Shape::Shape(std::span<const std::size_t> extents) : dims_(extents.size()) {
  if (dims_ < 1 || dims_ > kMaxDims) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("a shape has 1 to {} dimensions, not {}", kMaxDims, dims_));
  }
  std::ranges::copy(extents, extents_.begin());
}

}  // namespace jitccl

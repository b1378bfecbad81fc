#pragma once

#include <vector>

#include "tools/harness/ranks.hpp"

namespace jitccl::test {

/// Values in a shared Buffer. Making one is collective. With a `skew` of some elements they miss a
/// pack's alignment, so collectives take them for plain memory.
template <class Value>
class DeviceArray {
 public:
  DeviceArray(harness::Rank& rank, const std::vector<Value>& values, std::size_t skew = 0)
      : rank_(rank),
        buffer_(rank.comm.allocate((values.size() + skew + 1) * sizeof(Value))),
        data_(static_cast<Value*>(buffer_.data()) + skew),
        count_(values.size()) {
    write(values);
  }

  [[nodiscard]] Value* data() const { return data_; }
  [[nodiscard]] TensorRef ref() const { return {data_, count_}; }

  void write(const std::vector<Value>& values) const { copy(data_, values.data()); }
  [[nodiscard]] std::vector<Value> read() const {
    std::vector<Value> values(count_);
    copy(values.data(), data_);
    return values;
  }

 private:
  void copy(void* to, const void* from) const {
    // A driver may hold up other threads' launches while a copy waits for its stream.
    rank_.comm.synchronize(rank_.stream);
    rank_.comm.copy(to, from, count_ * sizeof(Value), rank_.stream);
    rank_.comm.synchronize(rank_.stream);
  }

  harness::Rank& rank_;
  Buffer buffer_;
  Value* data_;
  std::size_t count_;
};

}  // namespace jitccl::test

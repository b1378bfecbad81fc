#pragma once

// What users' code gets for the arguments of its call.

#include "collectives/reduce.cuh"
#include "collectives/span.cuh"
#include "custom_abi.cuh"

namespace jitccl::custom {

/// The host has put the value in the low bytes, as the type that the code declares.
template <class V>
JITCCL_DEVICE V scalar(const Slot& slot) {
  if constexpr (kSame<V, float>) {
    return bit_cast<float>(static_cast<u32>(slot.value));
  } else {
    return static_cast<V>(slot.value);
  }
}

/// Elements that are only read. They need only be aligned to their own size.
template <class E>
class Tensor {
 public:
  static constexpr i64 kPerPack = kPackBytes / sizeof(E);

  JITCCL_DEVICE Tensor(const void* data, i64 size)
      : data_(static_cast<E*>(const_cast<void*>(data))), size_(size) {}
  JITCCL_DEVICE explicit Tensor(const Slot& slot)
      : Tensor(slot.data, static_cast<i64>(slot.value)) {}

  [[nodiscard]] JITCCL_DEVICE const E* data() const { return data_; }
  [[nodiscard]] JITCCL_DEVICE i64 size() const { return size_; }
  [[nodiscard]] JITCCL_DEVICE i64 packs() const { return (size_ + kPerPack - 1) / kPerPack; }

  /// 16-bit floats come as float.
  JITCCL_DEVICE auto operator[](i64 index) const {
    if constexpr (kIsHalf) {
      return widen(E{}, load(reinterpret_cast<const u16*>(data_ + index))).low;
    } else {
      return load(data() + index);
    }
  }

  /// Past the end it reads as zeros.
  [[nodiscard]] JITCCL_DEVICE Pack pack(i64 index) const { return one_pack(index).get(0); }

  /// As many of `count` elements, from `start` on, as there are.
  [[nodiscard]] JITCCL_DEVICE Tensor slice(i64 start, i64 count) const {
    if (start < 0 || start >= size_ || count < 0) return {data_, 0};
    return {data_ + start, count < size_ - start ? count : size_ - start};
  }

 protected:
  static constexpr bool kIsHalf = kSame<E, f16> || kSame<E, bf16>;

  /// A Span counts in 32 bits, and a tensor may be larger.
  [[nodiscard]] JITCCL_DEVICE SpanOf<E> one_pack(i64 index) const {
    const Tensor part = slice(index * kPerPack, kPerPack);
    return {part.data_, static_cast<u32>(part.size_ * sizeof(E))};
  }

  E* data_;
  i64 size_;
};

/// Elements that may also be written.
template <class E>
class Output : public Tensor<E> {
 public:
  JITCCL_DEVICE Output(void* data, i64 size) : Tensor<E>(data, size) {}
  JITCCL_DEVICE explicit Output(const Slot& slot) : Tensor<E>(slot) {}

  [[nodiscard]] JITCCL_DEVICE E* data() const { return this->data_; }

  template <class V>
  JITCCL_DEVICE void set(i64 index, V value) const {
    if constexpr (Tensor<E>::kIsHalf) {
      store(reinterpret_cast<u16*>(data() + index),
            static_cast<u16>(narrow(E{}, {static_cast<float>(value), 0})));
    } else {
      store(data() + index, static_cast<E>(value));
    }
  }

  /// What lies past the end is dropped.
  JITCCL_DEVICE void set_pack(i64 index, Pack pack) const { this->one_pack(index).put(0, pack); }

  [[nodiscard]] JITCCL_DEVICE Output slice(i64 start, i64 count) const {
    const Tensor<E> part = Tensor<E>::slice(start, count);
    return {const_cast<E*>(part.data()), part.size()};
  }
};

}  // namespace jitccl::custom

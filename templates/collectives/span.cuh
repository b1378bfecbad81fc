#pragma once

#include "arch/types.cuh"

namespace jitccl {

JITCCL_DEVICE u32 ceil_div(u32 count, u32 step) { return (count + step - 1) / step; }

/// Consecutive packs of a message.
struct Stretch {
  /// Number `index` of those of `size` into which `total` packs are cut. It may be short, or empty.
  static JITCCL_DEVICE Stretch of(u32 total, u32 size, u32 index) {
    const u32 rest = index * size < total ? total - index * size : 0;
    return {index * size, rest < size ? rest : size};
  }

  u32 first;
  u32 count;
};

/// Moves a pack a unit at a time, for buffers that are unaligned or end within it. `place(at)` is
/// the address of the buffer's byte `at`.
template <class Unit>
struct Units {
  /// Bytes past the end read as zero.
  template <class Place>
  static JITCCL_DEVICE Pack get(u32 start, u32 bytes, Place place) {
    Pack pack = {};
    if (start >= bytes) return pack;
#pragma unroll 1
    for (u32 at = start; at != start + kPackBytes; at += sizeof(Unit)) {
      shift_in(pack, at < bytes ? load(reinterpret_cast<const Unit*>(place(at))) : Unit{});
    }
    return pack;
  }

  /// Bytes past the end are dropped.
  template <class Place>
  static JITCCL_DEVICE void put(u32 start, u32 bytes, Pack pack, Place place) {
#pragma unroll 1
    for (u32 at = start; at != start + kPackBytes && at < bytes; at += sizeof(Unit)) {
      store(reinterpret_cast<Unit*>(place(at)), static_cast<Unit>(pack.word[0]));
      shift_in(pack, 0);
    }
  }

  /// Drops the pack's first unit and appends one. Indexing it instead would put it in memory.
  static JITCCL_DEVICE void shift_in(Pack& pack, Unit unit) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const u64 next = k < 3 ? pack.word[k + 1] : unit;
      pack.word[k] = static_cast<u32>((next << 32 | pack.word[k]) >> (8 * sizeof(Unit)));
    }
  }
};

/// A buffer of the caller's, seen as packs. It need only be aligned to `Unit`. Past its end it
/// reads as zeros and ignores writes.
template <class Unit>
class Span {
 public:
  JITCCL_DEVICE Span(const void* data, u32 bytes)
      : Span(data, bytes, reinterpret_cast<u64>(data) % kPackBytes == 0 ? bytes / kPackBytes : 0) {}
  /// The first `whole` packs are known to be complete and aligned.
  JITCCL_DEVICE Span(const void* data, u32 bytes, u32 whole)
      : data_(static_cast<u8*>(const_cast<void*>(data))), bytes_(bytes), whole_(whole) {}

  JITCCL_DEVICE void settle() { whole_ = settled(whole_); }

  [[nodiscard]] JITCCL_DEVICE u32 packs() const { return ceil_div(bytes_, kPackBytes); }

  [[nodiscard]] JITCCL_DEVICE Pack get(u32 index) const {
    const u32 at = index * kPackBytes;
    return index < whole_ ? load(reinterpret_cast<const Pack*>(data_ + at))
                          : get_by_unit(data_, bytes_, at);
  }

  JITCCL_DEVICE void put(u32 index, Pack pack) const {
    const u32 at = index * kPackBytes;
    index < whole_ ? store(reinterpret_cast<Pack*>(data_ + at), pack)
                   : put_by_unit(data_, bytes_, at, pack);
  }

 private:
  static JITCCL_COLD Pack get_by_unit(const u8* data, u32 bytes, u32 start) {
    return Units<Unit>::get(start, bytes, [=](u32 at) { return data + at; });
  }
  static JITCCL_COLD void put_by_unit(u8* data, u32 bytes, u32 start, Pack pack) {
    Units<Unit>::put(start, bytes, pack, [=](u32 at) { return data + at; });
  }

  u8* data_;
  u32 bytes_;
  u32 whole_;
};

/// A Span of whole, aligned packs, which takes no branch.
class PackSpan {
 public:
  JITCCL_DEVICE PackSpan(const void* data, u32 packs)
      : data_(static_cast<Pack*>(const_cast<void*>(data))), packs_(packs) {}

  [[nodiscard]] JITCCL_DEVICE Pack get(u32 index) const {
    return index < packs_ ? load(data_ + index) : Pack{};
  }
  JITCCL_DEVICE void put(u32 index, Pack pack) const {
    if (index < packs_) store(data_ + index, pack);
  }

 private:
  Pack* data_;
  u32 packs_;
};

template <int Bytes>
struct UnitOf {
  using Type = u32;
};
template <>
struct UnitOf<1> {
  using Type = u8;
};
template <>
struct UnitOf<2> {
  using Type = u16;
};

/// A buffer of elements of type T.
template <class T>
using SpanOf = Span<typename UnitOf<sizeof(T)>::Type>;

}  // namespace jitccl

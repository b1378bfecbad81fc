#pragma once

#include "collectives/span.cuh"

namespace jitccl {

/// A buffer of the caller's that has a part for each rank, each seen as packs like a Span. Where
/// the buffer is split along an inner dimension, a part is many rows.
template <class T>
class Parts {
 public:
  JITCCL_DEVICE Parts(const void* data, const CollectiveArgs& args)
      : data_(static_cast<u8*>(const_cast<void*>(data))), args_(args) {
    const bool aligned = (reinterpret_cast<u64>(data) | args.step) % kPackBytes == 0;
    whole_ = aligned ? args.bytes / kPackBytes : 0;
  }

  /// Where pack `index` of a part starts, in packs. Only for aligned parts.
  [[nodiscard]] JITCCL_DEVICE u64 position(int part, u32 index) const {
    return (part * args_.step + offset(index * kPackBytes, args_.row_bytes, args_.pitch)) /
           kPackBytes;
  }

  [[nodiscard]] JITCCL_DEVICE Pack get(int part, u32 index) const {
    if (index < whole_) return load(reinterpret_cast<const Pack*>(data_) + position(part, index));
    return get_by_unit(data_ + part * args_.step, args_, index * kPackBytes);
  }

  JITCCL_DEVICE void put(int part, u32 index, Pack pack) const {
    index < whole_ ? store(reinterpret_cast<Pack*>(data_) + position(part, index), pack)
                   : put_by_unit(data_ + part * args_.step, args_, index * kPackBytes, pack);
  }

 private:
  using Unit = UnitOf<sizeof(T)>::Type;

  static JITCCL_DEVICE u64 offset(u32 at, u32 row_bytes, u64 pitch) {
    return at < row_bytes ? at : at / row_bytes * pitch + at % row_bytes;
  }
  static JITCCL_COLD Pack get_by_unit(const u8* part, const CollectiveArgs& args, u32 start) {
    return Units<Unit>::get(start, args.bytes,
                            [&](u32 at) { return part + offset(at, args.row_bytes, args.pitch); });
  }
  static JITCCL_COLD void put_by_unit(u8* part, const CollectiveArgs& args, u32 start, Pack pack) {
    Units<Unit>::put(start, args.bytes, pack,
                     [&](u32 at) { return part + offset(at, args.row_bytes, args.pitch); });
  }

  u8* data_;
  const CollectiveArgs& args_;
  u32 whole_;
};

}  // namespace jitccl

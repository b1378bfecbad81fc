#pragma once

#include <vector>

#include "runtime/dispatch/arguments.hpp"
#include "runtime/memory/buffer_table.hpp"

namespace jitccl {

class Engine;

/// The registered memory through which GEMMs gather inputs and exchange products. It is as large as
/// the largest call so far needed, or up to half as large again.
class Scratch {
 public:
  [[nodiscard]] std::size_t size() const { return current_.size(); }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(current_.data()); }
  /// A copy keeps the present memory alive, even past the communicator's end.
  [[nodiscard]] const Buffer& buffer() const { return current_; }

  /// Collective, if it has to grow.
  void reserve(BufferTable& buffers, std::size_t bytes) {
    if (bytes <= size()) return;
    bytes = std::max(bytes, size() + size() / 2);
    if (std::exchange(is_kept_, false)) kept_.push_back(current_);
    current_ = {};
    current_ = buffers.allocate(bytes);
  }

  /// The present memory is never given back.
  void keep() { is_kept_ = size() != 0; }
  /// The present memory, and what was kept before it.
  [[nodiscard]] std::vector<const Region*> regions(const BufferTable& buffers) const {
    std::vector<const Region*> all;
    all.reserve(kept_.size() + 1);
    for (const Buffer& kept : kept_) all.push_back(buffers.find(kept.data(), 1).region);
    if (size() != 0) all.push_back(buffers.find(data(), 1).region);
    return all;
  }

 private:
  Buffer current_;
  bool is_kept_ = false;
  std::vector<Buffer> kept_;
};

/// Finds `bytes` of the engine's scratch memory for work on `stream`, if there is any. Collective
/// if it has to grow.
RegisteredSlice reserve_scratch(Engine& engine, OpName op, std::size_t bytes,
                                std::optional<Stream> stream);

}  // namespace jitccl

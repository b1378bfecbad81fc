#pragma once

#include <vector>

#include "runtime/memory/buffer_table.hpp"

namespace jitccl {

class Engine;
struct Operation;

/// The registered memory through which GEMMs gather inputs and exchange products. It is as large as
/// the largest call so far needed, or up to half as large again.
class Scratch {
 public:
  [[nodiscard]] std::size_t size() const { return current_.size(); }
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(current_.data()); }

  /// Collective, if it has to grow.
  void reserve(BufferTable& buffers, std::size_t bytes) {
    if (bytes <= size()) return;
    bytes = std::max(bytes, size() + size() / 2);
    if (std::exchange(is_in_a_graph_, false)) of_graphs_.push_back(current_);
    current_ = {};
    current_ = buffers.allocate(bytes);
  }

  /// A graph may be replayed at any time, so what it uses is never given back.
  void note_capture() { is_in_a_graph_ = size() != 0; }

 private:
  Buffer current_;
  bool is_in_a_graph_ = false;
  std::vector<Buffer> of_graphs_;
};

/// Finds `bytes` of the engine's scratch memory for work on `stream`, if there is any. Collective
/// if it has to grow, which moves the entries of the buffer table.
Place reserve_scratch(Engine& engine, const Operation& op, std::size_t bytes,
                      std::optional<Stream> stream);

}  // namespace jitccl

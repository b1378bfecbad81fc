#pragma once

#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/pieces.hpp"
#include "runtime/ops/call.hpp"

namespace jitccl {

/// What the collectives do on the host within a node: check the buffers, ask the dispatcher, and
/// cut the call into launches that fit the workspace, as the algorithm's row says.
class Transfer {
 public:
  Transfer(Engine& engine, const Operation& op, const void* input, void* output, DType dtype,
           Rows part, Split split = {});

  /// For a call in which only some ranks have an input. A plain one with a registered output looks
  /// to peers like a call in place, so the kernel must copy it there. With a plain output, the
  /// input counts as plain too.
  void pass_input_through_output() {
    if (registered_input_ && registered_output_) return;
    registered_input_ = registered_output_;
    in_place_ = true;
  }

  void enqueue(const Call& call, int root = 0);

 private:
  /// Plans the call and gets its kernel.
  void choose(const Call& call);
  /// Shares the buffers that peers need if the call is captured, and says how far they can reach.
  BufferKind reach_buffers(const Call& call, std::size_t bytes);
  /// Has peers reach the buffers directly where they can. Returns the most packs for a launch.
  std::size_t lay_paths();
  /// Sets how many rows a block takes at once in a launch, and returns its grid.
  [[nodiscard]] Plan divide(CollectiveArgs& args) const;

  Engine& engine_;
  const Operation& op_;
  const std::byte* input_;
  std::byte* output_;
  DType dtype_;
  Rows part_;
  Split split_;
  std::array<Extent, 2> extents_;
  bool in_place_ = false;
  bool has_whole_packs_;  ///< Otherwise peers cannot reach the parts directly.
  RegisteredSlice registered_input_;
  RegisteredSlice registered_output_;
  RegisteredSlice source_;
  RegisteredSlice sink_;
  Plan plan_;
  const Kernel* kernel_ = nullptr;
  std::optional<custom::Binding> epilogue_;
};

}  // namespace jitccl

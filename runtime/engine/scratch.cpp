#include "runtime/engine/scratch.hpp"

#include <fmt/core.h>

#include "jit/text.hpp"
#include "runtime/engine/engine.hpp"

namespace jitccl {

RegisteredSlice reserve_scratch(Engine& engine, OpName op, std::size_t bytes,
                                std::optional<Stream> stream) {
  if (bytes == 0) return {};
  const bool capturing = stream && engine.device->capture_id(*stream) != 0;
  if (capturing && bytes > engine.scratch.size()) {
    refuse(
        op,
        fmt::format(
            "it needs {} of workspace, which cannot be allocated during graph "
            "capture. Run it once first; or for jitccl's own GEMMs, call prepare with this shape",
            text::format_size(bytes)));
  }
  engine.scratch.reserve(engine.buffers, bytes);
  if (capturing) engine.scratch.keep();  // A graph may be replayed at any time.
  const RegisteredSlice place = engine.buffers.find(engine.scratch.data(), bytes);
  if (!place) {
    engine.group.fail({ErrorCode::mismatch,
                       fmt::format("{}: the ranks have different shapes or options", op.name)});
  }
  return place;
}

}  // namespace jitccl

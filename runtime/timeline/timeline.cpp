#include "runtime/timeline/timeline.hpp"

namespace jitccl {

Timeline::Timeline(bootstrap::Group& group, Device& device, BufferTable& buffers)
    : device_(device),
      buffer_(buffers.allocate(sizeof(TimelineMemory))),
      window_(buffers.find(buffer_.data(), buffer_.size()).region->window(0)) {
  group.together("start the timeline", [&] {
    const auto queue = device.make_queue();
    drop_intervals(queue->stream());
    device.synchronize(queue->stream());
  });
}

void Timeline::drop_intervals(Stream stream) {
  device_.fill(buffer_.data(), 0, sizeof(TimelineMemory::count) / sizeof(u32), stream);
}

void Timeline::note_kernel(const Operation& op, const jit::KernelSpec& spec, bool compiled,
                           Clock::time_point started, Clock::time_point fetched) {
  Arrival arrival{.trace = *spec.trace,
                  .is_gemm = op.kind() == Kind::gemm,
                  .is_of_all_ranks = op.signature.has_world,
                  .compiled = compiled,
                  .started = started,
                  .fetched = fetched,
                  .loaded = Clock::now()};
  spec.name.copy(arrival.name.data(), spec.name.rfind("_traced"));
  arrivals.push_back(arrival);
}

}  // namespace jitccl

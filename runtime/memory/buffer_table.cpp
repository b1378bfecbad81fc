#include "runtime/memory/buffer_table.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "runtime/log.hpp"

namespace jitccl {
namespace {

/// One byte a buffer says whether it was dropped, and those bytes must fit one message.
constexpr std::size_t kMaxBuffers = 16384;
constexpr std::size_t kMaxBufferBytes = std::size_t{1} << 46;

void check_request(std::size_t buffers, std::size_t bytes) {
  if (buffers >= kMaxBuffers) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("a communicator holds at most {} buffers", kMaxBuffers));
  }
  if (bytes > kMaxBufferBytes) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("a buffer of {} bytes is larger than any device", bytes));
  }
}

}  // namespace

Buffer BufferTable::allocate(std::size_t bytes) {
  reclaim();
  group_.together("allocate", [&] { check_request(entries_.size(), bytes); });
  return keep(sharing_.allocate("allocate", bytes, MemoryUse::data), bytes);
}

Buffer BufferTable::add(const Memory& data, std::size_t bytes) {
  reclaim();
  group_.together("register_buffer", [&] {
    check_request(entries_.size(), bytes);
    if (data == nullptr) throw Error(ErrorCode::invalid_argument, "register_buffer: null pointer");
  });
  try {
    return keep(sharing_.share("register_buffer", bytes, [&] { return data; }), bytes);
  } catch (const Error& error) {
    group_.check();
    log(LogLevel::info, fmt::format("a registered buffer stays plain: {}", error.what()));
    Buffer plain;
    plain.data_ = data;
    plain.size_ = bytes;
    return plain;
  }
}

Buffer BufferTable::keep(Region region, std::size_t bytes) {
  const auto lease = std::make_shared<Memory>(region.on[group_.rank()]);
  Buffer buffer;
  buffer.data_ = std::shared_ptr<void>(lease, lease->get());
  buffer.size_ = bytes;
  buffer.shared_ = region.misalignment.has_value();
  entries_.push_back({++last_id_, std::move(region), lease});
  return buffer;
}

void BufferTable::reclaim() {
  std::vector<Entry> unused =
      take_dropped(group_, "allocate, register or reclaim buffers", entries_);
  if (unused.empty()) return;

  group_.together("unmap buffers", [&] {
    sharing_.device->synchronize_all();
    for (Entry& entry : unused) entry.region.unmap_peers(group_.rank());
  });
  // No rank may launch a kernel that waits for this one while it frees.
  group_.together("free buffers", [&] { unused.clear(); });
  if (sharing_.heap != nullptr) sharing_.heap->collect();
}

Place BufferTable::find(const void* data, std::size_t bytes) const {
  const int rank = group_.rank();
  for (const Entry& entry : entries_) {
    const Region& region = entry.region;
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(data) -
                               reinterpret_cast<std::uintptr_t>(region.on[rank].get());
    if (offset < region.bytes && bytes <= region.bytes - offset && region.misalignment &&
        (*region.misalignment + offset) % kPackBytes == 0 && !entry.in_use.expired()) {
      return {&region, entry.id, offset};
    }
  }
  return {};
}

std::vector<Memory> BufferTable::own_memory() const {
  std::vector<Memory> memory;
  memory.reserve(entries_.size());
  for (const Entry& entry : entries_) memory.push_back(entry.region.on[group_.rank()]);
  return memory;
}

void BufferTable::unmap_peers() {
  for (Entry& entry : entries_) entry.region.unmap_peers(group_.rank());
}

}  // namespace jitccl

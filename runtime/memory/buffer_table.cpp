#include "runtime/memory/buffer_table.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <list>
#include <mutex>

#include "runtime/base/log.hpp"

namespace jitccl {
namespace {

constexpr std::size_t kMaxBuffers = 16384;
constexpr std::size_t kMaxBufferBytes = std::size_t{1} << 46;
constexpr std::size_t kIdsInMessage = 2048;
constexpr int kLevelBits = 6;

int level_of(std::size_t bytes) {
  return static_cast<int>(std::bit_width(std::max<std::size_t>(bytes, 1) - 1));
}

std::uint64_t cell_at(std::uintptr_t address, int level) {
  return address >> level << kLevelBits | level;
}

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

/// The ids of the buffers that this rank has dropped, and has not yet told the others of.
struct BufferTable::Dropped {
  std::string take_message() {
    const std::scoped_lock lock(mutex);
    std::string bytes;
    for (std::size_t i = 0; i < kIdsInMessage && !ids.empty(); ++i, ids.pop_front()) {
      bytes += bootstrap::encode(ids.front()).bytes;
    }
    return bytes;
  }

  std::mutex mutex;
  std::list<std::uint64_t> ids;
};

/// The copies of a Buffer share this. It may end on any thread, and after the table has.
struct BufferTable::Lease {
  Lease(Memory leased, std::shared_ptr<Dropped> list, std::uint64_t number)
      : memory(std::move(leased)), dropped(std::move(list)), id{number} {}
  Lease(const Lease&) = delete;
  ~Lease() {
    const std::scoped_lock lock(dropped->mutex);
    dropped->ids.splice(dropped->ids.end(), id);
  }

  Memory memory;
  std::shared_ptr<Dropped> dropped;
  std::list<std::uint64_t> id;  ///< It is a list already, so that the destructor cannot fail.
};

BufferTable::BufferTable(Sharing sharing, MemoryUse use)
    : sharing_(std::move(sharing)),
      use_(use),
      group_(sharing_.group),
      dropped_(std::make_shared<Dropped>()) {}

Buffer BufferTable::allocate(std::size_t bytes) {
  reclaim();
  group_.together("allocate", [&] { check_request(entries_.size(), bytes); });
  return keep(sharing_.allocate("allocate", bytes, use_), bytes);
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
    log(std::exchange(has_warned_, true) ? LogLevel::info : LogLevel::warning,
        fmt::format("a registered buffer stays plain, so large calls copy it: {}", error.what()));
    Buffer plain;
    plain.data_ = data;
    plain.size_ = bytes;
    return plain;
  }
}

Buffer BufferTable::keep(Region region, std::size_t bytes) {
  const std::uint64_t id = ++last_id_;
  const auto lease = std::make_shared<Lease>(region.on[group_.rank()], dropped_, id);
  Buffer buffer;
  buffer.data_ = std::shared_ptr<void>(lease, lease->memory.get());
  buffer.size_ = bytes;
  buffer.shared_ = region.misalignment.has_value();
  list({id, std::move(region), lease});
  return buffer;
}

std::byte* BufferTable::borrow(std::size_t bytes) {
  Region region = sharing_.allocate("allocate", bytes, use_);
  const Memory own = region.on[group_.rank()];
  list({++last_id_, std::move(region), own});
  return own.get();
}

void BufferTable::give_back(const std::byte* borrowed) {
  group_.together("give back a buffer", [] {});
  std::vector<Entry> unused;
  unused.push_back(unlist(find(borrowed, 1).buffer_id));
  free(std::move(unused), false);
}

void BufferTable::list(Entry entry) {
  const std::uint64_t id = entry.id;
  const Entry& listed = entries_[id] = std::move(entry);
  for (const std::uint64_t cell : cells_of(listed)) cells_[cell].push_back(&listed);
  levels_ |= std::uint64_t{1} << level_of(listed.region.bytes);
}

BufferTable::Entry BufferTable::unlist(std::uint64_t id) {
  const Entry& entry = entries_.at(id);
  for (const std::uint64_t cell : cells_of(entry)) {
    std::erase(cells_[cell], &entry);
    if (cells_[cell].empty()) cells_.erase(cell);
  }
  return std::move(entries_.extract(id).mapped());
}

std::vector<std::uint64_t> BufferTable::cells_of(const Entry& entry) const {
  const Region& region = entry.region;
  if (!region.misalignment || region.bytes == 0) return {};
  const auto start = reinterpret_cast<std::uintptr_t>(region.on[group_.rank()].get());
  const std::uint64_t first = cell_at(start, level_of(region.bytes));
  const std::uint64_t last = cell_at(start + region.bytes - 1, level_of(region.bytes));
  return first == last ? std::vector{first} : std::vector{first, last};
}

std::vector<BufferTable::Entry> BufferTable::take_unused() {
  std::vector<Entry> unused;
  const auto count_drop = [&](std::uint64_t id) {
    if (++entries_.at(id).dropped_by == group_.world()) unused.push_back(unlist(id));
  };
  // Only new drops travel, so that one more buffer costs the same however many there are.
  for (bool more = true; std::exchange(more, false);) {
    const auto news = [&] { return bootstrap::Message{dropped_->take_message()}; };
    for (const auto& message : group_.gather("allocate, register or reclaim buffers", news)) {
      std::uint64_t id = 0;
      for (std::size_t at = 0; at + sizeof id <= message.bytes.size(); at += sizeof id) {
        std::memcpy(&id, &message.bytes[at], sizeof id);
        count_drop(id);
      }
      more |= message.bytes.size() == kIdsInMessage * sizeof id;
    }
  }
  return unused;
}

void BufferTable::reclaim() { free(take_unused(), true); }

void BufferTable::free(std::vector<Entry> unused, bool waits_for_device) {
  if (unused.empty()) return;

  group_.together("unmap buffers", [&] {
    if (waits_for_device) sharing_.device->synchronize_all();
    for (Entry& entry : unused) entry.region.unmap_peers(group_.rank());
  });
  // No rank may launch a kernel that waits for this one while it frees.
  group_.together("free buffers", [&] { unused.clear(); });
  if (sharing_.heap != nullptr) sharing_.heap->collect();
}

RegisteredSlice BufferTable::find(const void* data, std::size_t bytes) const {
  if (levels_ == 0 || bytes > kMaxBufferBytes) return {};
  const int rank = group_.rank();
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  RegisteredSlice oldest;
  // Buffers of the lower levels are too small.
  for (std::uint64_t levels = levels_ >> level_of(bytes) << level_of(bytes); levels != 0;
       levels &= levels - 1) {
    const auto cell = cells_.find(cell_at(address, std::countr_zero(levels)));
    if (cell == cells_.end()) continue;
    for (const Entry* entry : cell->second) {
      if (oldest && entry->id > oldest.buffer_id) break;
      const Region& region = entry->region;
      const std::size_t offset = address - reinterpret_cast<std::uintptr_t>(region.on[rank].get());
      if (offset < region.bytes && bytes <= region.bytes - offset && region.misalignment &&
          (*region.misalignment + offset) % kPackBytes == 0 && !entry->in_use.expired()) {
        oldest = {&region, entry->id, offset};
      }
    }
  }
  return oldest;
}

std::vector<Memory> BufferTable::own_memory() const {
  std::vector<Memory> memory;
  memory.reserve(entries_.size());
  for (const auto& [id, entry] : entries_) memory.push_back(entry.region.on[group_.rank()]);
  return memory;
}

void BufferTable::unmap_peers() {
  for (auto& [id, entry] : entries_) entry.region.unmap_peers(group_.rank());
}

void BufferTable::clear() {
  cells_.clear();
  entries_.clear();
}

}  // namespace jitccl

#include "runtime/device/sim/weak_memory.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

namespace jitccl::sim {
namespace {

static_assert(std::endian::native == std::endian::little);

/// With a constant size each copy is one instruction, so another process sees whole words.
void copy_access(void* to, const void* from, u32 bytes) {
  switch (bytes) {
    case 16:
      std::memcpy(to, from, 16);
      break;
    case 8:
      std::memcpy(to, from, 8);
      break;
    case 4:
      std::memcpy(to, from, 4);
      break;
    case 2:
      std::memcpy(to, from, 2);
      break;
    default:
      std::memcpy(to, from, 1);
  }
}

}  // namespace

// The pack may reach past a buffer's end, but never into another page.
__attribute__((no_sanitize("address"))) WeakMemory::Bits WeakMemory::newest(const void* address) {
  const auto* const halves =
      reinterpret_cast<const u64*>(reinterpret_cast<u64>(address) / kPackBytes * kPackBytes);
  return Bits{__atomic_load_n(halves + 1, __ATOMIC_RELAXED)} << 64 |
         __atomic_load_n(halves, __ATOMIC_RELAXED);
}

// Neighbouring packs get neighbouring buckets, which keeps a sweep over a buffer in the CPU's
// cache.
u64& WeakMemory::bucket(Slot slot) {
  return buckets_[(slot.pack() + slot.pack() / kRemembered * 0x9E37'79B1) % (2 * kRemembered)];
}

bool WeakMemory::follows(const ThreadHistory& thread, const Record& store, u64 number) {
  return store.block == thread.block->id &&
         (store.thread == thread.index || number <= thread.block->ordered);
}

Scope WeakMemory::scope(const ThreadHistory& thread, const Record& store) {
  return store.gpu == thread.block->gpu ? gpu_scope : system_scope;
}

WeakMemory::Bits WeakMemory::random_words() {
  const u64 coins = random_.next();
  Bits mask = 0;
  for (int word = 0; word < 4; ++word) mask |= Bits{(coins >> word & 1) * 0xFFFF'FFFF} << 32 * word;
  return mask;
}

void WeakMemory::load(ThreadHistory& thread, const void* from, Bits pack, void* value, u32 bytes,
                      Order order, Time& retry) {
  const Slot slot{reinterpret_cast<u64>(from), bytes};
  Bits open = slot.mask();  // The bytes whose newest visible store is yet to be found.
  for (u64 n = bucket(slot); n > forgotten_ && open != 0; n -= record(n).in_bucket) {
    const Record& store = record(n);
    if (store.slot().pack() != slot.pack()) continue;
    const Bits common = store.slot().mask() & open;
    if (common == 0) continue;
    Bits hidden = 0;
    const Scope between = scope(thread, store);
    const Time due = order == Order::plain ? thread.view.since[between] : now_;
    if (store.lands[between] > due && !follows(thread, store, n)) {
      // An ordinary load that races with a store may get either value, word by word.
      hidden = order == Order::plain ? common & random_words() : common;
      retry = std::min(retry, store.lands[between]);
    }
    pack = (pack & ~hidden) | (store.before & hidden);
    open = (open & ~common) | (store.is_floor ? 0 : hidden);
  }
  if (order == Order::acquire) fence(thread, Fence::acquire);
  pack >>= slot.shift();
  copy_access(value, &pack, bytes);
}

void WeakMemory::store(ThreadHistory& thread, void* to, const void* value, u32 bytes, Order order) {
  const auto address = reinterpret_cast<u64>(to);
  Bits bits = 0;
  copy_access(&bits, value, bytes);
  if (order == Order::plain) {
    write(thread, {address, bytes}, bits, kNever);
  } else if (bytes == kPackBytes && random_.one_in(16)) {
    for (u32 at = 0; at < bytes; at += 4) {
      write(thread, {address + at, 4}, static_cast<u32>(bits >> 8 * at), random_landing());
    }
  } else {
    write(thread, {address, bytes}, bits, random_landing());
  }
}

Time WeakMemory::random_landing() {
  const Time lands = ++now_ + (random_.one_in(2) ? 0 : random_.spread(14));
  last_landing_ = std::max(last_landing_, lands);
  return lands;
}

void WeakMemory::write(ThreadHistory& thread, Slot slot, Bits value, Time lands) {
  if (is_overtaken(thread, slot, value)) return;
  auto* const to = reinterpret_cast<void*>(slot.address);
  remember(thread, slot, newest(to), lands);
  if (slot.bytes == sizeof(u64)) {
    // The host polls such words while kernels run.
    __atomic_store_n(static_cast<u64*>(to), static_cast<u64>(value), __ATOMIC_RELAXED);
  } else {
    copy_access(to, &value, slot.bytes);
  }
}

/// A store that is still on its way may land after this one, which then is what it overwrote.
bool WeakMemory::is_overtaken(const ThreadHistory& thread, Slot slot, Bits value) {
  for (u64 n = bucket(slot); n > std::max(forgotten_, aged_); n -= record(n).in_bucket) {
    Record& other = record(n);
    if (other.slot().pack() != slot.pack() || (other.slot().mask() & slot.mask()) == 0) continue;
    if (other.address != slot.address || other.bytes != slot.bytes ||
        other.lands[scope(thread, other)] <= now_ || follows(thread, other, n) ||
        random_.one_in(2)) {
      return false;
    }
    other.before = value << slot.shift();
    other.is_floor = true;
    return true;
  }
  return false;
}

void WeakMemory::remember(ThreadHistory& thread, Slot slot, Bits before, Time lands) {
  const u64 number = ++count_;
  if (number - forgotten_ > kRemembered) ++forgotten_;
  const auto link = [&](u64& last) {
    return static_cast<u32>(number - std::max(std::exchange(last, number), forgotten_));
  };
  record(number) = {.before = before,
                    .address = slot.address,
                    .lands = {lands, lands},
                    .in_bucket = link(bucket(slot)),
                    .in_thread = link(thread.trail.last),
                    .in_block = link(thread.block->trail.last),
                    .block = thread.block->id,
                    .thread = thread.index,
                    .gpu = thread.block->gpu,
                    .bytes = static_cast<u8>(slot.bytes),
                    .is_floor = false};
}

u64 WeakMemory::fetch_add(ThreadHistory& thread, u64* counter, u64 amount) {
  const Slot slot{reinterpret_cast<u64>(counter), sizeof(u64)};
  const u64 old = std::atomic_ref(*counter).fetch_add(amount, std::memory_order_relaxed);
  remember(thread, slot, Bits{old} << slot.shift(), ++now_);
  return old;
}

void WeakMemory::fence(ThreadHistory& thread, Fence kind) {
  std::atomic_thread_fence(std::memory_order_acq_rel);  // For ranks in other processes.
  if (kind == Fence::acquire) {
    thread.view = everything();
    return;
  }
  ++now_;
  BlockHistory& block = *thread.block;
  const Scope reach = kind == Fence::local ? gpu_scope : system_scope;
  land(thread.trail, thread.trail.last, &Record::in_thread, reach);
  land(block.trail, block.ordered, &Record::in_block, reach);
  if (kind == Fence::release) publish(block.gpu);
  // Either fence passes what this thread has seen on to the GPU's later local fences.
  seen_locally_[block.gpu].merge(thread.view);
  if (kind == Fence::local) {
    thread.view.merge(seen_locally_[block.gpu]);
    thread.view.since[gpu_scope] = now_;
  }
}

void WeakMemory::land(Trail& trail, u64 last, u32 Record::* previous, Scope scope) {
  const u64 first = std::max({trail.released[scope], trail.released[system_scope], forgotten_});
  for (u64 n = last; n > first; n -= record(n).*previous) {
    Record& store = record(n);
    store.lands[gpu_scope] = std::min(store.lands[gpu_scope], now_);
    store.lands[scope] = std::min(store.lands[scope], now_);
    if (store.lands[system_scope] > now_) landed_locally_[store.gpu].push_back(n);
  }
  trail.released[scope] = last;
}

/// A release also hands on what local fences have ordered before it.
void WeakMemory::publish(int gpu) {
  for (const u64 n : landed_locally_[gpu]) {
    Time& lands = record(n).lands[system_scope];
    if (n > forgotten_) lands = std::min(lands, now_);
  }
  landed_locally_[gpu].clear();
}

void WeakMemory::end_kernel(int gpu, const std::vector<Trail>& blocks) {
  std::atomic_thread_fence(std::memory_order_acq_rel);
  ++now_;
  for (Trail trail : blocks) land(trail, trail.last, &Record::in_block, system_scope);
  publish(gpu);
}

bool WeakMemory::await_landing() {
  if (now_ >= last_landing_) return false;
  now_ += 1 + (last_landing_ - now_) / 2;
  return true;
}

void WeakMemory::forget() {
  forgotten_ = count_;
  now_ = std::max(now_, last_landing_);
}

}  // namespace jitccl::sim

#pragma once

#include <array>
#include <vector>

#include "runtime/device/sim/random.hpp"
#include "templates/arch/sim_abi.cuh"

namespace jitccl::sim {

inline constexpr int kGpus = 8;

/// Counts the events of the simulation. It has nothing to do with the kernels' clock.
using Time = u64;
inline constexpr Time kNever = ~Time{0};

enum Scope { gpu_scope, system_scope };

/// For stores from the own GPU and for all others: those that had landed by then must be seen.
struct View {
  std::array<Time, 2> since{};

  void merge(const View& other) {
    for (const Scope scope : {gpu_scope, system_scope}) {
      since[scope] = std::max(since[scope], other.since[scope]);
    }
  }
};

/// The stores of one thread or block, by their numbers, which start at 1.
struct Trail {
  u64 last = 0;
  std::array<u64, 2> released{};  ///< By scope: all up to this one have landed.
};

struct BlockHistory {
  u32 id = 0;
  u8 gpu = 0;
  Trail trail;
  u64 ordered = 0;  ///< The last store before the block's latest barrier.
};

struct ThreadHistory {
  BlockHistory* block = nullptr;
  u16 index = 0;
  Trail trail;
  View view;
};

/// Shows each thread as little as the ordering that it asked for allows.
///
/// Real memory always holds the newest value, so copies, other processes and plain pointers need
/// not know of this class. It keeps what the recent stores overwrote, and a load undoes those that
/// the thread need not see yet. A store *lands* at a fence, at its kernel's end or, if it is
/// relaxed, after a random delay.
class WeakMemory {
 public:
  using Bits = __uint128_t;

  explicit WeakMemory(Random& random) : random_(random) {}

  /// The 16 aligned bytes around an address, as they are now.
  static Bits newest(const void* address);

  /// Picks the value out of `pack`, which `newest` gave. If a store is hidden from a relaxed load,
  /// `retry` is brought forward to when it lands.
  void load(ThreadHistory& thread, const void* from, Bits pack, void* value, u32 bytes, Order order,
            Time& retry);
  void store(ThreadHistory& thread, void* to, const void* value, u32 bytes, Order order);
  u64 fetch_add(ThreadHistory& thread, u64* counter, u64 amount);
  void fence(ThreadHistory& thread, Fence kind);
  /// Lands what the blocks of a kernel that has ended stored.
  void end_kernel(int gpu, const std::vector<Trail>& blocks);

  [[nodiscard]] Time now() const { return now_; }
  [[nodiscard]] View everything() const { return {{now_, now_}}; }
  [[nodiscard]] u64 stores() const { return count_; }
  void tick() { ++now_; }
  /// Lets time pass, if a relaxed store is still on its way.
  bool await_landing();
  /// For when no kernel is running or queued, so that all later ones see every store.
  void forget();
  /// For when milliseconds have passed: no store so far can land after a later one any more.
  void age() { aged_ = count_; }

 private:
  /// Older stores are visible to all.
  static constexpr u64 kRemembered = 1 << 16;

  /// Bytes within one pack.
  struct Slot {
    u64 address;
    u32 bytes;

    [[nodiscard]] u64 pack() const { return address / kPackBytes; }
    [[nodiscard]] u32 shift() const { return address % kPackBytes * 8; }
    [[nodiscard]] Bits mask() const { return ~Bits{0} >> (128 - 8 * bytes) << shift(); }
  };

  struct Record {
    Bits before;  ///< The whole pack.
    u64 address;
    std::array<Time, 2> lands;  ///< By scope.
    /// How far back the previous store is, of those with the same hash, thread and block.
    u32 in_bucket, in_thread, in_block;
    u32 block;
    u16 thread;
    u8 gpu;
    u8 bytes;
    bool is_floor;  ///< No load may see anything older than `before`.

    [[nodiscard]] Slot slot() const { return {address, bytes}; }
  };

  Record& record(u64 number) { return records_[number % kRemembered]; }
  u64& bucket(Slot slot);
  static bool follows(const ThreadHistory& thread, const Record& store, u64 number);
  static Scope scope(const ThreadHistory& thread, const Record& store);
  Bits random_words();

  void write(ThreadHistory& thread, Slot slot, Bits value, Time lands);
  bool is_overtaken(const ThreadHistory& thread, Slot slot, Bits value);
  void remember(ThreadHistory& thread, Slot slot, Bits before, Time lands);
  Time random_landing();
  void land(Trail& trail, u64 last, u32 Record::* previous, Scope scope);
  void publish(int gpu);

  Random& random_;
  std::vector<Record> records_ = std::vector<Record>(kRemembered);
  std::vector<u64> buckets_ = std::vector<u64>(2 * kRemembered);
  u64 count_ = 0;
  u64 aged_ = 0;
  u64 forgotten_ = 0;
  Time now_ = 0;
  Time last_landing_ = 0;
  /// By GPU, for local fences: what they have landed there only, and what their threads had seen.
  std::array<std::vector<u64>, kGpus> landed_locally_;
  std::array<View, kGpus> seen_locally_;
};

}  // namespace jitccl::sim

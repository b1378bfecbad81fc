#pragma once

// What a kernel that was compiled for the CPU asks of the simulator. Both sides include this,
// after abi.cuh.

namespace jitccl::sim {

/// A line of a template, for reports.
struct Site {
  const char* file;
  int line;
};

/// As a default argument, this is the place of the call.
constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  return {file, line};
}

enum class Order { plain, relaxed, acquire };
enum class Fence { acquire, release, local };

struct Position {
  u32 thread;
  u32 threads;
  u32 block;
  u32 blocks;
};

/// An access is of 1, 2, 4, 8 or 16 bytes, and must be aligned to its size.
struct Hooks {
  Position position;  ///< Where the running thread is in its grid.
  void (*load)(const void* from, void* value, u32 bytes, Order order, Site site);
  void (*store)(void* to, const void* value, u32 bytes, Order order, Site site);
  u64 (*fetch_add)(u64* counter, u64 amount, Site site);
  void (*fence)(Fence kind);
  bool (*barrier)(bool vote, Site site);
  /// Returns the `bytes` of every lane of the wave, which last until this lane's next exchange.
  const void* (*exchange)(const void* mine, u32 bytes, u32 wave_size, Site site);
  void (*pause)();
  u64 (*clock)();
  void (*await_previous_kernel)(Site site);
  void (*admit_next_kernel)();
  void (*start_copy)(Pack* to, Pack pack);
  void (*commit_copies)();
  void (*await_copies)(u32 groups_left);
  void (*fault)(const char* what, Site site);
};

/// What every module exports, as `jitccl_module`.
struct Module {
  const Hooks* hooks;  ///< The simulator fills this in.
  /// All of the module's shared variables. Each block has its own copy, which is swapped in.
  char* shared_begin;
  char* shared_end;
};

}  // namespace jitccl::sim

#pragma once

#include <chrono>
#include <string>
#include <vector>

#include "runtime/device/sim/fiber.hpp"
#include "runtime/device/sim/work.hpp"

namespace jitccl::sim {

/// What all blocks work with.
struct Hardware {
  Random random;
  WeakMemory memory{random};
  Stack stack;
  std::chrono::nanoseconds clock{1};
  u64 threads_ended = 0;
  u32 blocks_made = 0;
};

/// A kernel that has started.
struct Grid {
  explicit Grid(std::shared_ptr<Work> launch)
      : work(std::move(launch)), bounds(work->mappings, work->buffers) {}

  std::shared_ptr<Work> work;
  Bounds bounds;
  u32 seated = 0;
  u32 admitting = 0;          ///< Blocks that have let the next kernel in, or ended.
  std::vector<Trail> trails;  ///< Each block that has ended leaves one.
  View view;                  ///< What their threads had seen.
};

/// The threads of one block, as fibers that run one at a time.
class Block {
 public:
  Block(Hardware& hardware, Grid& grid, u32 index);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block();

  /// Gives up to `turns` turns to threads picked at random. Returns false if none could run.
  /// Throws at a bad access, or when the threads wait only for each other.
  bool run(u32 turns);
  /// Lets the parked threads spin until they have looked at the clock.
  void nudge();

  [[nodiscard]] Grid& grid() const { return grid_; }
  [[nodiscard]] int gpu() const { return history_.gpu; }
  [[nodiscard]] u32 index() const { return index_; }
  [[nodiscard]] bool has_ended() const { return live_ == 0; }
  [[nodiscard]] bool has_ready_threads() const { return !ready_.empty(); }
  /// Whether a parked thread polls no memory, and so waits for the clock alone.
  [[nodiscard]] bool waits_for_clock() const;
  /// A line for each thing that threads wait for.
  [[nodiscard]] std::vector<std::string> describe_waits() const;

 private:
  friend struct Primitives;

  enum class State : u8 { ready, polling, at_barrier, at_exchange, awaiting_kernel, ended };

  /// The relaxed loads since a thread's last pause or store. It sleeps until one would differ.
  struct Polls {
    static constexpr u32 kKept = kMaxRanks;
    struct Poll {
      const void* address;
      u64 digest;
    };
    static u64 digest(WeakMemory::Bits pack) {
      return static_cast<u64>(pack) + static_cast<u64>(pack >> 64) * 0x9E37'79B9'7F4A'7C15;
    }

    u32 count = 0;
    Time retry = kNever;
    std::array<Poll, kKept> last;
  };

  /// To shared memory, and still under way.
  struct Copy {
    Pack pack;
    Pack* to;
    u32 group;
  };

  struct Thread {
    Fiber fiber;
    ThreadHistory history;
    State state = State::ready;
    u16 free_spins = 0;
    Site site{};
    Polls polls;
    std::vector<Copy> copies;
    u32 copy_groups = 0;  ///< Committed so far.
  };

  struct Barrier {
    std::vector<u16> arrived;
    bool is_split = false;  ///< Threads have arrived at different barriers.
    bool votes = true;
    bool outcome = true;
    View view;
  };

  struct Wave {
    std::vector<u16> arrived;
    /// Exchanges alternate, since a lane may begin the next while others still read this one.
    std::array<std::vector<Pack>, 2> values;
    u32 exchanges = 0;
  };

  static void thread_main();
  void take_turn(Thread& thread);
  void end(Thread& thread);
  void wake_sleepers();
  void wake(std::vector<u16>& threads);
  void open_barrier_if_full();
  void admit_next();
  [[nodiscard]] bool previous_has_ended() const;
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::string describe(const Thread& thread) const;

  /// The simulator runs one thread at a time, in the whole process.
  static inline Block* running_block = nullptr;
  static inline Thread* running_thread = nullptr;

  Hardware& hardware_;
  Grid& grid_;
  u32 index_;
  u32 live_;
  BlockHistory history_;
  std::vector<Thread> threads_;
  std::vector<u16> ready_;
  std::vector<u16> parked_;
  std::vector<u16> awaiting_;
  Barrier barrier_;
  std::vector<Wave> waves_;
  SharedCopy shared_;
  u32 accesses_left_ = 0;  ///< The running thread's turn ends after these.
  bool admits_next_ = false;
  std::string fault_;
};

/// Throws the error that says who waits for what.
[[noreturn]] void report_deadlock(const std::vector<std::string>& waits);

}  // namespace jitccl::sim

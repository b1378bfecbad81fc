// What the primitives of templates/arch/sim.cuh do. All of this runs on a kernel thread's fiber.

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "runtime/device/sim/block.hpp"
#include "runtime/device/sim/traffic.hpp"

namespace jitccl::sim {

struct Primitives {
  using State = Block::State;
  using Polls = Block::Polls;

  /// A thread that has polled this often is taken to spin, though it does not say so.
  static constexpr u32 kPollsPerPause = 4096;

  static Block& block() { return *Block::running_block; }
  static Block::Thread& thread() { return *Block::running_thread; }
  static WeakMemory& memory() { return block().hardware_.memory; }

  /// The scheduler throws, and the thread is never resumed.
  [[gnu::cold]] static void fault(std::string what) {
    block().fault_ = std::move(what);
    Fiber::suspend();
  }

  static void fault_at(const char* what, Site site) {
    fault(fmt::format("{} at {}:{}", what, site.file, site.line));
  }

  static void check_depth() {
    if (block().hardware_.stack.is_too_deep()) fault("its stack overflows");
  }

  /// Ends the turn. The thread goes on once it has been moved from `list` to the ready ones.
  static void wait_in(std::vector<u16>& list, State state) {
    Block::Thread& self = thread();
    check_depth();
    self.state = state;
    list.push_back(self.history.index);
    if (state == State::at_barrier) block().open_barrier_if_full();
    Fiber::suspend();
  }

  [[gnu::cold]] static void refuse(const char* access, const void* address, u32 bytes, Site site) {
    const Bounds& bounds = block().grid_.bounds;
    fault(fmt::format("the {} of {} bytes at {}:{} is {}: {}", access, bytes, site.file, site.line,
                      bounds.allow(address, bytes) ? "misaligned" : "outside every buffer",
                      bounds.describe(address)));
  }

  [[gnu::cold]] static void count_pack(bool is_load) {
    const int own = block().gpu();
    const int other = block().grid_.bounds.gpu_of_last().value_or(own);
    if (other == own) return;
    Traffic::current.load()->note_pack(
        {own, block().grid_.work->number, block().index(), thread().history.index},
        is_load ? other : own, is_load ? own : other);
  }

  /// Any other thread may run before an access.
  static void begin(const char* access, const void* address, u32 bytes, Site site) {
    check_depth();
    if ((reinterpret_cast<u64>(address) & (bytes - 1)) != 0 ||
        !block().grid_.bounds.allow(address, bytes)) {
      refuse(access, address, bytes, site);
    }
    if (bytes == kPackBytes && Traffic::current.load(std::memory_order_relaxed) != nullptr) {
      count_pack(/*is_load=*/access == std::string_view("load"));
    }
    if (block().accesses_left_-- == 0) wait_in(block().ready_, State::ready);
  }

  static void forget_polls() {
    thread().polls.count = 0;
    thread().polls.retry = kNever;
  }

  static void load(const void* from, void* value, u32 bytes, Order order, Site site) {
    if (thread().polls.count >= kPollsPerPause) pause();
    begin("load", from, bytes, site);
    Block::Thread& self = thread();
    const WeakMemory::Bits pack = WeakMemory::newest(from);
    Time retry = kNever;
    memory().load(self.history, from, pack, value, bytes, order, retry);
    if (order == Order::plain) return;
    self.site = site;
    self.polls.last[self.polls.count++ % Polls::kKept] = {from, Polls::digest(pack)};
    self.polls.retry = std::min(self.polls.retry, retry);
  }

  static void store(void* to, const void* value, u32 bytes, Order order, Site site) {
    begin("store", to, bytes, site);
    memory().store(thread().history, to, value, bytes, order);
    forget_polls();
  }

  static u64 fetch_add(u64* counter, u64 amount, Site site) {
    begin("atomic add", counter, sizeof(u64), site);
    return memory().fetch_add(thread().history, counter, amount);
  }

  /// It counts as an access, so that a turn can end between a fence and the access after it.
  static void fence(Fence kind) {
    if (block().accesses_left_ != 0) --block().accesses_left_;
    memory().fence(thread().history, kind);
  }

  static bool barrier(bool vote, Site site) {
    Block::Barrier& barrier = block().barrier_;
    if (!barrier.arrived.empty()) {
      const Site other = block().threads_[barrier.arrived.front()].site;
      if (other.line != site.line ||
          (other.file != site.file && std::strcmp(other.file, site.file) != 0)) {
        barrier.is_split = true;
      }
    }
    thread().site = site;
    barrier.votes = barrier.votes && vote;
    barrier.view.merge(thread().history.view);
    wait_in(barrier.arrived, State::at_barrier);
    // Copies may land before anyone waits for them.
    if (!thread().copies.empty() && block().hardware_.random.one_in(8)) await_copies(0);
    return barrier.outcome;
  }

  static const void* exchange(const void* mine, u32 bytes, u32 wave_size, Site site) {
    const auto threads = static_cast<u32>(block().threads_.size());
    const u32 lane = thread().history.index % wave_size;
    const u32 first = thread().history.index - lane;
    block().waves_.resize((threads + wave_size - 1) / wave_size);
    Block::Wave& wave = block().waves_[first / wave_size];
    std::vector<Pack>& values = wave.values[wave.exchanges % 2];
    const std::size_t packs = (wave_size * bytes + kPackBytes - 1) / kPackBytes;
    if (wave.arrived.empty()) values.assign(packs, {{~0U, ~0U, ~0U, ~0U}});
    if (values.size() != packs) {
      fault(fmt::format("the lanes of its wave differ in what they exchange at {}:{}", site.file,
                        site.line));
    }
    std::memcpy(reinterpret_cast<u8*>(values.data()) + lane * bytes, mine, bytes);
    thread().site = site;
    if (wave.arrived.size() + 1 < std::min(wave_size, threads - first)) {
      wait_in(wave.arrived, State::at_exchange);
    } else {
      ++wave.exchanges;
      block().wake(wave.arrived);
    }
    return values.data();
  }

  static void pause() {
    if (thread().free_spins != 0) {
      --thread().free_spins;
    } else {
      wait_in(block().parked_, State::polling);
    }
    forget_polls();
  }

  static u64 clock() {
    // The clock stands still while anything can run, so a loop over it alone has to park.
    if (thread().polls.count == 0 && block().accesses_left_-- == 0) pause();
    thread().free_spins = 0;
    return block().hardware_.clock.count();
  }

  static void await_previous_kernel(Site site) {
    thread().site = site;
    if (!block().previous_has_ended()) wait_in(block().awaiting_, State::awaiting_kernel);
    for (const auto& previous : block().grid_.work->after) {
      thread().history.view.merge(previous->view);
    }
  }

  static void admit_next_kernel() { block().admit_next(); }

  static void start_copy(Pack* to, Pack pack) {
    *to = {{kEmptyWord, kEmptyWord, kEmptyWord, kEmptyWord}};
    thread().copies.push_back({pack, to, thread().copy_groups});
  }
  static void commit_copies() { ++thread().copy_groups; }
  static void await_copies(u32 groups_left) {
    std::erase_if(thread().copies, [&](const Block::Copy& copy) {
      const bool lands = copy.group + groups_left < thread().copy_groups;
      if (lands) *copy.to = copy.pack;
      return lands;
    });
  }
};

Hooks& hooks() {
  static constinit Hooks table{.load = Primitives::load,
                               .store = Primitives::store,
                               .fetch_add = Primitives::fetch_add,
                               .fence = Primitives::fence,
                               .barrier = Primitives::barrier,
                               .exchange = Primitives::exchange,
                               .pause = Primitives::pause,
                               .clock = Primitives::clock,
                               .await_previous_kernel = Primitives::await_previous_kernel,
                               .admit_next_kernel = Primitives::admit_next_kernel,
                               .start_copy = Primitives::start_copy,
                               .commit_copies = Primitives::commit_copies,
                               .await_copies = Primitives::await_copies,
                               .fault = Primitives::fault_at};
  return table;
}

}  // namespace jitccl::sim

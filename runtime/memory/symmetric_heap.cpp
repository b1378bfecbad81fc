#include "runtime/memory/symmetric_heap.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "jit/shared_library.hpp"
#include "jit/text.hpp"
#include "runtime/base/deadline.hpp"
#include "runtime/base/this_process.hpp"
#include "runtime/memory/nvshmem_api.hpp"

namespace jitccl {

using nvshmem::InitAttributes;
using nvshmem::UniqueId;

jit::LibrarySearch nvshmem_search(const Settings& settings) {
  return {.what = "NVSHMEM 3",
          .sonames = {"libnvshmem_host.so.3"},
          .variable = "JITCCL_NVSHMEM",
          .chosen = settings.nvshmem,
          .folders = settings.jit.toolchain.library_folders};
}

struct SymmetricHeap::Library {
  explicit Library(const Settings& settings) : file(nvshmem_search(settings)) {
#define JITCCL_BIND(member, symbol, ...) file.bind(member, #symbol);
    JITCCL_NVSHMEM_FUNCTIONS(JITCCL_BIND)
#undef JITCCL_BIND
  }

  /// The process's one, which stays, as a thread left behind may still use it.
  static Library* open(const Settings& settings) {
    // Under TSan, a static whose constructor throws leaves other threads waiting for ever.
    static std::mutex opening;
    static Library* opened = nullptr;
    const std::scoped_lock lock(opening);
    if (opened == nullptr) opened = new Library(settings);
    return opened;
  }

  struct Block {
    void* data;
    std::weak_ptr<std::byte> in_use;
  };

  jit::SharedLibrary file;
#define JITCCL_MEMBER(member, symbol, ...) std::add_pointer_t<__VA_ARGS__> member = nullptr;
  JITCCL_NVSHMEM_FUNCTIONS(JITCCL_MEMBER)
#undef JITCCL_MEMBER
  std::mutex mutex;
  std::vector<Block> blocks;           ///< In the same order on every PE.
  std::shared_ptr<Device> started_on;  ///< If jitccl started it.
};

namespace {

/// NVSHMEM in one process, before the ranks use it together.
struct Standing {
  bool is_running;
  int pe;
  int pes;
};

[[noreturn]] void refuse(ErrorCode code, std::string_view problem) {
  throw Error(code, fmt::format("the nvshmem transport {}", problem));
}

/// Every PE has to take part in an allocation, so the PEs must be one node's ranks or all nodes'.
void check_members(const bootstrap::Group& group, const std::vector<Standing>& all) {
  for (int rank = 0; rank < group.world(); ++rank) {
    const Standing& one = all[rank];
    if (one.is_running != all.front().is_running) {
      refuse(ErrorCode::mismatch, "found NVSHMEM running on some ranks, but not on all");
    }
    const bool fits = one.pes == group.world() || one.pes == group.job_world();
    if (one.is_running && (!fits || std::ranges::count(all, one.pe, &Standing::pe) != 1)) {
      refuse(ErrorCode::unsupported,
             fmt::format("needs the ranks to be the PEs of the NVSHMEM that is running, but there "
                         "are {} ranks and {} PEs",
                         group.job_world(), one.pes));
    }
  }
}

}  // namespace

SymmetricHeap::SymmetricHeap(bootstrap::Group& group, std::shared_ptr<Device> device,
                             const Settings& settings, int ranks_in_process)
    : group_(group), device_(std::move(device)) {
  const auto standing = [&] {
    library_ = Library::open(settings);
    const Library& library = *library_;
    if (device_->info().backend != "cuda") refuse(ErrorCode::unsupported, "needs an NVIDIA GPU");
    if (ranks_in_process > 1) refuse(ErrorCode::unsupported, "needs a process for each rank");
    const bool is_running = library.status() >= nvshmem::kStatusInitialized;
    return bootstrap::encode(is_running ? Standing{true, library.own_pe(), library.pes()}
                                        : Standing{});
  };
  std::vector<Standing> all;
  for (const auto& message : group.gather("open NVSHMEM", standing, group.timeout() + kSlowStart)) {
    all.push_back(bootstrap::decode<Standing>(message));
  }
  check_members(group, all);
  if (!all.front().is_running) start();
}

void SymmetricHeap::start() {
  const auto check = [](const char* symbol, int status) {
    if (status == 0) return;
    refuse(ErrorCode::device,
           fmt::format("could not start: {} gave status {}; NVSHMEM_DEBUG=WARN says more", symbol,
                       status));
  };
  const auto ids = group_.gather("start NVSHMEM", [&] {
    UniqueId id;
    if (group_.rank() == 0) check("nvshmemx_get_uniqueid", library_->unique_id(&id));
    return bootstrap::encode(id);
  });
  run("start NVSHMEM", [check, library = library_, first = bootstrap::decode<UniqueId>(ids.front()),
                        rank = group_.rank(), ranks = group_.world(), device = device_,
                        timeout = group_.timeout()] {
    UniqueId id = first;
    InitAttributes attributes{
        .arguments = {.unique_id = {.id = &id, .rank = rank, .ranks = ranks}}};
    check("nvshmemx_hostlib_init_attr", library->start(nvshmem::kInitWithUniqueId, &attributes));
    library->started_on = device;

    // A process that exits with NVSHMEM running crashes, as it would if a buffer outlived all else
    // or a peer failed to start. Each start adds an exit handler that unloads NVSHMEM's bootstrap,
    // so each needs one of ours, which then runs before it.
    static Library* const running = library;
    static const auto patience = std::min<std::chrono::milliseconds>(timeout, kSlowStart);
    static const Birthplace kBirthplace;
    std::atexit([] {
      static bool has_run = false;
      if (std::exchange(has_run, true) || !running->started_on || !kBirthplace.is_here()) return;
      start_abandonable([] {
        running->started_on->while_current(running->end);
      }).wait_for(patience);
    });
  });
}

void SymmetricHeap::run(std::string_view step, const std::function<void()>& work) {
  const auto patience = group_.timeout() + kSlowStart;
  auto result = start_abandonable([device = device_, work] { device->while_current(work); });
  const Deadline deadline(patience);
  group_.await(result, [&] {
    if (const auto ended = group_.board().peers_with(bootstrap::StatusBoard::ended); ended != 0) {
      const int name = group_.name_of(std::countr_zero(ended));
      group_.fail({ErrorCode::peer_failed, fmt::format("{}: rank {} has gone", step, name), name});
    }
    if (!deadline.passed()) return;
    group_.fail({ErrorCode::timeout, fmt::format("{}: NVSHMEM did not return within {}", step,
                                                 text::format_duration(patience))});
  });
  group_.together(step, [&] { result.get(); }, patience);
}

Memory SymmetricHeap::allocate(std::size_t bytes) {
  for (const auto& wish : group_.gather("allocate", [&] { return bootstrap::encode(bytes); })) {
    bytes = std::max(bytes, bootstrap::decode<std::size_t>(wish));
  }
  const auto data = std::make_shared<void*>();
  run("allocate from NVSHMEM's heap", [data, bytes, library = library_] {
    *data = library->allocate(bytes);
    if (*data != nullptr) return;
    refuse(ErrorCode::device,
           fmt::format("has no room for {} in its heap", text::format_size(bytes)));
  });
  Memory memory(static_cast<std::byte*>(*data), [](std::byte*) {});
  if (origin_ == nullptr) origin_ = memory.get();
  const std::scoped_lock lock(library_->mutex);
  library_->blocks.push_back({*data, memory});
  return memory;
}

void SymmetricHeap::collect() {
  // Other nodes would have to free at the same moment, and these ranks do not hear from them.
  if (library_->pes() != group_.world()) return;
  const std::scoped_lock lock(library_->mutex);
  std::vector<void*> unused;
  for (const auto& block : take_dropped(group_, "find unused memory", library_->blocks)) {
    unused.push_back(block.data);
  }
  if (unused.empty()) return;
  run("free to NVSHMEM's heap", [unused, library = library_] {
    for (void* data : unused) library->free(data);
  });
}

void SymmetricHeap::leave() {
  collect();
  const std::scoped_lock lock(library_->mutex);
  if (!library_->started_on || !library_->blocks.empty()) return;
  run("end NVSHMEM", library_->end);
  library_->started_on.reset();
}

std::optional<SymmetricHeap::Address> SymmetricHeap::locate(const std::byte* data,
                                                            std::size_t bytes) const {
  const int pe = library_->own_pe();
  const std::byte* const last = data + std::max<std::size_t>(bytes, 1) - 1;
  if (library_->pointer_on(data, pe) == nullptr || library_->pointer_on(last, pe) == nullptr)
    return {};
  return Address{pe, data - origin_};
}

Memory SymmetricHeap::map(Address address) const {
  void* const data = library_->pointer_on(origin_ + address.offset, address.pe);
  if (data == nullptr)
    refuse(ErrorCode::device, fmt::format("cannot map the heap of PE {}", address.pe));
  return {static_cast<std::byte*>(data), [](std::byte*) {}};
}

}  // namespace jitccl

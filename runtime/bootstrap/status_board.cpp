#include "runtime/bootstrap/status_board.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <random>
#include <thread>

#include "jit/files.hpp"

namespace jitccl::bootstrap {

struct StatusBoard::Page {
  struct Status {
    /// A robust mutex, which the kernel marks if its holder dies. No child inherits the hold.
    pthread_mutex_t life;
    std::atomic<std::uint32_t> flags;
    std::atomic<std::uint64_t> heartbeat;
    int code;
    int culprit;
    std::array<char, 1024> text;
  };

  Page() {
    pthread_mutexattr_t attributes;
    ::pthread_mutexattr_init(&attributes);
    ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (Status& status : of) ::pthread_mutex_init(&status.life, &attributes);
    ::pthread_mutexattr_destroy(&attributes);
    std::random_device random;
    id = std::uint64_t{random()} << 32 | random();
  }

  static std::shared_ptr<Page> map(const UniqueFd& file) {
    void* const address =
        ::mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (address == MAP_FAILED) jit::throw_system_error("map the ranks' status", errno);
    return {static_cast<Page*>(address), [](Page* page) { ::munmap(page, sizeof(Page)); }};
  }

  std::uint64_t id;
  /// The latest ticket, then a bit that says it is off, and then a bit for each rank that has come.
  std::atomic<std::uint64_t> meeting = 0;
  std::array<Status, kMaxWorld> of{};
};

StatusBoard::StatusBoard(Mesh& mesh, Mesh::Timeout timeout)
    : rank_(mesh.rank()), world_(mesh.world()) {
  UniqueFd file;
  if (rank_ == 0) {
    file = UniqueFd(::memfd_create("jitccl-status", MFD_CLOEXEC));
    if (!file || ::ftruncate(file.get(), sizeof(Page)) != 0) {
      jit::throw_system_error("make memory for the ranks' status", errno);
    }
    page_ = Page::map(file);
    new (page_.get()) Page;
  }
  const auto messages = mesh.exchange("set-up", {}, timeout, file.get());
  if (rank_ != 0) page_ = Page::map(messages.front().fd);
}

std::uint64_t StatusBoard::id() const { return page_->id; }

void StatusBoard::raise(std::uint32_t flags) const { page_->of.at(rank_).flags |= flags; }

std::uint32_t StatusBoard::flags_of(int rank) const {
  Page::Status& status = page_->of.at(rank);
  if ((status.flags & (watched | ended)) == watched) {
    const int held = ::pthread_mutex_trylock(&status.life);
    if (held == EOWNERDEAD) {
      status.flags |= ended;
      ::pthread_mutex_consistent(&status.life);
    }
    if (held == EOWNERDEAD || held == 0) ::pthread_mutex_unlock(&status.life);
  }
  return status.flags;
}

RankMask StatusBoard::peers_with(std::uint32_t flags) const {
  RankMask peers = 0;
  for (int peer = 0; peer < world_; ++peer) {
    if (peer != rank_ && (flags_of(peer) & flags) == flags) peers |= mask_of(peer);
  }
  return peers;
}

bool StatusBoard::have_peers_reached(std::uint32_t flags) const {
  return (peers_with(flags) | peers_with(ended) | mask_of(rank_)) == mask_of(world_) - 1;
}

void StatusBoard::post(const Error& failure) const {
  Page::Status& status = page_->of.at(rank_);
  status.code = static_cast<int>(failure.code());
  status.culprit = failure.rank();
  std::string_view(failure.what()).copy(status.text.data(), status.text.size() - 1);
  raise(failed);
}

std::optional<Error> StatusBoard::failure_of(int rank) const {
  const Page::Status& status = page_->of.at(rank);
  if ((status.flags & failed) == 0) return {};
  return Error(static_cast<ErrorCode>(status.code), status.text.data(), status.culprit);
}

bool StatusBoard::try_to_meet(std::uint64_t ticket, const std::function<bool()>& gives_up) const {
  constexpr std::uint64_t kIsOff = mask_of(kMaxWorld);
  const std::uint64_t empty = ticket * 2 * kIsOff;
  const std::uint64_t full = empty + mask_of(world_) - 1;
  std::atomic<std::uint64_t>& meeting = page_->meeting;
  for (std::chrono::microseconds pause{1};;) {
    std::uint64_t seen = meeting;
    if (seen >= full) return seen == full;
    const std::uint64_t with_this = std::max(seen, empty) | mask_of(rank_);
    if (seen != with_this || gives_up()) {
      meeting.compare_exchange_strong(seen, seen != with_this ? with_this : seen | kIsOff);
    } else {
      std::this_thread::sleep_for(pause = std::min(2 * pause, std::chrono::microseconds(1000)));
    }
  }
}

std::shared_ptr<void> StatusBoard::show_life() const {
  pthread_mutex_t* const life = &page_->of.at(rank_).life;
  ::pthread_mutex_lock(life);
  raise(watched);
  return {life, [board = *this](pthread_mutex_t* held) {
            board.raise(ended);
            ::pthread_mutex_unlock(held);
          }};
}

void StatusBoard::beat() const { ++page_->of.at(rank_).heartbeat; }

std::uint64_t StatusBoard::heartbeat(int rank) const { return page_->of.at(rank).heartbeat; }

}  // namespace jitccl::bootstrap

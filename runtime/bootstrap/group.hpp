#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <jitccl/error.hpp>
#include <mutex>
#include <optional>
#include <type_traits>

#include "runtime/base/deadline.hpp"
#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/mesh.hpp"
#include "runtime/bootstrap/status_board.hpp"

namespace jitccl::bootstrap {

/// The steps that the hosts take together, and the failure that ends them for good.
class Group {
 public:
  using Timeout = Mesh::Timeout;

  Group(const Membership& membership, Timeout timeout);

  [[nodiscard]] int rank() const { return mesh_.rank(); }
  [[nodiscard]] int world() const { return mesh_.world(); }
  /// What errors call a rank. It is another number where the group is one node of a job.
  [[nodiscard]] int name_of(int rank) const {
    return rank < 0 || names_.empty() ? rank : names_[rank];
  }
  [[nodiscard]] int job_world() const { return names_.empty() ? world() : job_world_; }
  [[nodiscard]] Timeout timeout() const { return timeout_; }
  [[nodiscard]] const StatusBoard& board() const { return board_; }
  /// The peers that have died, or have closed and finished their work on the device.
  [[nodiscard]] RankMask gone() const {
    return board_.peers_with(StatusBoard::ended) |
           board_.peers_with(StatusBoard::closing | StatusBoard::quiet);
  }

  /// Runs `work` on every rank, and returns what each made. If it throws on one rank, this throws
  /// on all, and they stay in step. If a rank is late or gone, the group fails.
  std::vector<Message> gather(std::string_view step, const std::function<Message()>& work,
                              std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);
  /// Does what `gather` does, for work with no result.
  void together(std::string_view step, const std::function<void()>& work,
                std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);
  /// For work that waits for the whole device, as loading a kernel does. Ranks may share one, so
  /// none goes on to launch a kernel that waits for another until all are done.
  void while_idle(std::string_view step, const std::function<void()>& work);

  /// Waits for a result of `start_abandonable`. The group fails if that is interrupted.
  template <class Result>
  void await(const std::future<Result>& result, const std::function<void()>& meanwhile = {}) {
    for (const Deadline wait(timeout_);
         result.wait_for(kPollInterval) != std::future_status::ready;) {
      check();
      if (wait.is_interrupted()) fail(interrupted(name_of(rank())));
      if (meanwhile) meanwhile();
    }
  }
  static Error interrupted(int rank);

  /// From now on, a step still waits for peers that are closing too.
  void start_closing() {
    is_closing_ = true;
    board_.raise(StatusBoard::closing);
  }

  // Any thread may call the rest, and none of them waits.
  /// The failure that a peer has posted, as this rank reports it.
  [[nodiscard]] std::optional<Error> news_of(int peer) const;
  /// Keeps the first failure, and shows it to the peers.
  void record(const Error& error);
  /// Null if there has been none.
  [[nodiscard]] const Error* failure() const { return failure_.load(std::memory_order_acquire); }
  /// Whether the caller has been given the failure.
  [[nodiscard]] bool is_collected() const { return is_collected_; }
  void collect() { is_collected_ = true; }
  /// Throws the failure, if there has been one.
  void check() {
    if (failure() != nullptr) fail(*failure());
  }
  [[noreturn]] void fail(const Error& error);

 private:
  /// For an error of the mesh, which counts from 0.
  [[nodiscard]] Error renamed(const Error& error) const;
  template <class Work>
  auto with_names(Work work) const;

  std::vector<int> names_;
  int job_world_;
  Mesh mesh_;
  StatusBoard board_;
  Timeout timeout_;
  std::once_flag recording_;
  std::optional<Error> recorded_;
  std::atomic<const Error*> failure_ = nullptr;
  std::atomic<bool> is_collected_ = false;
  std::atomic<bool> is_closing_ = false;
};

/// Collective: removes and returns the `entries` whose weak pointer `in_use` has expired on every
/// rank. All ranks have the same entries, in the same order.
template <class Entry>
std::vector<Entry> take_dropped(Group& group, std::string_view step, std::vector<Entry>& entries) {
  const auto marks = group.gather(step, [&] {
    Message dropped;
    for (const Entry& entry : entries) dropped.bytes += entry.in_use.expired() ? 'x' : '.';
    return dropped;
  });
  std::vector<Entry> kept;
  std::vector<Entry> unused;
  for (std::size_t i = 0; i < entries.size(); ++i) {
    const bool is_dropped_by_all =
        std::ranges::all_of(marks, [&](const auto& mark) { return mark.bytes.at(i) == 'x'; });
    (is_dropped_by_all ? unused : kept).push_back(std::move(entries[i]));
  }
  entries = std::move(kept);
  return unused;
}

// Ranks run the same version of the protocol on one host, so plain structs travel as they are.
template <class T>
  requires std::is_trivially_copyable_v<T>
Message encode(const T& value, UniqueFd fd = {}) {
  return {std::string(reinterpret_cast<const char*>(&value), sizeof value), std::move(fd)};
}

template <class T>
  requires std::is_trivially_copyable_v<T>
T decode(const Message& message) {
  if (message.bytes.size() != sizeof(T)) {
    throw Error(ErrorCode::mismatch, "the ranks run different versions of jitccl");
  }
  T value;
  std::memcpy(&value, message.bytes.data(), sizeof value);
  return value;
}

}  // namespace jitccl::bootstrap

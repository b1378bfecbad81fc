#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <jitccl/error.hpp>
#include <optional>
#include <type_traits>

#include "runtime/bootstrap/launcher.hpp"
#include "runtime/bootstrap/mesh.hpp"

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
  [[nodiscard]] bool has_gone(int peer) const { return mesh_.has_gone(peer); }

  /// Runs `work` on every rank, and returns what each made. If it throws on one rank, this throws
  /// on all, and they stay in step. If a rank is late or gone, the group fails.
  std::vector<Message> gather(std::string_view step, const std::function<Message()>& work,
                              std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);
  /// The same for work with no result.
  void together(std::string_view step, const std::function<void()>& work,
                std::optional<Timeout> timeout = {}, RankMask ranks = kEveryRank);
  /// For work that waits for the whole device, as loading a kernel does. Ranks may share one, so
  /// none goes on to launch a kernel that waits for another until all are done.
  void while_idle(std::string_view step, const std::function<void()>& work);

  /// For a group that has failed: leaves it, and says whether all others did within `patience`.
  bool leave(Timeout patience);

  [[nodiscard]] bool failed() const { return failure_.has_value(); }
  /// Throws the failure, if there has been one.
  void check() const {
    if (failure_) throw Error(*failure_);
  }
  [[noreturn]] void fail(const Error& error);

 private:
  /// For an error of the mesh, which counts from 0.
  [[nodiscard]] Error renamed(const Error& error) const;

  std::vector<int> names_;
  int job_world_;
  Mesh mesh_;
  Timeout timeout_;
  std::optional<Error> failure_;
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

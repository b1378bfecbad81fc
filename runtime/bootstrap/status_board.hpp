#pragma once

#include <cstdint>
#include <jitccl/error.hpp>
#include <memory>
#include <optional>

#include "runtime/bootstrap/mesh.hpp"

namespace jitccl::bootstrap {

/// Shared memory in which each rank of a node shows how it is. Unlike a socket, any thread can read
/// it at any time, and it shows a rank's death even while a child of that rank lives on. Copies
/// refer to the same memory.
class StatusBoard {
 public:
  /// Flags are only ever raised.
  enum Flag : std::uint32_t {
    watched = 1,    ///< Its watchdog has started.
    failed = 2,     ///< It has posted a failure.
    closing = 4,    ///< It makes no more calls, by its own choice.
    quiet = 8,      ///< No kernel of its will write to a peer again.
    unmapped = 16,  ///< It has let go of the peers' memory.
    freed = 32,     ///< It has freed its own.
    ended = 64,     ///< Its communicator, or its process, is no more.
    exiting = 128,  ///< Its process is ending in the ordinary way, which is no death.
  };

  /// Collective.
  StatusBoard(Mesh& mesh, Mesh::Timeout timeout);

  /// All ranks see the same id, and no other board has it.
  [[nodiscard]] std::uint64_t id() const;

  void raise(std::uint32_t flags) const;
  /// The peers that have raised all of `flags`.
  [[nodiscard]] RankMask peers_with(std::uint32_t flags) const;
  /// Whether every peer has raised all of `flags`, or has ended.
  [[nodiscard]] bool have_peers_reached(std::uint32_t flags) const;

  /// At most once.
  void post(const Error& failure) const;
  [[nodiscard]] std::optional<Error> failure_of(int rank) const;

  /// Waits for all ranks to come with the same `ticket`, which grows from one meeting to the next.
  /// All get the same answer, even those that come after one has given up. After a yes, they must
  /// hear from each other before the next meeting.
  [[nodiscard]] bool try_to_meet(std::uint64_t ticket, const std::function<bool()>& gives_up) const;

  /// The rank counts as alive until the calling thread releases the result, or dies.
  [[nodiscard]] std::shared_ptr<void> show_life() const;
  void beat() const;
  /// It stands still while that rank's process is stopped.
  [[nodiscard]] std::uint64_t heartbeat(int rank) const;

 private:
  struct Page;

  [[nodiscard]] std::uint32_t flags_of(int rank) const;

  std::shared_ptr<Page> page_;
  int rank_;
  int world_;
};

}  // namespace jitccl::bootstrap

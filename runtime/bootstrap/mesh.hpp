#pragma once

#include <chrono>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/unique_fd.hpp"

namespace jitccl::bootstrap {

/// What one rank sent in an exchange.
struct Message {
  std::string bytes;
  UniqueFd fd;
};

/// Connects every pair of ranks on one host, threads and processes alike, for the steps that the
/// hosts take together. Only the same user can join. One thread uses a Mesh at a time.
class Mesh {
 public:
  using Timeout = std::chrono::milliseconds;
  static constexpr std::size_t kMaxMessageBytes = 32 << 10;

  /// Meets the other ranks that give the same `group`, which may be any text.
  Mesh(std::string_view group, int rank, int world, Timeout timeout);
  Mesh(Mesh&&) noexcept;
  ~Mesh();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int world() const;

  /// Sends `bytes`, and a copy of `fd` if there is one, to every rank, and returns what each sent,
  /// by rank (the caller's own message included, without a descriptor). `step` says what the ranks
  /// are doing, as in "allocate". Throws an Error that names a rank that is late (timeout), gone
  /// (peer_failed) or at another step (mismatch); after that every exchange throws.
  std::vector<Message> exchange(std::string_view step, std::string_view bytes, Timeout timeout,
                                int fd = -1);

  /// Whether that rank has closed its end, as it does when it dies. Does not wait.
  [[nodiscard]] bool has_gone(int peer) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jitccl::bootstrap

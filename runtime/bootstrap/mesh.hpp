#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "cache/unique_fd.hpp"
#include "runtime/bootstrap/processes.hpp"

namespace jitccl::bootstrap {

inline constexpr int kMaxWorld = 8;

/// A set of ranks: bit r stands for rank r.
using RankMask = std::uint32_t;
inline constexpr RankMask kEveryRank = ~RankMask{0};
constexpr RankMask mask_of(int rank) { return RankMask{1} << rank; }

/// Throws unless `world` is from 1 to `most` and `rank` is below it.
void check_place(int rank, int world, int most = kMaxWorld);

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
  /// An exchange calls this with the `absent` ranks every kPollInterval while it waits. It returns
  /// those that will never send anything more, or throws to end the wait.
  using Lookout = std::function<RankMask(RankMask absent)>;
  static constexpr std::size_t kMaxMessageBytes = 32 << 10;
  static constexpr std::size_t kMaxStepBytes = 1 << 10;

  /// Meets the other ranks that give the same `group`, which may be any text. The name is free
  /// again as soon as any rank has joined. `unnamed_job` is as in Membership.
  Mesh(std::string_view group, int rank, int world, Timeout timeout,
       const Variables& unnamed_job = {});
  Mesh(Mesh&&) noexcept;
  ~Mesh();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int world() const;

  /// Sends `bytes`, and a copy of `fd` if there is one, to every rank, and returns what each sent,
  /// by rank (the caller's own message included, without a descriptor). `step` says what the ranks
  /// are doing, as in "allocate". Throws an Error that names a rank that is late (timeout), gone
  /// (peer_failed) or at another step (mismatch); after that every exchange throws, and the
  /// other ranks get the same error once they wait for this one.
  ///
  /// With `participants`, which must include the caller, only those ranks take part, and the
  /// messages of the rest are left empty.
  std::vector<Message> exchange(std::string_view step, std::string_view bytes, Timeout timeout,
                                int fd = -1, RankMask participants = kEveryRank,
                                const Lookout& lookout = {});

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jitccl::bootstrap

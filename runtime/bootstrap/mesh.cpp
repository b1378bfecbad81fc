#include "runtime/bootstrap/mesh.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <bit>
#include <optional>

#include "runtime/bootstrap/rendezvous.hpp"

namespace jitccl::bootstrap {

void check_place(int rank, int world, int most) {
  if (world < 1 || world > most) {
    throw Error(
        world < 1 ? ErrorCode::invalid_argument : ErrorCode::unsupported,
        fmt::format("the world size is {}; jitccl serves 1 to {} ranks{}", world, most,
                    most == kMaxWorld ? " this way, and more through from_all_gather" : ""));
  }
  if (rank < 0 || rank >= world) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("the rank is {}; in a world of {} it must be from 0 to {}", rank, world,
                            world - 1));
  }
}

struct Mesh::State {
  int rank;
  int world;
  Links links;
  std::optional<Error> failure;

  /// The ranks of `ranks` other than this one.
  [[nodiscard]] std::vector<int> peers(RankMask ranks) const {
    std::vector<int> result;
    for (int peer = 0; peer < world; ++peer) {
      if (peer != rank && (ranks & mask_of(peer)) != 0) result.push_back(peer);
    }
    return result;
  }

  /// The peer's answer to `mine`, if it has come.
  [[nodiscard]] std::optional<Message> answer(int peer, const Frame& mine) const {
    auto [status, theirs, fd] = try_receive(links[peer]);
    if (status == Received::Status::nothing_yet) return {};
    if (status != Received::Status::frame) throw gone_error(mine.step, rank, peer);
    if (theirs.kind == FrameKind::failure) throw to_error(theirs);
    if (theirs.step != mine.step || theirs.ranks != mine.ranks) {
      throw Error(
          ErrorCode::mismatch,
          fmt::format(
              "{}: rank {} is at this step, but rank {} is at \"{}\"{}. Check that every rank "
              "makes the same calls in the same order.",
              mine.step, rank, peer, theirs.step,
              theirs.ranks == mine.ranks ? "" : " with other ranks"),
          peer);
    }
    return Message{std::move(theirs.bytes), std::move(fd)};
  }

  [[nodiscard]] std::vector<Message> exchange(const Frame& mine, int fd, const Deadline& deadline,
                                              const Lookout& lookout) const {
    for (const int peer : peers(mine.ranks)) send_frame(links[peer], mine, deadline, fd);

    std::vector<Message> messages(world);
    messages[rank].bytes = mine.bytes;
    RankMask absent = mine.ranks & ~mask_of(rank);
    RankMask gone = 0;
    while (true) {
      std::vector<int> silent;
      for (const int peer : peers(absent)) {
        if (auto message = answer(peer, mine)) {
          messages[peer] = std::move(*message);
          absent &= ~mask_of(peer);
        } else {
          silent.push_back(links[peer].get());
        }
      }
      if (absent == 0) return messages;
      // What they sent before they went has been read since the lookout saw them gone.
      if ((absent & gone) != 0) throw gone_error(mine.step, rank, std::countr_zero(absent & gone));
      if (deadline.passed()) throw late_error(mine.step, rank, absent, deadline);
      if (!await_any(silent, deadline) && lookout) gone = lookout(absent);
    }
  }
};

Mesh::Mesh(std::string_view group, int rank, int world, Timeout timeout,
           const Variables& unnamed_job) {
  check_place(rank, world);
  state_ = std::make_unique<State>(
      State{rank, world, rendezvous(group, rank, world, Deadline(timeout), unnamed_job)});
}

Mesh::Mesh(Mesh&&) noexcept = default;
Mesh::~Mesh() = default;

int Mesh::rank() const { return state_->rank; }
int Mesh::world() const { return state_->world; }

std::vector<Message> Mesh::exchange(std::string_view step, std::string_view bytes, Timeout timeout,
                                    int fd, RankMask participants, const Lookout& lookout) {
  if (state_->failure) throw Error(*state_->failure);

  // A bad argument is refused before anything is sent, so the mesh stays usable.
  const auto require = [&](bool holds, std::string_view what) {
    if (holds) return;
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{}: {}", step.substr(0, kMaxStepBytes), what));
  };
  const RankMask everyone = mask_of(world()) - 1;
  if (participants == kEveryRank) participants = everyone;
  require(step.size() <= kMaxStepBytes, "the name of a step is limited to 1 KiB");
  require(bytes.size() <= kMaxMessageBytes, "a message between ranks is limited to 32 KiB");
  require(fd < 0 || ::fcntl(fd, F_GETFD) >= 0, "the descriptor to send is not open");
  require((participants & ~everyone) == 0, "the participants include a rank beyond the world size");
  require((participants & mask_of(rank())) != 0, "the participants must include the caller");

  const Frame mine{.kind = FrameKind::message,
                   .ranks = participants,
                   .step = std::string(step),
                   .bytes = std::string(bytes)};
  try {
    return state_->exchange(mine, fd, Deadline(timeout), lookout);
  } catch (const Error& error) {
    state_->failure = error;
    // Otherwise the others would see only this rank leave, and blame it.
    announce(state_->links, to_failure(error, rank()));
    throw;
  }
}

}  // namespace jitccl::bootstrap

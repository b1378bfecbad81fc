#pragma once

#include "collectives/span.cuh"
#include "moe_abi.cuh"
#include "sync/mailbox.cuh"

namespace jitccl {

/// A block's stretch of the packs of `capacity` tokens, alike on all ranks. The ranks mail each
/// other which of its tokens they have for each other, which needs no fence.
template <int World, bool Exact>
class TokenShare {
 public:
  JITCCL_DEVICE TokenShare(Team<World>& team, Mailbox<World, Exact>& mailbox, const TileArgs& args)
      : packs(Stretch::of(args.capacity * args.token_packs, args.share_packs, team.block())),
        team_(team),
        mailbox_(mailbox),
        first_token_(packs.first / args.token_packs),
        tokens_(packs.count == 0
                    ? 0
                    : ceil_div(packs.first + packs.count, args.token_packs) - first_token_) {}

  /// Tells each rank `has(rank, token)`. A barrier of the block must follow.
  template <class Has>
  JITCCL_DEVICE void announce(Has has) const {
    team_.each_of_first(
        thread_count(), tokens_ * World,
        [&](u32 n) { return u32{has(n % World, first_token_ + n / World)} << team_.rank(); },
        [&](u32 n, u32 bit) {
          const auto peer = static_cast<int>(n % World);
          if (peer == team_.rank()) {
            senders()[n / World] = static_cast<u8>(bit);
          } else {
            mailbox_.send(peer, row_of_flag(n / World), {{bit}});
          }
        });
  }

  /// Waits for the peers' flags. Returns false, to all threads, after a failure.
  [[nodiscard]] JITCCL_DEVICE bool await_senders() const {
    team_.each_in_block(
        tokens_, [&](u32 n) { return mailbox_.receive_from_peers(row_of_flag(n), {}); },
        [&](u32 n, const Packs<World>& flags) {
          u32 bits = senders()[n];
#pragma unroll
          for (const Pack& flag : flags.of) bits |= flag.word[0];
          senders()[n] = static_cast<u8>(bits);
        });
    return team_.vote();
  }

  /// Bit r says that rank r has the token for this one.
  [[nodiscard]] JITCCL_DEVICE u32 senders_of(u32 token) const {
    return senders()[token - first_token_];
  }

  const Stretch packs;

 private:
  static JITCCL_DEVICE u8* senders() {
    JITCCL_SHARED u8 of_each_token[kMaxShareTokens];
    return of_each_token;
  }
  /// Neighbouring blocks may have a token in common, and each needs a flag of its own.
  [[nodiscard]] JITCCL_DEVICE u32 row_of_flag(u32 n) const {
    return first_token_ + n + team_.block();
  }

  Team<World>& team_;
  Mailbox<World, Exact>& mailbox_;
  u32 first_token_;
  u32 tokens_;
};

}  // namespace jitccl

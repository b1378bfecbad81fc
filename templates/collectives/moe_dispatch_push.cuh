#pragma once

#include "collectives/group_by_expert.cuh"
#include "collectives/pieces.cuh"
#include "collectives/token_routes.cuh"
#include "collectives/token_share.cuh"

namespace jitccl {

/// A token as packs: one for each of its routes, and then those of its payloads. A launch may leave
/// out either. A thread serves one pack for one peer.
template <int World>
class MailedDispatch {
 public:
  using Share = TokenShare<World, true>;

  /// It owns none of these, since an object that points into itself is kept in memory.
  JITCCL_DEVICE MailedDispatch(Team<World>& team, const DispatchArgs& args,
                               Mailbox<World, true>& mailbox, const Share& share)
      : team_(team), args_(args), routes_(team, args), mailbox_(mailbox), share_(share) {}

  JITCCL_DEVICE void run() {
    share_.announce([&](int peer, u32 token) { return routes_.is_needed_by(peer, token); });
    each([&](Place to) { return outgoing(to); },
         [&](Place to, Pack pack) {
           to.peer == team_.rank() ? keep(to, pack) : mailbox_.send(to.peer, to.row, pack);
         });
    team_.handshake();
    if (!share_.await_senders()) return;
    each([&](Place from) { return incoming(from); },
         [&](Place from, Pack pack) { keep(from, pack); });
  }

 private:
  struct Place {
    int peer;
    u32 row;  ///< In the mailbox.
    u32 token;
    u32 column;
  };
  struct Letter {
    Pack pack;
    bool exists;
  };

  /// Calls `put(place, pack)` wherever `get(place)` has one.
  template <class Get, class Put>
  JITCCL_DEVICE void each(Get get, Put put) {
    const auto place = [&](u32 n) {
      const Cell cell = Stripes<World>::owner_of(n);
      const u32 index = share_.packs.first + cell.row;
      const u32 token = index / args_.token_packs;
      return Place{cell.peer, args_.flag_rows + index, token, index - token * args_.token_packs};
    };
    team_.each_of_first(
        thread_count(), World * ceil_div(share_.packs.count, kRowGroup) * kRowGroup,
        [&](u32 n) { return place(n).token < args_.capacity ? get(place(n)) : Letter{}; },
        [&](u32 n, const Letter& letter) {
          if (letter.exists) put(place(n), letter.pack);
        });
  }

  [[nodiscard]] JITCCL_DEVICE u32 route_packs() const {
    return args_.sends_routing ? args_.top_k : 0;
  }

  struct Part {
    Payload payload;
    u32 column;
  };
  [[nodiscard]] JITCCL_DEVICE Part part_of(Place at) const {
    const u32 column = at.column - route_packs();
    const u32 first_packs = ceil_div(args_.payloads[0].row_bytes, kPackBytes);
    const Part tokens{args_.payloads[0], column};
    const Part scales{args_.payloads[1], column - first_packs};
    if (column < first_packs) return tokens;
    return scales;
  }

  /// All ranks get the routes, to learn which slots are empty.
  [[nodiscard]] JITCCL_DEVICE Letter outgoing(Place to) const {
    if (to.column < route_packs()) {
      return {routes_.sent(to.token * args_.top_k + to.column).packed(), true};
    }
    if (to.token >= args_.tokens) return {};
    const Part part = part_of(to);
    return {row_of<u8>(part.payload.input, to.token, part.payload.row_bytes).get(part.column),
            routes_.is_needed_by(to.peer, to.token)};
  }

  [[nodiscard]] JITCCL_DEVICE Letter incoming(Place from) {
    const bool is_sent =
        from.column < route_packs() || (share_.senders_of(from.token) >> from.peer & 1) != 0;
    if (!is_sent || from.peer == team_.rank()) return {};
    return {mailbox_.receive(from.peer, from.row), true};
  }

  JITCCL_DEVICE void keep(Place from, Pack pack) const {
    const u32 slot = from.peer * args_.capacity + from.token;
    if (from.column < route_packs()) {
      return routes_.keep(slot * args_.top_k + from.column, Route::of(pack));
    }
    const Part part = part_of(from);
    routes_.each_row(slot, part.payload, [&](const Span<u8>& to) { to.put(part.column, pack); });
  }

  Team<World>& team_;
  const DispatchArgs& args_;
  TokenRoutes<World> routes_;
  Mailbox<World, true>& mailbox_;
  const Share& share_;
};

/// Each rank mails its tokens to the ranks that need them: one trip, no barrier.
template <int World>
JITCCL_DEVICE void moe_dispatch_push(const DispatchArgs& args) {
  Team<World> team(args.team, args.poison);
  Mailbox<World, true> mailbox(team, args.mailbox);
  const TokenShare<World, true> share(team, mailbox, args);
  MailedDispatch<World>(team, args, mailbox, share).run();
  group_if_asked(team, args);
}

}  // namespace jitccl

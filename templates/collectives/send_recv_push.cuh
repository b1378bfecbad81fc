#pragma once

#include "collectives/broadcast_push.cuh"

namespace jitccl {

/// Some blocks send and the others receive, each as one half of a broadcast between two ranks.
JITCCL_DEVICE void send_recv_push(const LinkArgs& args) {
  broadcast_push<2, /*IsLink=*/true>(block_index() < args.send.team.blocks ? args.send
                                                                           : args.receive);
}

}  // namespace jitccl

#pragma once

// The descriptions of the collectives, which dispatch/operations/ defines.

#include <array>

#include "runtime/base/dtypes.hpp"
#include "runtime/dispatch/operation.hpp"

namespace jitccl {

inline constexpr std::array kReductions{ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min};

extern const Operation kAllReduce;
extern const Operation kAllGather;
extern const Operation kReduceScatter;
extern const Operation kAllToAll;
extern const Operation kBroadcast;
extern const Operation kSendRecv;
extern const Operation kBarrier;
extern const Operation kAllReduceRmsNorm;

}  // namespace jitccl

#pragma once

// The descriptions of all operations. dispatch/operations/ defines those of the collectives.

#include <array>

#include "runtime/base/dtypes.hpp"
#include "runtime/dispatch/gemm/operations.hpp"

namespace jitccl {

inline constexpr std::array kReductions{ReduceOp::sum,    ReduceOp::avg,     ReduceOp::max,
                                        ReduceOp::min,    ReduceOp::product, ReduceOp::bit_and,
                                        ReduceOp::bit_or, ReduceOp::bit_xor, ReduceOp::premul_sum};
/// `jitccl warm` covers these without being asked.
inline constexpr auto kUsualReductions = std::span(kReductions).first<4>();

extern const Operation kAllReduce;
extern const Operation kAllGather;
extern const Operation kReduceScatter;
extern const Operation kAllToAll;
extern const Operation kBroadcast;
extern const Operation kSendRecv;
extern const Operation kBarrier;
extern const Operation kAllReduceRmsNorm;
extern const Operation kUsersKernel;
extern const Operation kMoeDispatch;
extern const Operation kMoeCombine;
extern const Operation kMoeAllReduceRmsNorm;

inline constexpr auto kOperations = std::to_array<const Operation*>(
    {&kAllReduce, &kAllGather, &kReduceScatter, &kAllToAll, &kBroadcast, &kSendRecv, &kBarrier,
     &kAllReduceRmsNorm, &kGemm, &kAllGatherGemm, &kGemmReduceScatter, &kGemmAllToAll,
     &kGemmAllReduce, &kMoeDispatch, &kMoeCombine, &kMoeAllReduceRmsNorm});

}  // namespace jitccl

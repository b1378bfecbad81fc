#pragma once

// Each operation's description, and the function that enqueues it.

#include <array>
#include <jitccl/communicator.hpp>

#include "runtime/ops/operation.hpp"
#include "templates/abi.cuh"

namespace jitccl {

struct Kernel;

inline constexpr std::array kAllDTypes{DType::f32,     DType::f16,     DType::bf16, DType::i32,
                                       DType::f8_e4m3, DType::f8_e5m2, DType::i8,   DType::u8,
                                       DType::i16,     DType::i64,     DType::f64};
inline constexpr std::span kReducibleDTypes = std::span(kAllDTypes).first<4>();
inline constexpr std::span kFloatDTypes = std::span(kAllDTypes).first<3>();
inline constexpr std::array kReductions{ReduceOp::sum, ReduceOp::avg, ReduceOp::max, ReduceOp::min};

extern const Operation kAllReduce;
extern const Operation kAllGather;
extern const Operation kReduceScatter;
extern const Operation kAllToAll;
extern const Operation kBroadcast;
extern const Operation kSendRecv;
extern const Operation kBarrier;
extern const Operation kAllReduceRmsNorm;

void enqueue_all_reduce(Engine& engine, const void* input, void* output, std::size_t count,
                        DType dtype, const ReduceOptions& options, Stream stream);
/// All-gather or all-to-all.
void enqueue_exchange(Engine& engine, const Operation& op, const void* input, void* output,
                      const Shape& shape, DType dtype, const MoveOptions& options, Stream stream);
void enqueue_reduce_scatter(Engine& engine, const void* input, void* output, const Shape& shape,
                            DType dtype, const ReduceOptions& options, Stream stream);
void enqueue_broadcast(Engine& engine, const void* input, void* output, std::size_t count,
                       DType dtype, int root, const MoveOptions& options, Stream stream);
/// As for a collective, even a call that is refused counts.
void count_on_links(Engine& engine, int to, int from);
void check_link_buffers(const void* input, int to, const void* output, int from, std::size_t bytes,
                        DType dtype);
void enqueue_send_recv(Engine& engine, const void* input, int to, void* output, int from,
                       std::size_t count, DType dtype, const MoveOptions& options, Stream stream);
/// Ranks whose `mark`s differ fail with a mismatch. After a failure it poisons `output`.
void enqueue_barrier(Engine& engine, Stream stream, std::uint64_t mark = 0,
                     const Poison& output = {});
/// Collective at its first use.
const Kernel& barrier_kernel(Engine& engine);
void check_norm_tensors(const void* input, void* output, std::size_t tokens, std::size_t hidden,
                        DType dtype, const RmsNorm& norm);
/// Throws for a shape that is too large.
std::array<Poison, 4> norm_outputs(jit::Family family, void* output, std::size_t tokens,
                                   std::size_t hidden, DType dtype, const RmsNorm& norm);
void enqueue_all_reduce_rmsnorm(Engine& engine, const void* input, void* output, std::size_t tokens,
                                std::size_t hidden, DType dtype, const RmsNorm& norm,
                                Stream stream);

}  // namespace jitccl

#pragma once

// A call as a value. The C++, C and Python interfaces fill one in and submit it.

#include <variant>

#include "runtime/dispatch/arguments.hpp"
#include "runtime/dispatch/registry.hpp"
#include "runtime/engine/engine.hpp"
#include "templates/custom_abi.cuh"

namespace jitccl {

struct Implementation;

// What only some operations take.
struct Root {
  int rank;
};
struct Link {
  int to = kNoRank;
  int from = kNoRank;
};
struct Messages {
  std::span<const Send> sends;
  std::span<const Receive> receives;
};
/// How the input and the output are divided among the ranks, where they are.
struct Parts {
  Counts inputs{};
  Counts outputs{};
};
template <class Routing>
struct Routed {
  MoeShape shape;
  const Routing& routing;
};
struct MoeNorm {
  const RmsNorm& norm;
  const ExpertSum& experts;
  int top_k;
};
struct GemmArguments {
  const GemmOperation* op;
  const void* weight;
  GemmShape shape;
  const GemmOptions& options;
};
struct KernelArguments {
  const CustomKernel& kernel;
  LaunchOptions options;
};
struct OverlapArguments {
  const ChunkWork* work;  ///< It is called before the call returns.
  OverlapOptions options{};
  GemmShape shape{};
};

inline const ReduceOptions kUsualOptions;

/// It refers to the caller's options, as they have room for all of an epilogue's arguments.
struct Call {
  const Implementation& how;
  const void* input = nullptr;
  void* output = nullptr;
  Shape shape = 0;  ///< This is the input's shape.
  DType dtype = DType::u8;
  Stream stream = nullptr;
  const ReduceOptions& options = kUsualOptions;
  std::variant<std::monostate, Root, Link, Messages, Parts, RmsNorm, GemmArguments, KernelArguments,
               OverlapArguments, Routed<MoeDispatch>, Routed<MoeCombine>, MoeNorm>
      more{};
  int max_blocks = kMaxBlocks;  ///< It is lower for a collective that runs beside other work.

  /// For an operation that takes a count in place of a shape.
  [[nodiscard]] std::size_t count() const { return shape.extents().front(); }
};

/// The outputs of a call. Those that it does not have are empty.
using Outputs = std::array<Poison, kMaxSlots>;

/// Collective: loads the kernels that a collective can need.
void prepare_collective(Engine& engine, Op op, DType dtype, const ReduceOptions& options);
void prepare_within_node(Engine& engine, Op op, DType dtype, const ReduceOptions& options);

/// How an operation runs. Each file of ops/ defines that of its own.
struct Implementation {
  enum Scope { own_rank, two_ranks, all_ranks };

  Scope scope;
  /// A fingerprint of what the ranks must agree on, beyond the sizes of their messages.
  u64 (*facts)(const Call& call);
  /// It throws for arguments that the call refuses, and which say nothing of the outputs' sizes.
  Outputs (*outputs)(const Engine& engine, const Call& call);
  // The next two check the call, plan it and enqueue it.
  void (*within_node)(Engine& engine, const Call& call);
  void (*across_nodes)(Engine& engine, const Call& call);
  void (*prepare)(Engine& engine, Op op, DType dtype,
                  const ReduceOptions& options) = prepare_collective;
  /// Completes a call of some elements, for `prepare` to time. It is null if that tunes nothing.
  /// `zeros` has as many elements again.
  Call (*trial)(const Call& call, const void* zeros) = nullptr;
};

namespace ops {

extern const Implementation kAllReduce;
extern const Implementation kAllGather;
extern const Implementation kReduceScatter;
extern const Implementation kAllToAll;
extern const Implementation kBroadcast;
extern const Implementation kSendRecv;
extern const Implementation kBarrier;
extern const Implementation kAllReduceRmsNorm;
extern const Implementation kPlainGemm;
extern const Implementation kGemmWithCollective;
extern const Implementation kUsersKernel;
extern const Implementation kMoeDispatch;
extern const Implementation kMoeCombine;
extern const Implementation kMoeAllReduceRmsNorm;
extern const Implementation kBatch;
extern const Implementation kAllGatherV;
extern const Implementation kReduceScatterV;
extern const Implementation kAllToAllV;
extern const Implementation kReduce;
extern const Implementation kGather;
extern const Implementation kScatter;
extern const Implementation kOverlapAllGather;
extern const Implementation kOverlapReduceScatter;
extern const Implementation kOverlapAllGatherGemm;
extern const Implementation kOverlapGemmReduceScatter;

/// By Op.
inline constexpr std::array kAll{&kAllReduce,
                                 &kAllGather,
                                 &kReduceScatter,
                                 &kAllToAll,
                                 &kBroadcast,
                                 &kSendRecv,
                                 &kBarrier,
                                 &kAllReduceRmsNorm,
                                 &kPlainGemm,
                                 &kGemmWithCollective,
                                 &kGemmWithCollective,
                                 &kGemmWithCollective,
                                 &kGemmWithCollective,
                                 &kUsersKernel,
                                 &kMoeDispatch,
                                 &kMoeCombine,
                                 &kMoeAllReduceRmsNorm};
static_assert(kAll.size() == kOperations.size() + 1);

}  // namespace ops

inline const Implementation& implementation_of(Op op) {
  return *ops::kAll.at(static_cast<std::size_t>(operation(op).id));
}

/// Counts a caller's call and enqueues it. If the communicator has failed, this throws, and poisons
/// the outputs as a kernel would have, for a caller that goes on regardless.
void submit(Engine& engine, const Call& call);
/// Counts a call that C or Python refuses before it can be submitted.
void count_refused_call(Communicator& comm, Op op, Link link = {});

// The next two are for a call that is a step of another.
inline void enqueue(Engine& engine, const Call& call) {
  (engine.multinode ? call.how.across_nodes : call.how.within_node)(engine, call);
}
inline void enqueue_within_node(Engine& engine, const Call& call) {
  call.how.within_node(engine, call);
}

/// Counts a send and a receive, as even one that is refused has to be.
void count_on_links(Engine& engine, Link link);

// The rest serve the implementations.
inline u64 no_facts(const Call& /*call*/) { return 0; }
inline Call as_it_is(const Call& call, const void* /*zeros*/) { return call; }
/// Plans a call of `kernel`, whose algorithm is left open. Tuning never makes a call compile.
Plan plan_call(const Engine& engine, Specialization kernel, Request request);
/// Collective: the buffers as the peers reach them, where they are registered or the call is being
/// captured. It is empty unless that holds for all that have any bytes, of which the first is one.
GraphBuffers::Shared reach(Engine& engine, const Operation& op, const Request& request,
                           Stream stream, const GraphBuffers::Buffers& buffers,
                           bool is_in_place = false);
/// For a shape that is joined or split.
u64 shape_facts(const Call& call);
inline u64 gemm_facts(GemmShape shape, DType dtype) {
  return fingerprint({shape.m, shape.n, shape.k, static_cast<u64>(dtype)});
}
template <std::size_t Count>
std::array<Extent, Count> extents_of(const std::array<NamedBuffer, Count>& all) {
  std::array<Extent, Count> extents;
  std::ranges::transform(all, extents.begin(),
                         [](const NamedBuffer& one) { return Extent{one.data, one.bytes}; });
  return extents;
}
inline Outputs one_output(const Engine& engine, const Call& call, std::size_t bytes) {
  return {poison_of(engine.topology.family, call.output, bytes, call.dtype)};
}

}  // namespace jitccl

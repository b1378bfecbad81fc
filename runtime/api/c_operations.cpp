// The operations of the C interface. Each converts its arguments, and makes the call of C++.

#include "runtime/api/c_support.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "runtime/ops/links.hpp"

namespace jitccl::c {
namespace {

/// The options of a call of `op`.
template <class Options>
Options read(const Options* options, Communicator& comm, Op op) {
  try {
    return c::read(options);
  } catch (const Error&) {
    count_refused_call(comm, op);
    throw;
  }
}

DType type(jitccl_dtype dtype) { return static_cast<DType>(dtype); }
ReduceOptions reducing(jitccl_reduce reduce, double factor = 1) {
  return {.reduce = static_cast<ReduceOp>(reduce),
          .factor = reduce == JITCCL_PREMUL_SUM ? factor : 1};
}
RmsNorm converted(const jitccl_rmsnorm& it) {
  return {it.weight,
          it.residual,
          it.residual_out,
          it.epsilon,
          it.one_plus_weight != 0,
          it.fp8_output,
          it.static_scale,
          it.token_scales,
          Algorithm::automatic,
          it.weight_is_f32 != 0,
          it.residual_is_f32 != 0,
          it.block_scales};
}
MoeShape converted(const jitccl_moe_shape& it) {
  return {it.tokens, it.capacity, it.hidden, it.top_k};
}
ExpertSum converted(const jitccl_expert_sum& it) { return {it.rows, it.weights, it.input_rows}; }
/// A null pointer becomes an empty list, which the call refuses.
Counts each_rank(const size_t* counts, const Communicator& comm) {
  return {counts, counts != nullptr ? static_cast<std::size_t>(comm.world_size()) : 0};
}

/// A null list stays empty.
template <class Message, class Given>
void convert(const Given* messages, size_t count, ShortList<Message>& list) {
  for (const auto& [data, elements, dtype, peer] : std::span(messages, messages ? count : 0)) {
    list.items.push_back({data, elements, type(dtype), peer});
  }
}

}  // namespace

extern "C" {

jitccl_status jitccl_prepare(jitccl_comm* comm, jitccl_op op, jitccl_dtype dtype,
                             jitccl_reduce reduce) {
  return with(comm, [&](Communicator& own) {
    own.prepare(static_cast<Op>(op), type(dtype), reducing(reduce));
  });
}

jitccl_status jitccl_all_reduce(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_reduce reduce, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.all_reduce(input, output, count, type(dtype), stream, reducing(reduce));
  });
}

jitccl_status jitccl_all_gather(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_stream stream) {
  return with(
      comm, [&](Communicator& own) { own.all_gather(input, output, count, type(dtype), stream); });
}

jitccl_status jitccl_reduce_scatter(jitccl_comm* comm, const void* input, void* output,
                                    size_t count, jitccl_dtype dtype, jitccl_reduce reduce,
                                    jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.reduce_scatter(input, output, count, type(dtype), stream, reducing(reduce));
  });
}

jitccl_status jitccl_all_to_all(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_stream stream) {
  return with(
      comm, [&](Communicator& own) { own.all_to_all(input, output, count, type(dtype), stream); });
}

jitccl_status jitccl_broadcast(jitccl_comm* comm, const void* input, void* output, size_t count,
                               jitccl_dtype dtype, int root, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.broadcast(input, output, count, type(dtype), root, stream);
  });
}

jitccl_status jitccl_send_recv(jitccl_comm* comm, const void* input, int to, void* output, int from,
                               size_t count, jitccl_dtype dtype, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    from == JITCCL_NO_RANK ? own.send(input, count, type(dtype), to, stream)
                           : own.send_recv(input, to, output, from, count, type(dtype), stream);
  });
}

jitccl_status jitccl_all_reduce_premul(jitccl_comm* comm, const void* input, void* output,
                                       size_t count, jitccl_dtype dtype, double factor,
                                       jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.all_reduce(input, output, count, type(dtype), stream, reducing(JITCCL_PREMUL_SUM, factor));
  });
}

jitccl_status jitccl_reduce_scatter_premul(jitccl_comm* comm, const void* input, void* output,
                                           size_t count, jitccl_dtype dtype, double factor,
                                           jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.reduce_scatter(input, output, count, type(dtype), stream,
                       reducing(JITCCL_PREMUL_SUM, factor));
  });
}

jitccl_status jitccl_all_gather_v(jitccl_comm* comm, const void* input, void* output,
                                  const size_t* counts, jitccl_dtype dtype, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.all_gather_v(input, output, each_rank(counts, own), type(dtype), stream);
  });
}

jitccl_status jitccl_reduce_scatter_v(jitccl_comm* comm, const void* input, void* output,
                                      const size_t* counts, jitccl_dtype dtype,
                                      jitccl_reduce reduce, double factor, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.reduce_scatter_v(input, output, each_rank(counts, own), type(dtype), stream,
                         reducing(reduce, factor));
  });
}

jitccl_status jitccl_all_to_all_v(jitccl_comm* comm, const void* input, const size_t* input_counts,
                                  void* output, const size_t* output_counts, jitccl_dtype dtype,
                                  jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.all_to_all_v(input, each_rank(input_counts, own), output, each_rank(output_counts, own),
                     type(dtype), stream);
  });
}

jitccl_status jitccl_reduce_to_root(jitccl_comm* comm, const void* input, void* output,
                                    size_t count, jitccl_dtype dtype, jitccl_reduce reduce,
                                    double factor, int root, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.reduce(input, output, count, type(dtype), root, stream, reducing(reduce, factor));
  });
}

jitccl_status jitccl_gather(jitccl_comm* comm, const void* input, void* output, size_t count,
                            jitccl_dtype dtype, int root, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.gather(input, output, count, type(dtype), root, stream);
  });
}

jitccl_status jitccl_scatter(jitccl_comm* comm, const void* input, void* output, size_t count,
                             jitccl_dtype dtype, int root, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.scatter(input, output, count, type(dtype), root, stream);
  });
}

jitccl_status jitccl_send_recv_batch(jitccl_comm* comm, const jitccl_send* sends, size_t send_count,
                                     const jitccl_receive* receives, size_t receive_count,
                                     jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    ShortList<Send> all_sends;
    ShortList<Receive> all_receives;
    convert(sends, send_count, all_sends);
    convert(receives, receive_count, all_receives);
    if (all_sends.items.size() != send_count || all_receives.items.size() != receive_count) {
      // The list that is there still counts.
      for (const Send& it : all_sends.items) count_refused_call(own, Op::send_recv, {.to = it.to});
      for (const Receive& it : all_receives.items) {
        count_refused_call(own, Op::send_recv, {.from = it.from});
      }
      refuse("send_recv_batch", "a list of messages is null");
    }
    own.send_recv_batch(all_sends.items, all_receives.items, stream);
  });
}

jitccl_status jitccl_barrier(jitccl_comm* comm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.barrier(stream); });
}

jitccl_status jitccl_all_reduce_rmsnorm(jitccl_comm* comm, const void* input, void* output,
                                        size_t tokens, size_t hidden, jitccl_dtype dtype,
                                        const jitccl_rmsnorm* norm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.all_reduce_rmsnorm(input, output, tokens, hidden, type(dtype), stream,
                           converted(read(norm, own, Op::all_reduce_rmsnorm)));
  });
}

jitccl_status jitccl_moe_dispatch(jitccl_comm* comm, const void* input, void* output,
                                  jitccl_moe_shape shape, jitccl_dtype dtype,
                                  const jitccl_dispatch_options* routing, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    const jitccl_dispatch_options it = read(routing, own, Op::moe_dispatch);
    own.moe_dispatch(
        input, output, converted(shape), type(dtype), stream,
        {it.experts, it.ids, it.ids_are_i64 != 0, it.received_ids, it.weights, it.received_weights,
         it.scale_bytes, it.scales, it.received_scales, it.rows, it.expert_counts, it.grouped,
         it.grouped_scales, it.grouped_rows, std::max<std::size_t>(it.alignment, 1)});
  });
}

jitccl_status jitccl_moe_combine(jitccl_comm* comm, const void* input, void* output,
                                 jitccl_moe_shape shape, jitccl_dtype dtype,
                                 const int32_t* received_ids, const jitccl_expert_sum* grouped,
                                 jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    own.moe_combine(input, output, converted(shape), type(dtype), stream,
                    {received_ids, converted(read(grouped, own, Op::moe_combine))});
  });
}

jitccl_status jitccl_moe_all_reduce_rmsnorm(jitccl_comm* comm, const void* input, void* output,
                                            jitccl_moe_shape shape, jitccl_dtype dtype,
                                            const jitccl_expert_sum* experts,
                                            const jitccl_rmsnorm* norm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    const ExpertSum sum = converted(read(experts, own, Op::moe_all_reduce_rmsnorm));
    own.moe_all_reduce_rmsnorm(input, output, converted(shape), type(dtype), stream, sum,
                               converted(read(norm, own, Op::moe_all_reduce_rmsnorm)));
  });
}

jitccl_status jitccl_gemm(jitccl_comm* comm, jitccl_op op, const void* input, const void* weight,
                          void* output, size_t m, size_t n, size_t k, jitccl_dtype dtype,
                          const jitccl_gemm_options* options, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    const Op id = gemm::of(static_cast<Op>(op)).id;
    const jitccl_gemm_options it = read(options, own, id);
    GemmOptions chosen{.layout = it.weight_is_kn != 0 ? WeightLayout::kn : WeightLayout::nk,
                       .bias = it.bias,
                       .activation = static_cast<Activation>(it.activation),
                       .input_scale = {it.input_scale, it.input_scale_is_vector != 0,
                                       it.input_scale_is_blockwise != 0},
                       .weight_scale = {it.weight_scale, it.weight_scale_is_vector != 0,
                                        it.weight_scale_is_blockwise != 0},
                       .gathered = it.gathered,
                       .gated = it.gated != 0,
                       .gathered_scale = it.gathered_scale,
                       .shard_rows = it.shard_rows};
    if (it.output_dtype != nullptr) chosen.output_dtype = type(*it.output_dtype);
    gemm::submit(own, id, input, weight, output, {m, n, k}, type(dtype), stream, chosen);
  });
}

}  // extern "C"
}  // namespace jitccl::c

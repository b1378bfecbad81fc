#include <fmt/core.h>
#include <jitccl/jitccl.h>

#include <jitccl/jitccl.hpp>

#include "runtime/api/connect.hpp"
#include "runtime/base/names.hpp"
#include "runtime/engine/engine.hpp"
#include "runtime/ops/gemm/enqueue.hpp"

// NOLINTBEGIN(readability-identifier-naming): the header names them.
struct jitccl_comm : jitccl::Communicator {};
struct jitccl_buffer : jitccl::Buffer {};
// NOLINTEND(readability-identifier-naming)

namespace {

using jitccl::Communicator;
using jitccl::DType;
using jitccl::Error;
using jitccl::ErrorCode;
using jitccl::ReduceOp;

// Both sides list their values in one order.
static_assert(JITCCL_ABORTED == static_cast<int>(ErrorCode::aborted));
static_assert(JITCCL_F64 == static_cast<int>(DType::f64));
static_assert(JITCCL_MIN == static_cast<int>(ReduceOp::min));
static_assert(JITCCL_GEMM_ALL_REDUCE == static_cast<int>(jitccl::Op::gemm_all_reduce));
static_assert(JITCCL_SILU == static_cast<int>(jitccl::Activation::silu));

thread_local std::string last_error;
thread_local int last_rank = -1;

template <class Work>
jitccl_status guarded(Work work) noexcept {
  const auto note = [](ErrorCode code, const char* text, int rank) {
    last_error = text;
    last_rank = rank;
    return static_cast<jitccl_status>(code);
  };
  try {
    work();
    return JITCCL_OK;
  } catch (const Error& error) {
    return note(error.code(), error.what(), error.rank());
  } catch (const std::exception& error) {
    return note(ErrorCode::system, error.what(), -1);
  }
}

template <class T>
T& given(T* pointer, std::string_view what) {
  if (pointer != nullptr) return *pointer;
  throw Error(ErrorCode::invalid_argument, fmt::format("the {} is a null pointer", what));
}

template <class Work>
jitccl_status with(jitccl_comm* comm, Work work) noexcept {
  return guarded([&] { work(given(comm, "communicator")); });
}

/// Null stands for all zeros.
template <class Options>
Options read(const Options* options) {
  if (options == nullptr) return {};
  if (options->size == sizeof(Options)) return *options;
  throw Error(
      ErrorCode::invalid_argument,
      fmt::format(
          "the options give their size as {}, but this release takes {}. Set it with sizeof",
          options->size, sizeof(Options)));
}

/// The options of a call of `op`.
template <class Options>
Options read(const Options* options, Communicator& comm, jitccl::Op op) {
  try {
    return read(options);
  } catch (const Error&) {
    jitccl::count_refused_call(comm, op);
    throw;
  }
}

template <class Make>
jitccl_status create(const jitccl_options* given_options, jitccl_comm** comm, Make make) {
  return guarded([&] {
    jitccl::Wishes wishes;
    jitccl::Options& options = wishes.options;
    try {
      given(comm, "place for the communicator") = nullptr;
      const jitccl_options theirs = read(given_options);
      if (theirs.device != nullptr) options.device = theirs.device;
      if (theirs.device_index != nullptr) options.device_index = *theirs.device_index;
      if (theirs.transport != nullptr)
        options.transport = jitccl::parse_transport(theirs.transport);
      if (theirs.workspace_bytes != 0) options.workspace_bytes = theirs.workspace_bytes;
      if (theirs.timeout_ms != 0) options.timeout = std::chrono::milliseconds(theirs.timeout_ms);
    } catch (const Error& error) {
      wishes.refusal = error;
    }
    Communicator made = make(wishes);
    given(comm, "place for the communicator") = new jitccl_comm{std::move(made)};
  });
}

template <class Make>
jitccl_status keep(jitccl_comm* comm, jitccl_buffer** buffer, Make make) {
  return with(comm, [&](Communicator& own) {
    given(buffer, "place for the buffer") = nullptr;
    *buffer = new jitccl_buffer{make(own)};
  });
}

DType type(jitccl_dtype dtype) { return static_cast<DType>(dtype); }
jitccl::ReduceOptions reducing(jitccl_reduce reduce) {
  return {.reduce = static_cast<ReduceOp>(reduce)};
}

}  // namespace

const char* jitccl_version() { return JITCCL_VERSION; }
const char* jitccl_last_error() { return last_error.c_str(); }
int jitccl_last_error_rank() { return last_rank; }

jitccl_status jitccl_from_env(const jitccl_options* options, jitccl_comm** comm) {
  return create(options, comm, jitccl::connect_from_env);
}

jitccl_status jitccl_from_all_gather(int rank, int world_size,
                                     jitccl_all_gather_callback all_gather, void* context,
                                     const jitccl_options* options, jitccl_comm** comm) {
  const auto gather = [&](const void* mine, void* all, std::size_t bytes) {
    const int status = given(all_gather, "all-gather callback")(context, mine, all, bytes);
    if (status == 0) return;
    throw Error(ErrorCode::system, fmt::format("the all-gather callback returned {}", status));
  };
  return create(options, comm, [&](const jitccl::Wishes& own) {
    return jitccl::connect_from_all_gather(rank, world_size, gather, own);
  });
}

jitccl_status jitccl_join(const char* group, int rank, int world_size,
                          const jitccl_options* options, jitccl_comm** comm) {
  return create(options, comm, [&](const jitccl::Wishes& own) {
    return jitccl::connect_to_group(&given(group, "group"), rank, world_size, own);
  });
}

void jitccl_destroy(jitccl_comm* comm) { delete comm; }
int jitccl_rank(const jitccl_comm* comm) { return comm != nullptr ? comm->rank() : -1; }
int jitccl_world_size(const jitccl_comm* comm) { return comm != nullptr ? comm->world_size() : -1; }

jitccl_status jitccl_allocate(jitccl_comm* comm, size_t bytes, jitccl_buffer** buffer) {
  return keep(comm, buffer, [&](Communicator& own) { return own.allocate(bytes); });
}

jitccl_status jitccl_register_buffer(jitccl_comm* comm, void* data, size_t bytes,
                                     jitccl_buffer** buffer) {
  return keep(comm, buffer, [&](Communicator& own) { return own.register_buffer(data, bytes); });
}

void* jitccl_buffer_data(const jitccl_buffer* buffer) {
  return buffer != nullptr ? buffer->data() : nullptr;
}
void jitccl_buffer_drop(jitccl_buffer* buffer) { delete buffer; }
jitccl_status jitccl_reclaim(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::reclaim));
}

jitccl_status jitccl_prepare(jitccl_comm* comm, jitccl_op op, jitccl_dtype dtype,
                             jitccl_reduce reduce) {
  return with(comm, [&](Communicator& own) {
    own.prepare(static_cast<jitccl::Op>(op), type(dtype), reducing(reduce));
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

jitccl_status jitccl_barrier(jitccl_comm* comm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.barrier(stream); });
}

jitccl_status jitccl_all_reduce_rmsnorm(jitccl_comm* comm, const void* input, void* output,
                                        size_t tokens, size_t hidden, jitccl_dtype dtype,
                                        const jitccl_rmsnorm* norm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    const jitccl_rmsnorm it = read(norm, own, jitccl::Op::all_reduce_rmsnorm);
    own.all_reduce_rmsnorm(
        input, output, tokens, hidden, type(dtype), stream,
        {it.weight, it.residual, it.residual_out, it.epsilon, it.one_plus_weight != 0,
         it.fp8_output, it.static_scale, it.token_scales});
  });
}

jitccl_status jitccl_gemm(jitccl_comm* comm, jitccl_op op, const void* input, const void* weight,
                          void* output, size_t m, size_t n, size_t k, jitccl_dtype dtype,
                          const jitccl_gemm_options* options, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) {
    const auto method = jitccl::gemm::method_of(static_cast<jitccl::Op>(op));
    const jitccl_gemm_options it = read(options, own, static_cast<jitccl::Op>(op));
    jitccl::GemmOptions chosen{
        .layout = it.weight_is_kn != 0 ? jitccl::WeightLayout::kn : jitccl::WeightLayout::nk,
        .bias = it.bias,
        .activation = static_cast<jitccl::Activation>(it.activation),
        .input_scale = {it.input_scale, it.input_scale_is_vector != 0},
        .weight_scale = {it.weight_scale, it.weight_scale_is_vector != 0},
        .gathered = it.gathered};
    if (it.output_dtype != nullptr) chosen.output_dtype = type(*it.output_dtype);
    (own.*method)(input, weight, output, {m, n, k}, type(dtype), stream, chosen);
  });
}

jitccl_status jitccl_copy(jitccl_comm* comm, void* to, const void* from, size_t bytes,
                          jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.copy(to, from, bytes, stream); });
}

jitccl_status jitccl_synchronize(jitccl_comm* comm, jitccl_stream stream) {
  return with(comm, [&](Communicator& own) { own.synchronize(stream); });
}

jitccl_status jitccl_abort(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::abort));
}

jitccl_status jitccl_check(jitccl_comm* comm) {
  return with(comm, std::mem_fn(&Communicator::check));
}

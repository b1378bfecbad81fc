#ifndef JITCCL_JITCCL_H
#define JITCCL_JITCCL_H

/* The C interface. Each function does what its namesake in communicator.hpp does.
 *
 * Those that can fail return a status. A null pointer to options stands for the defaults, as does a
 * field that is zero. Options start with their own size, so that later releases can add fields:
 *
 *   jitccl_options options = {sizeof options};
 */

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct jitccl_comm jitccl_comm;
typedef struct jitccl_buffer jitccl_buffer;
/* A cudaStream_t or hipStream_t. Null is the default stream. */
typedef void* jitccl_stream;

typedef enum jitccl_status {
  JITCCL_OK,
  JITCCL_INVALID_ARGUMENT,
  JITCCL_UNSUPPORTED,
  JITCCL_NOT_FOUND,
  JITCCL_COMPILE_FAILED,
  JITCCL_CACHE_MISS,
  JITCCL_DEVICE,
  JITCCL_SYSTEM,
  JITCCL_TIMEOUT,
  JITCCL_MISMATCH,
  JITCCL_PEER_FAILED,
  JITCCL_ABORTED
} jitccl_status;

typedef enum jitccl_dtype {
  JITCCL_F32,
  JITCCL_F16,
  JITCCL_BF16,
  JITCCL_I32,
  JITCCL_F8_E4M3,
  JITCCL_F8_E5M2,
  JITCCL_I8,
  JITCCL_U8,
  JITCCL_I16,
  JITCCL_I64,
  JITCCL_F64,
  JITCCL_U16,
  JITCCL_U32,
  JITCCL_U64,
  JITCCL_BOOLEAN
} jitccl_dtype;

typedef enum jitccl_reduce {
  JITCCL_SUM,
  JITCCL_AVG,
  JITCCL_MAX,
  JITCCL_MIN,
  JITCCL_PRODUCT,
  JITCCL_BIT_AND,
  JITCCL_BIT_OR,
  JITCCL_BIT_XOR,
  JITCCL_PREMUL_SUM /* Its factor is 1 in a function that takes none. */
} jitccl_reduce;

typedef enum jitccl_op {
  JITCCL_ALL_REDUCE,
  JITCCL_ALL_GATHER,
  JITCCL_REDUCE_SCATTER,
  JITCCL_ALL_TO_ALL,
  JITCCL_BROADCAST,
  JITCCL_SEND_RECV,
  JITCCL_BARRIER,
  JITCCL_ALL_REDUCE_RMSNORM,
  JITCCL_GEMM,
  JITCCL_ALL_GATHER_GEMM,
  JITCCL_GEMM_REDUCE_SCATTER,
  JITCCL_GEMM_ALL_TO_ALL,
  JITCCL_GEMM_ALL_REDUCE,
  JITCCL_MOE_DISPATCH = JITCCL_GEMM_ALL_REDUCE + 2,
  JITCCL_MOE_COMBINE,
  JITCCL_MOE_ALL_REDUCE_RMSNORM
} jitccl_op;

typedef enum jitccl_activation {
  JITCCL_NO_ACTIVATION,
  JITCCL_GELU,
  JITCCL_GELU_TANH,
  JITCCL_SILU
} jitccl_activation;

#define JITCCL_NO_RANK (-1)
#define JITCCL_NO_COLOR (-1)

typedef struct jitccl_send {
  const void* input;
  size_t count;
  jitccl_dtype dtype;
  int to;
} jitccl_send;

typedef struct jitccl_receive {
  void* output;
  size_t count;
  jitccl_dtype dtype;
  int from;
} jitccl_receive;

typedef struct jitccl_options {
  size_t size;
  const char* device;
  const int* device_index;
  const char* transport; /* "auto", "ipc", "vmm" or "nvshmem" */
  size_t workspace_bytes;
  size_t timeout_ms;
} jitccl_options;

typedef struct jitccl_rmsnorm {
  size_t size;
  const void* weight;
  const void* residual;
  void* residual_out;
  float epsilon; /* Zero is zero here. */
  int one_plus_weight;
  void* fp8_output;
  const float* static_scale;
  float* token_scales;
  int weight_is_f32;
  int residual_is_f32;
  float* block_scales;
} jitccl_rmsnorm;

typedef struct jitccl_gemm_options {
  size_t size;
  int weight_is_kn;
  jitccl_activation activation;
  const void* bias;
  void* gathered;
  /* For fp8. */
  const float* input_scale;
  const float* weight_scale;
  int input_scale_is_vector;
  int weight_scale_is_vector;
  const jitccl_dtype* output_dtype;
  int input_scale_is_blockwise;
  int weight_scale_is_blockwise;
  float* gathered_scale;
  int gated;
  size_t shard_rows;
} jitccl_gemm_options;

typedef struct jitccl_moe_shape {
  size_t tokens;
  size_t capacity;
  size_t hidden;
  int top_k;
} jitccl_moe_shape;

typedef struct jitccl_dispatch_options {
  size_t size;
  int experts;
  int ids_are_i64;
  const void* ids;
  int32_t* received_ids;
  const float* weights;
  float* received_weights;
  size_t scale_bytes;
  const void* scales;
  void* received_scales;
  int32_t* rows;
  int32_t* expert_counts;
  void* grouped;
  void* grouped_scales;
  size_t grouped_rows;
  size_t alignment;
} jitccl_dispatch_options;

typedef struct jitccl_expert_sum {
  size_t size;
  const int32_t* rows;
  const float* weights;
  size_t input_rows;
} jitccl_expert_sum;

/* Gathers `bytes` from every rank into `all`, in rank order. Returns 0 on success. */
typedef int (*jitccl_all_gather_callback)(void* context, const void* mine, void* all, size_t bytes);

const char* jitccl_version(void);
/* The text of this thread's latest failure, and the rank that it is about or -1. */
const char* jitccl_last_error(void);
int jitccl_last_error_rank(void);

jitccl_status jitccl_from_env(const jitccl_options* options, jitccl_comm** comm);
jitccl_status jitccl_from_all_gather(int rank, int world_size,
                                     jitccl_all_gather_callback all_gather, void* context,
                                     const jitccl_options* options, jitccl_comm** comm);
jitccl_status jitccl_join(const char* group, int rank, int world_size,
                          const jitccl_options* options, jitccl_comm** comm);
/* With JITCCL_NO_COLOR, `*part` becomes null. */
jitccl_status jitccl_split(jitccl_comm* comm, int color, int key, jitccl_comm** part);
void jitccl_destroy(jitccl_comm* comm);
/* Both are -1 for null. */
int jitccl_rank(const jitccl_comm* comm);
int jitccl_world_size(const jitccl_comm* comm);

jitccl_status jitccl_allocate(jitccl_comm* comm, size_t bytes, jitccl_buffer** buffer);
jitccl_status jitccl_register_buffer(jitccl_comm* comm, void* data, size_t bytes,
                                     jitccl_buffer** buffer);
void* jitccl_buffer_data(const jitccl_buffer* buffer);
void jitccl_buffer_drop(jitccl_buffer* buffer);
jitccl_status jitccl_reclaim(jitccl_comm* comm);
jitccl_status jitccl_suspend(jitccl_comm* comm);
jitccl_status jitccl_resume(jitccl_comm* comm);

jitccl_status jitccl_prepare(jitccl_comm* comm, jitccl_op op, jitccl_dtype dtype,
                             jitccl_reduce reduce);

/* `count` is the input's. Parts are joined and split along the outermost dimension. */
jitccl_status jitccl_all_reduce(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_reduce reduce, jitccl_stream stream);
jitccl_status jitccl_all_gather(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_stream stream);
jitccl_status jitccl_reduce_scatter(jitccl_comm* comm, const void* input, void* output,
                                    size_t count, jitccl_dtype dtype, jitccl_reduce reduce,
                                    jitccl_stream stream);
jitccl_status jitccl_all_to_all(jitccl_comm* comm, const void* input, void* output, size_t count,
                                jitccl_dtype dtype, jitccl_stream stream);
jitccl_status jitccl_broadcast(jitccl_comm* comm, const void* input, void* output, size_t count,
                               jitccl_dtype dtype, int root, jitccl_stream stream);
/* With JITCCL_NO_RANK for one side, it only sends or only receives. */
jitccl_status jitccl_send_recv(jitccl_comm* comm, const void* input, int to, void* output, int from,
                               size_t count, jitccl_dtype dtype, jitccl_stream stream);
jitccl_status jitccl_all_reduce_premul(jitccl_comm* comm, const void* input, void* output,
                                       size_t count, jitccl_dtype dtype, double factor,
                                       jitccl_stream stream);
jitccl_status jitccl_reduce_scatter_premul(jitccl_comm* comm, const void* input, void* output,
                                           size_t count, jitccl_dtype dtype, double factor,
                                           jitccl_stream stream);
/* Each list of counts has one for each rank. Only JITCCL_PREMUL_SUM reads a `factor`. */
jitccl_status jitccl_all_gather_v(jitccl_comm* comm, const void* input, void* output,
                                  const size_t* counts, jitccl_dtype dtype, jitccl_stream stream);
jitccl_status jitccl_reduce_scatter_v(jitccl_comm* comm, const void* input, void* output,
                                      const size_t* counts, jitccl_dtype dtype,
                                      jitccl_reduce reduce, double factor, jitccl_stream stream);
jitccl_status jitccl_all_to_all_v(jitccl_comm* comm, const void* input, const size_t* input_counts,
                                  void* output, const size_t* output_counts, jitccl_dtype dtype,
                                  jitccl_stream stream);
/* This is `reduce` in C++. */
jitccl_status jitccl_reduce_to_root(jitccl_comm* comm, const void* input, void* output,
                                    size_t count, jitccl_dtype dtype, jitccl_reduce reduce,
                                    double factor, int root, jitccl_stream stream);
jitccl_status jitccl_gather(jitccl_comm* comm, const void* input, void* output, size_t count,
                            jitccl_dtype dtype, int root, jitccl_stream stream);
jitccl_status jitccl_scatter(jitccl_comm* comm, const void* input, void* output, size_t count,
                             jitccl_dtype dtype, int root, jitccl_stream stream);
jitccl_status jitccl_send_recv_batch(jitccl_comm* comm, const jitccl_send* sends, size_t send_count,
                                     const jitccl_receive* receives, size_t receive_count,
                                     jitccl_stream stream);
jitccl_status jitccl_barrier(jitccl_comm* comm, jitccl_stream stream);
jitccl_status jitccl_all_reduce_rmsnorm(jitccl_comm* comm, const void* input, void* output,
                                        size_t tokens, size_t hidden, jitccl_dtype dtype,
                                        const jitccl_rmsnorm* norm, jitccl_stream stream);
jitccl_status jitccl_moe_dispatch(jitccl_comm* comm, const void* input, void* output,
                                  jitccl_moe_shape shape, jitccl_dtype dtype,
                                  const jitccl_dispatch_options* routing, jitccl_stream stream);
/* One of `received_ids` and `grouped` is null. */
jitccl_status jitccl_moe_combine(jitccl_comm* comm, const void* input, void* output,
                                 jitccl_moe_shape shape, jitccl_dtype dtype,
                                 const int32_t* received_ids, const jitccl_expert_sum* grouped,
                                 jitccl_stream stream);
jitccl_status jitccl_moe_all_reduce_rmsnorm(jitccl_comm* comm, const void* input, void* output,
                                            jitccl_moe_shape shape, jitccl_dtype dtype,
                                            const jitccl_expert_sum* experts,
                                            const jitccl_rmsnorm* norm, jitccl_stream stream);
/* `op` is one from JITCCL_GEMM to JITCCL_GEMM_ALL_REDUCE. */
jitccl_status jitccl_gemm(jitccl_comm* comm, jitccl_op op, const void* input, const void* weight,
                          void* output, size_t m, size_t n, size_t k, jitccl_dtype dtype,
                          const jitccl_gemm_options* options, jitccl_stream stream);

jitccl_status jitccl_copy(jitccl_comm* comm, void* to, const void* from, size_t bytes,
                          jitccl_stream stream);
jitccl_status jitccl_synchronize(jitccl_comm* comm, jitccl_stream stream);
jitccl_status jitccl_check(jitccl_comm* comm);
jitccl_status jitccl_abort(jitccl_comm* comm);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif

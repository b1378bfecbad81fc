/* Two ranks as threads, through every operation of the C interface. */

#include <jitccl/jitccl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(holds)                                                                  \
  if (!(holds)) {                                                                       \
    fprintf(stderr, "line %d failed; last error: %s\n", __LINE__, jitccl_last_error()); \
    exit(1);                                                                            \
  }
#define MUST(call) REQUIRE((call) == JITCCL_OK)

static pthread_barrier_t meeting;
static const void* parts[2];

static int all_gather(void* rank, const void* mine, void* all, size_t bytes) {
  parts[*(int*)rank] = mine;
  pthread_barrier_wait(&meeting);
  memcpy(all, parts[0], bytes);
  memcpy((char*)all + bytes, parts[1], bytes);
  pthread_barrier_wait(&meeting);
  return 0;
}

static void expect(jitccl_comm* comm, const void* data, int32_t first, int32_t second) {
  int32_t got[2];
  MUST(jitccl_copy(comm, got, data, sizeof got, NULL));
  MUST(jitccl_synchronize(comm, NULL));
  REQUIRE(got[0] == first && got[1] == second);
}

static jitccl_status normalise(jitccl_comm* comm, char* data, int is_sized) {
  const jitccl_rmsnorm norm = {is_sized ? sizeof norm : 0, .weight = data};
  return jitccl_all_reduce_rmsnorm(comm, data, data + 128, 1, 8, JITCCL_BF16, &norm, NULL);
}

/* Each rank has one token of eight ones in bf16, for both ranks' experts. */
static void exchange_tokens(jitccl_comm* comm, char* ones, char* out) {
  const int32_t picks[2] = {1, 0};
  int32_t* const ids = (int32_t*)(out + 64);
  MUST(jitccl_copy(comm, ids, picks, sizeof picks, NULL));
  const jitccl_moe_shape shape = {.tokens = 1, .capacity = 1, .hidden = 8, .top_k = 2};
  const jitccl_dispatch_options routing = {sizeof routing, .experts = 2, .ids = ids,
                                           .received_ids = ids + 2};
  MUST(jitccl_moe_dispatch(comm, ones, out + 16, shape, JITCCL_BF16, &routing, NULL));
  MUST(jitccl_moe_combine(comm, out + 16, out, shape, JITCCL_BF16, ids + 2, NULL, NULL));
  expect(comm, out, 0x40004000, 0x40004000);
  const jitccl_rmsnorm norm = {sizeof norm, .weight = ones};
  MUST(jitccl_moe_all_reduce_rmsnorm(comm, ones, out, shape, JITCCL_BF16, NULL, &norm, NULL));
  expect(comm, out, 0x3F803F80, 0x3F803F80);
}

static jitccl_status multiply(jitccl_comm* comm, char* data, int is_sized) {
  const jitccl_gemm_options options = {is_sized ? sizeof options : 0};
  return jitccl_gemm(comm, JITCCL_GEMM_ALL_REDUCE, data, data, data + 128, 1, 8, 8, JITCCL_BF16,
                     &options, NULL);
}

static void refused_call_does_not_pair_with_the_next(int* rank, const jitccl_options* options,
                                                     jitccl_status call(jitccl_comm*, char*, int)) {
  jitccl_comm* comm;
  jitccl_buffer* buffer;
  MUST(jitccl_from_all_gather(*rank, 2, all_gather, rank, options, &comm));
  MUST(jitccl_allocate(comm, 256, &buffer));
  char* const data = jitccl_buffer_data(buffer);
  if (*rank == 0) REQUIRE(call(comm, data, 0) == JITCCL_INVALID_ARGUMENT);
  jitccl_status status = call(comm, data, 1);
  if (status == JITCCL_OK) status = jitccl_synchronize(comm, NULL);
  REQUIRE(status == JITCCL_MISMATCH && jitccl_last_error_rank() == 1 - *rank);
  jitccl_buffer_drop(buffer);
  jitccl_destroy(comm);
}

static void uneven_parts(jitccl_comm* comm, int rank, void* in, void* out) {
  const size_t uneven[2] = {0, 2};
  const size_t ones[2] = {1, 1};
  MUST(jitccl_all_gather_v(comm, in, out, uneven, JITCCL_I32, NULL));
  expect(comm, out, 11, 12);
  MUST(jitccl_reduce_scatter_v(comm, in, out, uneven, JITCCL_I32, JITCCL_SUM, 0, NULL));
  expect(comm, out, 11 + rank, 12 + 2 * rank);
  MUST(jitccl_all_to_all_v(comm, in, ones, out, ones, JITCCL_I32, NULL));
  expect(comm, out, 1 + rank, 11 + rank);
  MUST(jitccl_reduce_to_root(comm, in, out, 2, JITCCL_I32, JITCCL_SUM, 0, 1, NULL));
  expect(comm, out, rank == 1 ? 12 : 1, rank == 1 ? 14 : 11);
  MUST(jitccl_scatter(comm, in, out, 2, JITCCL_I32, 1, NULL));
  expect(comm, out, 11 + 2 * rank, 12 + 2 * rank);
  MUST(jitccl_gather(comm, in, out, 1, JITCCL_I32, 0, NULL));
  expect(comm, out, rank == 0 ? 1 : 13, rank == 0 ? 11 : 14);
  const jitccl_send send = {in, 2, JITCCL_I32, 1 - rank};
  const jitccl_receive receive = {out, 2, JITCCL_I32, 1 - rank};
  MUST(jitccl_send_recv_batch(comm, &send, 1, &receive, 1, NULL));
  expect(comm, out, 11 - 10 * rank, 12 - 10 * rank);
  /* As floats these integers are subnormal, so they multiply and add as themselves. */
  MUST(jitccl_all_reduce_premul(comm, in, out, 2, JITCCL_F32, 3, NULL));
  expect(comm, out, 36, 42);
  MUST(jitccl_reduce_scatter_premul(comm, in, out, 4, JITCCL_F32, 2, NULL));
  expect(comm, out, 24 + 8 * rank, 28 + 8 * rank);

  jitccl_comm* part;
  MUST(jitccl_split(comm, rank == 0 ? JITCCL_NO_COLOR : 5, 0, &part));
  REQUIRE(jitccl_world_size(part) == (rank == 0 ? -1 : 1));
  jitccl_destroy(part);
}

static void* run(void* argument) {
  const int rank = *(int*)argument;
  const int other = 1 - rank;
  jitccl_options options = {sizeof options, .workspace_bytes = 2 << 20, .timeout_ms = 60000};
  jitccl_comm* comm;
  MUST(jitccl_from_all_gather(rank, 2, all_gather, argument, &options, &comm));
  REQUIRE(jitccl_rank(comm) == rank && jitccl_world_size(comm) == 2);
  jitccl_buffer* buffers[2];
  for (int i = 0; i < 2; ++i) MUST(jitccl_allocate(comm, 256, &buffers[i]));
  void* const in = jitccl_buffer_data(buffers[0]);
  void* const out = jitccl_buffer_data(buffers[1]);
  const int32_t values[4] = {10 * rank + 1, 10 * rank + 2, 10 * rank + 3, 10 * rank + 4};
  MUST(jitccl_copy(comm, in, values, sizeof values, NULL));

  MUST(jitccl_all_reduce(comm, in, out, 2, JITCCL_I32, JITCCL_SUM, NULL));
  expect(comm, out, 12, 14);
  MUST(jitccl_all_gather(comm, in, out, 1, JITCCL_I32, NULL));
  expect(comm, out, 1, 11);
  MUST(jitccl_reduce_scatter(comm, in, out, 4, JITCCL_I32, JITCCL_MAX, NULL));
  expect(comm, out, 11 + 2 * rank, 12 + 2 * rank);
  MUST(jitccl_all_to_all(comm, in, out, 2, JITCCL_I32, NULL));
  expect(comm, out, 1 + rank, 11 + rank);
  MUST(jitccl_broadcast(comm, in, out, 2, JITCCL_I32, 1, NULL));
  expect(comm, out, 11, 12);
  MUST(jitccl_send_recv(comm, in, other, out, other, 2, JITCCL_I32, NULL));
  expect(comm, out, 10 * other + 1, 10 * other + 2);
  MUST(jitccl_barrier(comm, NULL));
  uneven_parts(comm, rank, in, out);

  uint16_t ones[128];
  for (int i = 0; i < 128; ++i) ones[i] = 0x3F80; /* In bf16, as are 1 and 17 below. */
  MUST(jitccl_copy(comm, in, ones, sizeof ones, NULL));
  jitccl_rmsnorm norm = {sizeof norm, .weight = in};
  MUST(jitccl_all_reduce_rmsnorm(comm, in, out, 1, 8, JITCCL_BF16, &norm, NULL));
  expect(comm, out, 0x3F803F80, 0x3F803F80);
  /* A program that was built with an earlier header has a shorter struct. */
  norm.size = offsetof(jitccl_rmsnorm, block_scales);
  norm.block_scales = in;
  MUST(jitccl_all_reduce_rmsnorm(comm, in, out, 1, 8, JITCCL_BF16, &norm, NULL));
  exchange_tokens(comm, in, out);
  jitccl_gemm_options biased = {sizeof biased, .bias = in};
  MUST(jitccl_gemm(comm, JITCCL_GEMM_ALL_REDUCE, in, in, out, 1, 8, 8, JITCCL_BF16, &biased, NULL));
  expect(comm, out, 0x41884188, 0x41884188);

  REQUIRE(jitccl_all_reduce(comm, NULL, out, 1, JITCCL_I32, JITCCL_SUM, NULL) ==
          JITCCL_INVALID_ARGUMENT);
  REQUIRE(strstr(jitccl_last_error(), "null pointer") != NULL && jitccl_last_error_rank() == -1);
  REQUIRE(jitccl_gemm(comm, JITCCL_BARRIER, in, in, out, 1, 8, 8, JITCCL_BF16, NULL, NULL) !=
          JITCCL_OK);
  REQUIRE(jitccl_check(NULL) == JITCCL_INVALID_ARGUMENT);
  MUST(jitccl_check(comm));
  for (int i = 0; i < 2; ++i) jitccl_buffer_drop(buffers[i]);
  MUST(jitccl_reclaim(comm));
  jitccl_destroy(comm);

  refused_call_does_not_pair_with_the_next(argument, &options, normalise);
  refused_call_does_not_pair_with_the_next(argument, &options, multiply);
  return NULL;
}

int main(void) {
  jitccl_options unsized = {0};
  jitccl_comm* none;
  REQUIRE(jitccl_join("group", 0, 1, &unsized, &none) == JITCCL_INVALID_ARGUMENT && none == NULL);

  int ranks[2] = {0, 1};
  pthread_t thread;
  pthread_barrier_init(&meeting, NULL, 2);
  pthread_create(&thread, NULL, run, &ranks[1]);
  run(&ranks[0]);
  pthread_join(thread, NULL);
  printf("jitccl %s works from C\n", jitccl_version());
  return 0;
}

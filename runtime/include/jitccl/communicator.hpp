#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <jitccl/counters.hpp>
#include <jitccl/custom.hpp>
#include <jitccl/gemm.hpp>
#include <jitccl/moe.hpp>
#include <jitccl/overlap.hpp>
#include <jitccl/trace.hpp>
#include <jitccl/types.hpp>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace jitccl {

class Device;
class Engine;

/// What is left unset comes from the JITCCL_* variables, and then from the defaults.
struct Options {
  /// "auto", "cuda", "hip" or "sim:FAMILY". A family, as in "cuda:sm80", picks other templates.
  std::optional<std::string> device;
  /// By default the calling thread's current device; if it has none, the rank's place on its host.
  /// If that puts all ranks on GPU 0 of several, set-up fails, and only this option makes them
  /// share.
  std::optional<int> device_index;
  std::optional<Transport> transport;
  /// Device memory a rank, from 2 MiB to 4 GiB. Larger messages go through it in pieces.
  std::optional<std::size_t> workspace_bytes;
  /// The deadline of every wait for a peer; by default 10 minutes.
  std::optional<std::chrono::milliseconds> timeout;
  /// Bounds the multiprocessors that a collective takes.
  std::optional<int> max_blocks;
  /// A file that `jitccl tune` wrote, which must exist; or "off" for the built-in rules alone.
  std::optional<std::string> tuning_file;
  /// Ranks of one host that give different names here are different nodes. All give one, or none.
  std::optional<std::string> node;
  /// Uses kernels that keep a timeline for `write_trace`. They are slower.
  bool trace = false;
};

struct ReduceOptions {
  ReduceOp reduce = ReduceOp::sum;
  Algorithm algorithm = Algorithm::automatic;
  int dim = 0;          ///< For reduce_scatter: the dimension to split. -1 is the last.
  Epilogue epilogue{};  ///< With its arguments. Only for f32, f16 and bf16.
  double factor = 1;    ///< For ReduceOp::premul_sum. All ranks give the same.
};

struct MoveOptions {
  /// For all_gather and all_to_all: the dimension to join or split. -1 is the last.
  int dim = 0;
  Algorithm algorithm = Algorithm::automatic;
};

struct LaunchOptions {
  int threads = 256;  ///< A block has a multiple of 64, up to 512.
  /// By default, enough for a thread to have 16 bytes of the longest tensor. A grid never exceeds
  /// the rank's share of the multiprocessors.
  std::optional<int> max_blocks{};
  std::size_t scratch_bytes = 0;  ///< How much of each rank's workspace the kernel uses.
};

/// What all_reduce_rmsnorm does with the sum. All pointers are to device memory. Tensors have the
/// call's dtype, and the input's shape unless said otherwise.
struct RmsNorm {
  const void* weight = nullptr;    ///< One row.
  const void* residual = nullptr;  ///< Added to the sum, if given.
  void* residual_out = nullptr;    ///< Takes sum + residual, if given. It may be `residual`.
  float epsilon = 1e-6F;
  bool one_plus_weight = false;  ///< Multiply by 1 + weight, as Gemma does.
  /// Takes output / scale as e4m3 (FNUZ on gfx942), if given. It needs one kind of scale.
  void* fp8_output = nullptr;
  const float* static_scale = nullptr;  ///< One value.
  float* token_scales = nullptr;        ///< Takes each row's largest magnitude over e4m3's.
  Algorithm algorithm = Algorithm::automatic;
  bool weight_is_f32 = false;
  bool residual_is_f32 = false;   ///< So is `residual_out`, which it then needs.
  float* block_scales = nullptr;  ///< As `token_scales`, but for each 128 columns of a row.
};

/// For the side of send_recv that a rank does not have.
inline constexpr int kNoRank = -1;
/// For a rank that joins none of the communicators of a split.
inline constexpr int kNoColor = -1;

// The messages of send_recv_batch.
struct Send {
  const void* input = nullptr;
  std::size_t count = 0;
  DType dtype = DType::u8;
  int to = kNoRank;
};
struct Receive {
  void* output = nullptr;
  std::size_t count = 0;
  DType dtype = DType::u8;
  int from = kNoRank;
};

/// A number of elements for each rank. The ranks' parts lie side by side, in rank order.
using Counts = std::span<const std::size_t>;

/// Device memory that peers reach directly, so that collectives need not copy it. Where one rank
/// passes such memory to a call, all must pass the same buffer at the same offset.
///
/// Copies refer to the same memory, and may outlive the communicator. The memory is given back at
/// the first `reclaim` after every rank has dropped its last copy, or with the communicator.
class Buffer {
 public:
  Buffer() = default;

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }
  /// False if `register_buffer` met memory that peers cannot map. It then works as plain memory.
  [[nodiscard]] bool is_shared() const { return shared_; }

 private:
  friend class BufferTable;
  std::shared_ptr<void> data_;
  std::size_t size_ = 0;
  bool shared_ = false;
};

/// One rank of a group. Ranks are threads or processes, and may share a GPU. Up to 8 on one host
/// form a node, and NCCL or RCCL joins nodes.
///
/// All ranks make the same calls in the same order, constructors included. Operations are enqueued
/// on a stream, and can be captured in a graph if all ranks do so. The first use of a kernel
/// compiles or loads it, and waits on the host for the other ranks.
///
/// A rank that is late, gone or in disagreement makes the communicator fail: `check`,
/// `synchronize` and every later call throw an Error that names it. The failed call, and every
/// later call or replay, fills its outputs with NaN, or all ones for integers. The GPU stays
/// usable, and a new communicator can be made.
class Communicator {
 public:
  /// Gathers `bytes` from every rank into `all`, in rank order.
  using AllGather = std::function<void(const void* mine, void* all, std::size_t bytes)>;

  /// Joins the other processes that torchrun, mpirun or srun started on this host.
  static Communicator from_env(const Options& options = {});
  /// Joins the ranks that `all_gather` reaches, on any hosts. It is called before this returns,
  /// never after.
  static Communicator from_all_gather(int rank, int world_size, const AllGather& all_gather,
                                      const Options& options = {});
  /// Joins the threads or processes of this user that give the same `group`.
  static Communicator join(std::string_view group, int rank, int world_size,
                           const Options& options = {});
  /// A name for `join` that nobody else has.
  static std::string unique_group();

  /// Collective: the ranks that give one `color` form a new communicator, in the order of their
  /// `key` and then of their rank here. It has this one's options, and a life of its own.
  ///
  /// Within a node it takes no device memory until its first operation, `prepare` or `allocate`,
  /// which waits for all its ranks and cannot be captured.
  std::optional<Communicator> split(int color, int key = 0);

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;
  /// Waits for the work on the device, and after a failure until no peer can write to this rank.
  /// Graphs that captured its calls must not be replayed after. In a forked child it does nothing.
  ~Communicator();

  [[nodiscard]] int rank() const;
  [[nodiscard]] int world_size() const;
  /// The ranks of a node, which reach each other with no network.
  [[nodiscard]] int node_size() const;
  /// For people: "NVIDIA H100 80GB HBM3 (sm90)".
  [[nodiscard]] std::string device_name() const;
  [[nodiscard]] Transport transport() const;
  [[nodiscard]] Counters counters() const;

  // The next three are collective, wait for the other ranks and cannot be captured.
  Buffer allocate(std::size_t bytes);
  /// Shares the caller's own device memory, which must stay allocated until it is reclaimed.
  Buffer register_buffer(void* data, std::size_t bytes);
  /// Gives back the buffers that all ranks have dropped. The two calls above do so too.
  void reclaim();

  /// Collective: waits for the device, and gives back the communicator's own device memory. Until
  /// `resume`, calls are refused and no graph that holds one may be replayed. Buffers from
  /// `allocate` stay. It needs Transport::vmm and one node.
  void suspend();
  /// Collective: takes new memory at the old addresses, so graphs work again. If it throws, the
  /// communicator stays suspended. It does nothing to one that is not.
  void resume();

  /// Loads every kernel that `op` can need for this dtype, so that no later call waits for one.
  /// On separate GPUs it also tunes a collective, for up to 2 s; see docs/tuning.md.
  void prepare(Op op, DType dtype, const ReduceOptions& options = {});
  void prepare(const CustomKernel& kernel, DType dtype);
  /// Loads the kernels of a GEMM operation. It also allocates the workspace that shapes up to
  /// `largest` need.
  void prepare(Op op, GemmShape largest, DType dtype, const GemmOptions& options = {});

  /// Every rank's `output` becomes the reduction of all inputs. It may be the same as `input`.
  void all_reduce(const void* input, void* output, std::size_t count, DType dtype, Stream stream,
                  const ReduceOptions& options = {});

  /// all_reduce, then residual and RMSNorm over `tokens` rows of `hidden` elements, a multiple of 8
  /// up to 32768. `output` may be `input`, or null if `residual_out` and `fp8_output` are given.
  void all_reduce_rmsnorm(const void* input, void* output, std::size_t tokens, std::size_t hidden,
                          DType dtype, Stream stream, const RmsNorm& norm);

  // The next three serve a mixture of experts, within a node.
  /// Sends each token once to every rank that has one of its experts. `output` takes the tokens by
  /// source. Slots with no token for this rank are left as they were.
  void moe_dispatch(const void* input, void* output, MoeShape shape, DType dtype, Stream stream,
                    const MoeDispatch& routing);
  /// `output` becomes, for each of this rank's tokens, the sum of the ranks' results for it.
  void moe_combine(const void* input, void* output, MoeShape shape, DType dtype, Stream stream,
                   const MoeCombine& routing);
  /// all_reduce_rmsnorm of the weighted sums of rows of `input`. With no `experts.rows`, each token
  /// has top_k consecutive rows. `shape.capacity` is not used, and `output` may not be `input`.
  void moe_all_reduce_rmsnorm(const void* input, void* output, MoeShape shape, DType dtype,
                              Stream stream, const ExpertSum& experts, const RmsNorm& norm);

  // In the next three, `shape` is the input's. The first two are in place if the smaller buffer is
  // this rank's part of the larger, which needs a part to be contiguous.
  /// `output` becomes all inputs, joined along a dimension in rank order.
  void all_gather(const void* input, void* output, const Shape& shape, DType dtype, Stream stream,
                  const MoveOptions& options = {});
  /// Rank r's `output` becomes part r of the reduction, split evenly along a dimension.
  void reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                      Stream stream, const ReduceOptions& options = {});
  /// Part p of rank r's `output` becomes part r of rank p's `input`. They may be the same.
  void all_to_all(const void* input, void* output, const Shape& shape, DType dtype, Stream stream,
                  const MoveOptions& options = {});
  /// Every `output` becomes the root's `input`. A null `input` stands for `output`. If the root's
  /// is registered, peers read it directly, so every rank must pass its own copy of that buffer.
  void broadcast(const void* input, void* output, std::size_t count, DType dtype, int root,
                 Stream stream, const MoveOptions& options = {});

  // In the next three, the parts differ in size, and may be empty.
  /// Rank r's `input` has `counts[r]` elements. It may be the rank's own part of `output`.
  void all_gather_v(const void* input, void* output, Counts counts, DType dtype, Stream stream);
  /// Rank r's `output` has `counts[r]` elements. It may be the rank's own part of `input`.
  void reduce_scatter_v(const void* input, void* output, Counts counts, DType dtype, Stream stream,
                        const ReduceOptions& options = {});
  /// Rank p's `output_counts[r]` is rank r's `input_counts[p]`.
  void all_to_all_v(const void* input, Counts input_counts, void* output, Counts output_counts,
                    DType dtype, Stream stream);

  // In the next three, `count` is one rank's. What only the root has may be null on the others.
  /// The root's `output` becomes the reduction of all inputs. It may be the same as `input`.
  void reduce(const void* input, void* output, std::size_t count, DType dtype, int root,
              Stream stream, const ReduceOptions& options = {});
  /// The root's `output` becomes all inputs, in rank order. Its `input` may be its own part.
  void gather(const void* input, void* output, std::size_t count, DType dtype, int root,
              Stream stream);
  /// Rank r's `output` becomes part r of the root's `input`. The root's may be that part.
  void scatter(const void* input, void* output, std::size_t count, DType dtype, int root,
               Stream stream);

  /// Holds the stream until every rank's stream has come to its own barrier.
  void barrier(Stream stream);
  /// Runs the caller's own kernel, with its arguments, on all ranks. `dtype` is its type parameter.
  void launch(const CustomKernel& kernel, DType dtype, Stream stream,
              const LaunchOptions& options = {});

  // In the GEMMs, `shape` is the rank's own product, and `dtype` that of the input and the weight.
  // Matrices are dense, row-major and aligned to 16 bytes.
  /// output = input x weight. No other rank takes part.
  void gemm(const void* input, const void* weight, void* output, GemmShape shape, DType dtype,
            Stream stream, const GemmOptions& options = {});
  /// `input` is this rank's m / world_size rows of the product's input.
  void all_gather_gemm(const void* input, const void* weight, void* output, GemmShape shape,
                       DType dtype, Stream stream, const GemmOptions& options = {});
  /// `output` becomes this rank's m / world_size rows of the sum of all ranks' products.
  void gemm_reduce_scatter(const void* input, const void* weight, void* output, GemmShape shape,
                           DType dtype, Stream stream, const GemmOptions& options = {});
  /// Part p of the rows of rank r's `output` becomes part r of the rows of rank p's product.
  void gemm_all_to_all(const void* input, const void* weight, void* output, GemmShape shape,
                       DType dtype, Stream stream, const GemmOptions& options = {});
  /// `output` becomes the sum of all ranks' products.
  void gemm_all_reduce(const void* input, const void* weight, void* output, GemmShape shape,
                       DType dtype, Stream stream, const GemmOptions& options = {});

  // The next four run communication beside work that the caller enqueues. They call back before
  // they return, and all has ended once `stream` has passed the call.

  /// all_gather along dimension 0, beside `work` that touches neither buffer.
  void overlap_all_gather(const void* input, void* output, const Shape& shape, DType dtype,
                          Stream stream, const ChunkWork& work, const OverlapOptions& options = {});
  /// Runs a reduce_scatter that sums, beside `work`.
  void overlap_reduce_scatter(const void* input, void* output, const Shape& shape, DType dtype,
                              Stream stream, const ChunkWork& work,
                              const OverlapOptions& options = {});
  /// Gathers m / world_size rows of k elements from each rank, and has `gemm` multiply each rank's
  /// rows while the next arrive. `input` may be this rank's rows of `gathered`.
  void overlap_all_gather_gemm(const void* input, void* gathered, GemmShape shape, DType dtype,
                               Stream stream, const ChunkWork& gemm);
  /// Has `gemm` make an m x n product of `dtype` in chunks. `output` becomes this rank's
  /// m / world_size rows of the sum of all ranks' products.
  void overlap_gemm_reduce_scatter(void* output, GemmShape shape, DType dtype, Stream stream,
                                   const ChunkWork& gemm, const OverlapOptions& options = {});

  // Only the two ranks concerned make these calls. A send holds its stream until the receive has
  // started, so ranks that send in a circle must use send_recv.
  void send(const void* input, std::size_t count, DType dtype, int to, Stream stream,
            const MoveOptions& options = {});
  void recv(void* output, std::size_t count, DType dtype, int from, Stream stream,
            const MoveOptions& options = {});
  /// Both at once. If `output` is registered, the data goes straight to the same place on rank
  /// `to`; `send` does likewise with the place of its `input`.
  void send_recv(const void* input, int to, void* output, int from, std::size_t count, DType dtype,
                 Stream stream, const MoveOptions& options = {});

  /// Messages of any sizes that progress together, so that all ranks may send before they receive.
  /// Those from one rank to another pair in order, and only with messages of batches.
  void send_recv_batch(std::span<const Send> sends, std::span<const Receive> receives,
                       Stream stream);

  /// Collective, with Options::trace: waits for the device, and writes what has happened since the
  /// last such call to a file that Perfetto opens. Each node has a file, at its first
  /// rank's `path`.
  TraceSummary write_trace(const std::string& path);

  // The next two serve programs that link no GPU runtime of their own.
  /// A new stream on the rank's device; `get()` is its handle.
  std::shared_ptr<void> make_stream();
  /// Enqueues a copy between host or device addresses.
  void copy(void* to, const void* from, std::size_t bytes, Stream stream);

  /// Waits for the stream, then checks.
  void synchronize(Stream stream);
  // Any thread may call the last two, while another is in a call.
  /// Throws if the communicator has failed. It never waits.
  void check();
  /// Makes the communicator fail, here and on the peers, and so ends every wait.
  void abort();

 private:
  friend struct EngineAccess;
  explicit Communicator(std::shared_ptr<Engine> engine);
  /// Sets a deferred communicator up, which is collective.
  [[nodiscard]] Engine& engine() const;
  /// It refuses to set one up while `stream` is being captured.
  [[nodiscard]] Engine& engine(Stream stream) const;
  /// Null for a deferred communicator that has not been set up.
  [[nodiscard]] Engine* engine_if_set_up() const;
  [[nodiscard]] Device& device() const;

  struct Deferred;
  // A communicator has one of these two.
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Deferred> deferred_;
};

}  // namespace jitccl

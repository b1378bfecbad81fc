// The references for moe_dispatch and moe_combine.

#include <algorithm>
#include <cmath>

#include "templates/abi.cuh"
#include "tools/harness/routing.hpp"

namespace jitccl::harness {
namespace {

/// One rank's view of a call.
struct Scene {
  Call call;
  int rank;
  int world;
  Routing routing{call, world};

  [[nodiscard]] std::size_t row_bytes() const { return call.hidden() * size_of(call.dtype); }
  [[nodiscard]] std::size_t tokens() const { return routing.shape(rank).tokens; }

  /// Rows of this rank's tokens.
  [[nodiscard]] Operand by_token(std::size_t bytes, DType dtype,
                                 std::function<Content(std::uint64_t)> content) const {
    return {.bytes = tokens() * bytes,
            .dtype = dtype,
            .content = std::move(content),
            .room = call.rows * bytes};
  }

  /// One of the arrays that a dispatch writes.
  template <class Value>
  [[nodiscard]] Operand received(std::vector<Value> Received::* array, std::size_t count) const {
    return {.bytes = count * sizeof(Value),
            .dtype = std::is_same_v<Value, float> ? DType::f32 : DType::i32,
            .content = [*this, array](
                           auto seed) { return repeating(routing.received(rank, seed).*array); },
            .room = std::max(entries(), routing.experts_of(0)) * sizeof(Value)};
  }
  [[nodiscard]] std::size_t entries() const { return routing.slots() * call.moe.top_k; }

  /// The bytes of this rank's own tokens, and of the rows that it has for its experts.
  [[nodiscard]] double traffic(std::size_t bytes) const {
    const Received got = routing.received(rank, 1);
    const std::size_t rows = call.moe.is_grouped ? got.ids.size() - std::ranges::count(got.ids, -1)
                                                 : std::ranges::count(got.is_filled, true);
    return static_cast<double>((tokens() + rows) * bytes);
  }
};

/// Opaque rows that a dispatch moves.
struct Payload {
  Scene scene;
  std::size_t row_bytes;
  DType dtype;
  int stream;  ///< Of random data.

  [[nodiscard]] Content of(int source, std::uint64_t seed) const {
    return periodic(scene.call.rows * row_bytes / sizeof(u32) + 1, DType::i32, [&](std::size_t i) {
      return element(seed, stream * kMaxRanks + source, i, DType::i32, scene.call.data);
    });
  }

  [[nodiscard]] Operand sent() const {
    return scene.by_token(row_bytes, dtype, [*this](auto seed) { return of(scene.rank, seed); });
  }

  [[nodiscard]] Content arrivals(std::uint64_t seed) const {
    std::vector<Content> sources(scene.world);
    for (int source = 0; source < scene.world; ++source) sources[source] = of(source, seed);
    return in_runs(row_bytes, [*this, sources, got = scene.routing.received(scene.rank, seed)](
                                  std::size_t row, std::size_t at, std::span<std::byte> piece) {
      const bool is_grouped = scene.call.moe.is_grouped;
      if (is_grouped ? got.slot_of_row[row] < 0 : !got.is_filled[row]) {
        std::ranges::fill(piece, kUntouched);
        return;
      }
      const std::size_t slot = is_grouped ? got.slot_of_row[row] : row;
      sources[slot / scene.call.rows](slot % scene.call.rows * row_bytes + at, piece);
    });
  }

  [[nodiscard]] Operand arrived() const {
    const Routing& routing = scene.routing;
    return {(scene.call.moe.is_grouped ? routing.grouped_rows() : routing.slots()) * row_bytes,
            dtype, [*this](auto seed) { return arrivals(seed); }};
  }
};

/// The sums that a combine must give one rank.
class Sums {
 public:
  Sums(const Scene& scene, std::uint64_t seed) : scene_(scene) {
    for (int of = 0; of < scene.world; ++of) {
      received_.push_back(scene.routing.received(of, seed));
      results_.push_back(results(scene, of, seed));
    }
  }

  /// The period of what a rank's experts have made.
  static std::vector<Bits> results(const Scene& scene, int of, std::uint64_t seed) {
    const std::size_t rows = std::max(scene.routing.grouped_rows(), scene.routing.slots());
    std::vector<Bits> period(std::min(rows * scene.call.hidden(), kPeriod));
    for (std::size_t i = 0; i < period.size(); ++i) {
      period[i] = element(seed, of, i, scene.call.dtype, scene.call.data);
    }
    return period;
  }

  void operator()(std::size_t token, std::size_t at, std::span<std::byte> piece) const {
    const DType dtype = scene_.call.dtype;
    const std::size_t size = size_of(dtype);
    const std::size_t slot = scene_.rank * scene_.call.rows + token;
    std::vector<Bits> terms;
    for (std::size_t byte = 0; byte < piece.size(); byte += size) {
      terms.clear();
      for (int of = 0; of < scene_.world; ++of) {
        if (received_[of].is_filled[slot]) terms.push_back(term(of, slot, (at + byte) / size));
      }
      const Bits sum = terms.empty() ? 0 : reduce(terms, dtype, ReduceOp::sum);
      std::memcpy(&piece[byte], &sum, size);
    }
  }

 private:
  [[nodiscard]] Bits term(int of, std::size_t slot, std::size_t column) const {
    const Call& call = scene_.call;
    const auto result = [&](std::size_t row) {
      return results_[of][(row * call.hidden() + column) % results_[of].size()];
    };
    if (!call.moe.is_grouped) return result(slot);
    const Received& got = received_[of];
    float sum = 0;
    for (std::size_t entry = slot * call.moe.top_k; entry < (slot + 1) * call.moe.top_k; ++entry) {
      if (got.rows[entry] < 0) continue;
      const auto value = static_cast<float>(to_double(result(got.rows[entry]), call.dtype));
      sum = std::fma(got.weights[entry], value, sum);
    }
    return from_double(sum, call.dtype);
  }

  Scene scene_;
  std::vector<Received> received_;
  std::vector<std::vector<Bits>> results_;
};

}  // namespace

Workload dispatch_workload(const Call& call, int rank, const Topology& topology) {
  const Scene scene{call, rank, topology.world};
  const Routing& routing = scene.routing;
  const MoeCall& moe = call.moe;
  const std::size_t blocks = moe.has_scales ? (call.hidden() + kScaleBlock - 1) / kScaleBlock : 0;
  const Payload tokens{scene, scene.row_bytes(), call.dtype, 0};
  const Payload scales{scene, blocks * sizeof(float), DType::u8, 1};
  const DType id_dtype = moe.ids_are_i64 ? DType::i64 : DType::i32;
  const auto ids = [=](std::uint64_t seed) {
    const std::vector<std::int32_t> own = routing.ids(rank, seed);
    return repeating(std::vector<Bits>(own.begin(), own.end()), size_of(id_dtype));
  };

  Workload work;
  work.inputs = {tokens.sent(), scales.sent(),
                 scene.by_token(moe.top_k * size_of(id_dtype), id_dtype, ids),
                 scene.by_token(moe.top_k * sizeof(float), DType::f32,
                                [=](auto seed) { return repeating(routing.weights(rank, seed)); })};
  work.outputs = {
      tokens.arrived(),
      scales.arrived(),
      scene.received(&Received::ids, scene.entries()),
      scene.received(&Received::weights, scene.entries()),
      scene.received(&Received::rows, moe.is_grouped ? scene.entries() : 0),
      scene.received(&Received::expert_counts, moe.is_grouped ? routing.experts_of(rank) : 0)};
  work.enqueue = [=](Communicator& comm, auto in, auto out, Stream stream) {
    MoeDispatch options{.experts = moe.experts,
                        .ids = in[2],
                        .ids_are_i64 = moe.ids_are_i64,
                        .received_ids = static_cast<std::int32_t*>(out[2]),
                        .weights = static_cast<float*>(in[3]),
                        .received_weights = static_cast<float*>(out[3]),
                        .scale_bytes = scales.row_bytes,
                        .scales = blocks != 0 ? in[1] : nullptr,
                        .algorithm = call.algorithm};
    (moe.is_grouped ? options.grouped_scales : options.received_scales) = out[1];
    if (moe.is_grouped) {
      options.rows = static_cast<std::int32_t*>(out[4]);
      options.expert_counts = static_cast<std::int32_t*>(out[5]);
      options.grouped = out[0];
      options.grouped_rows = routing.grouped_rows();
      options.alignment = moe.alignment;
    }
    comm.moe_dispatch(in[0], moe.is_grouped ? nullptr : out[0], routing.shape(rank), call.dtype,
                      stream, options);
  };
  work.traffic = scene.traffic(tokens.row_bytes + scales.row_bytes);
  return work;
}

Workload combine_workload(const Call& call, int rank, const Topology& topology) {
  const Scene scene{call, rank, topology.world};
  const bool is_grouped = call.moe.is_grouped;
  const std::size_t rows = is_grouped ? scene.routing.grouped_rows() : scene.routing.slots();
  const auto results = [=](std::uint64_t seed) {
    return repeating(Sums::results(scene, rank, seed), size_of(call.dtype));
  };

  Workload work;
  work.inputs = {{rows * scene.row_bytes(), call.dtype, results},
                 scene.received(is_grouped ? &Received::rows : &Received::ids, scene.entries()),
                 scene.received(&Received::weights, is_grouped ? scene.entries() : 0)};
  work.outputs = {scene.by_token(scene.row_bytes(), call.dtype, [=](auto seed) {
    return in_runs(scene.row_bytes(), Sums(scene, seed));
  })};
  work.outputs[0].tolerates = any_nan(call.dtype);
  work.enqueue = [=](Communicator& comm, auto in, auto out, Stream stream) {
    MoeCombine options{.algorithm = call.algorithm};
    (is_grouped ? options.grouped.rows : options.received_ids) = static_cast<std::int32_t*>(in[1]);
    if (is_grouped) options.grouped = {options.grouped.rows, static_cast<float*>(in[2]), rows};
    comm.moe_combine(in[0], out[0], scene.routing.shape(rank), call.dtype, stream, options);
  };
  work.traffic = scene.traffic(scene.row_bytes());
  return work;
}

}  // namespace jitccl::harness

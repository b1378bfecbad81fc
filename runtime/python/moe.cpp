// Dispatch and combine on tensors.

#include <fmt/core.h>

#include "runtime/python/operations.hpp"

namespace jitccl::python {
namespace {

/// `received_ids` has a row for each slot, and so gives the capacity.
MoeShape shape_of(const Communicator& comm, const Tensor& tokens, const Tensor& received_ids) {
  received_ids.expect(DType::i32);
  const std::size_t world = comm.world_size();
  if (received_ids.rows() % world != 0) {
    received_ids.refuse(fmt::format("needs the same number of rows for each of {} ranks", world));
  }
  return {tokens.rows(), received_ids.rows() / world, tokens.columns(),
          static_cast<int>(std::min<std::size_t>(received_ids.columns(), INT_MAX))};
}

/// Refuses one of a pair that comes without the other.
void expect_both(const Tensor& one, const Tensor& other) {
  if (static_cast<bool>(one) != static_cast<bool>(other))
    static_cast<void>((one ? other : one).dtype());
}

void dispatch(const Core& core, Handle handle, const Input& input, const Output& out,
              const Input& ids, const Output& received_ids, const Input& weights,
              const Output& received_weights, const Input& scales, const Output& received_scales,
              const Output& rows, const Output& expert_counts, int experts, std::size_t alignment) {
  call(core, kMoeDispatch, handle, [&](Communicator& comm) {
    const Tensor tokens(comm, "input", input);
    const Tensor picks(comm, "ids", ids);
    const Tensor arrived(comm, "out.tokens", out);
    const Tensor arrived_picks(comm, "out.ids", received_ids);
    MoeShape shape = shape_of(comm, tokens, arrived_picks);
    if (picks.dtype() != DType::i64 && picks.dtype() != DType::i32) {
      picks.refuse("needs the dtype int32 or int64");
    }
    picks.expect(shape.tokens, shape.top_k);
    const Tensor rows_of_picks(comm, "out.rows", rows);
    const std::size_t arrivals = rows_of_picks ? arrived.rows() : arrived_picks.rows();
    arrived.expect_dtype_of(tokens).expect(arrivals, shape.hidden);
    shape.hidden *= tokens.width();

    const Tensor sent_weights(comm, "weights", weights);
    const Tensor arrived_weights(comm, "out.weights", received_weights);
    expect_both(sent_weights, arrived_weights);
    const Tensor sent_scales(comm, "scales", scales);
    const Tensor arrived_scales(comm, "out.scales", received_scales);
    expect_both(sent_scales, arrived_scales);
    const Tensor counts(comm, "out.expert_counts", expert_counts);
    expect_both(rows_of_picks, counts);
    if (experts > 0) counts.expect(1, local_experts(experts, comm.world_size(), comm.rank()));

    MoeDispatch routing{
        .experts = experts,
        .ids = picks.data(),
        .ids_are_i64 = picks.dtype() == DType::i64,
        .received_ids = arrived_picks.data<std::int32_t>(),
        .weights = sent_weights.expect(DType::f32).expect(picks.extents()).data<float>(),
        .received_weights = arrived_weights.expect(DType::f32)
                                .expect(arrived_picks.extents())
                                .optional_data<float>(),
        .rows = rows_of_picks.expect(DType::i32)
                    .expect(arrived_picks.extents())
                    .optional_data<std::int32_t>(),
        .expert_counts = counts.expect(DType::i32).data<std::int32_t>(),
        .alignment = alignment};
    if (sent_scales) {
      const std::size_t columns = sent_scales.columns();
      routing.scales = sent_scales.expect(shape.tokens, columns).data();
      routing.scale_bytes = columns * sent_scales.width() * size_of(sent_scales.moved_dtype());
      (rows_of_picks ? routing.grouped_scales : routing.received_scales) =
          arrived_scales.expect_dtype_of(sent_scales).expect(arrivals, columns).data();
    }
    if (rows_of_picks) {
      routing.grouped = arrived.optional_data();
      routing.grouped_rows = arrivals;
    }
    return [&, tokens, shape, routing,
            by_source = rows_of_picks ? nullptr : arrived.data()](Stream stream) {
      comm.moe_dispatch(tokens.data(), by_source, shape, tokens.moved_dtype(), stream, routing);
    };
  });
}

void combine(const Core& core, Handle handle, const Input& input, const Output& out,
             const Input& received_ids, const Input& rows, const Input& weights) {
  call(core, kMoeCombine, handle, [&](Communicator& comm) {
    const Tensor results(comm, "input", input);
    const Tensor sums(comm, "out", out);
    const Tensor picks(comm, "dispatched.ids", received_ids);
    const Tensor rows_of_picks(comm, "dispatched.rows", rows);
    const MoeShape shape = shape_of(comm, sums.expect(results.dtype()), picks);
    results.expect(rows_of_picks ? results.rows() : picks.rows(), shape.hidden);
    const MoeCombine routing{
        .received_ids = rows_of_picks ? nullptr : picks.data<std::int32_t>(),
        .grouped = {
            rows_of_picks.expect(DType::i32).expect(picks.extents()).optional_data<std::int32_t>(),
            Tensor(comm, "dispatched.weights", weights)
                .expect(DType::f32)
                .expect(picks.extents())
                .data<float>(),
            results.rows()}};
    return [&, results, sums, shape, routing](Stream stream) {
      comm.moe_combine(results.data(), sums.data(), shape, sums.dtype(), stream, routing);
    };
  });
}

}  // namespace

void define_moe(nanobind::class_<Core>& core) {
  define(core, "moe_dispatch", dispatch);
  define(core, "moe_combine", combine);
}

}  // namespace jitccl::python

// The collectives with equal parts, sends, the norm, the GEMMs and the overlaps, on tensors.

#include "runtime/python/operations.hpp"

#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/dispatch/gemm/operations.hpp"
#include "runtime/ops/gemm/enqueue.hpp"
#include "runtime/python/users_code.hpp"

namespace jitccl::python {
namespace {

namespace nb = nanobind;
using Text = std::string_view;

/// An input, and an output whose dimension `dim` is `times` / `over` as long.
struct Pair {
  Pair(const Communicator& comm, const Input& from, const Output& to, int dim = 0, int times = 1,
       int over = 1)
      : input(comm, "input", from), out(comm, "out", to), dtype(input.moved_dtype()) {
    static_cast<void>(out.expect_dtype_of(input).moved_dtype());
    if (times == over) {
      out.expect(input.extents());
      return;
    }
    const Shape shape = input.shape();
    const auto dims = std::ssize(shape.extents());
    // The library refuses the rest, in its own words.
    if (dim < -dims || dim >= dims || shape.extents()[(dim + dims) % dims] % over != 0) return;
    std::array<std::size_t, Shape::kMaxDims> wanted{};
    std::ranges::copy(shape.extents(), wanted.begin());
    std::size_t& extent = wanted.at((dim + dims) % dims);
    extent = extent * times / over;
    out.expect(std::span(wanted).first(dims));
  }

  Tensor input;
  Tensor out;
  DType dtype;
};

void all_gather(const Core& core, Handle handle, const Input& input, const Output& out, int dim) {
  call(core, "all_gather", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out, dim, comm.world_size());
    return [&, it, shape = it.input.moved_shape(), moved = it.input.moved_dim(dim)](Stream stream) {
      comm.all_gather(it.input.data(), it.out.data(), shape, it.dtype, stream, {.dim = moved});
    };
  });
}

void reduce_scatter(const Core& core, Handle handle, const Input& input, const Output& out,
                    const Word& op, int dim, const Extras* extras) {
  call(core, "reduce_scatter", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out, dim, 1, comm.world_size());
    ReduceOptions options = reducing(comm, it.input.dtype(), op, extras);
    options.dim = dim;
    return [&, it, options](Stream stream) {
      comm.reduce_scatter(it.input.data(), it.out.data(), it.input.shape(), it.dtype, stream,
                          options);
    };
  });
}

void all_to_all(const Core& core, Handle handle, const Input& input, const Output& out, int dim) {
  call(core, "all_to_all", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out);
    return [&, it, shape = it.input.moved_shape(), moved = it.input.moved_dim(dim)](Stream stream) {
      comm.all_to_all(it.input.data(), it.out.data(), shape, it.dtype, stream, {.dim = moved});
    };
  });
}

void broadcast(const Core& core, Handle handle, const Input& input, const Output& out, int root) {
  call(core, "broadcast", handle, [&](Communicator& comm) {
    return [&, it = Pair(comm, input, out)](Stream stream) {
      comm.broadcast(it.input.data(), it.out.data(), it.input.moved_count(), it.dtype, root,
                     stream);
    };
  });
}

/// A side that the rank does not have is None.
void send_recv(const Core& core, Handle handle, const Input& input, int to, const Output& out,
               int source) {
  const auto check = [&](Communicator& comm) {
    const Tensor sent(comm, "input", input);
    const Tensor received(comm, "out", out);
    if (sent && received) received.expect_dtype_of(sent).expect(sent.extents());
    const Tensor& place = source == kNoRank && !received ? sent : received;
    // In Python, -1 is more likely a slip for the last rank than a wish to do nothing.
    if ((sent && to < 0) || (received && source < 0)) {
      throw Error(ErrorCode::invalid_argument,
                  fmt::format("there is no rank {}", sent && to < 0 ? to : source));
    }
    // The library counts neither link of a call if one of them leads to no rank.
    check_peers("send_recv", to, source, comm.rank(), comm.world_size());
    return [&, sent, place, dtype = place.moved_dtype()](Stream stream) {
      comm.send_recv(sent.data(), to, place.data(), source, place.moved_count(), dtype, stream);
    };
  };
  call(core, "send_recv", handle, check);
}

void barrier(const Core& core, Handle handle) {
  call(core, "barrier", handle,
       [](Communicator& comm) { return [&](Stream stream) { comm.barrier(stream); }; });
}

/// Refuses `factors` unless it has one for each row of `times` matrices, joined along dimension 0.
/// The count is not enough, as a scale for each block or each column may have the same.
void expect_one_per_row(const Tensor& factors, const Tensor& matrix, std::size_t times = 1) {
  const std::array<std::size_t, 2> flat{matrix.rows() * times, 1};
  const std::size_t dims = matrix.extents().size();
  std::array<std::size_t, Shape::kMaxDims> nested{};
  std::ranges::copy(matrix.extents(), nested.begin());
  nested.at(dims - 1) = 1;
  nested[0] *= times;
  factors.expect_any(std::array<Tensor::Extents, 4>{
      std::span(flat).first(1), flat, std::span(nested).first(std::max<std::size_t>(dims - 1, 1)),
      std::span(nested).first(dims)});
}

void all_reduce_rmsnorm(const Core& core, Handle handle, const Input& input, const Output& out,
                        const Input& weight, const Input& residual, const Output& residual_out,
                        float eps, bool one_plus_weight, const Output& fp8_out,
                        const Input& static_scale, const Output& token_scales) {
  call(core, "all_reduce_rmsnorm", handle, [&](Communicator& comm) {
    const Tensor sum(comm, "input", input);
    const auto like_input = [&](Text role, const auto& array, DType dtype) {
      const Tensor tensor(comm, role, array);
      return tensor.expect(dtype).expect_native().expect(sum.extents()).optional_data();
    };
    const Tensor of_all(comm, "static_scale", static_scale);
    const Tensor of_rows(comm, "token_scales", token_scales);
    if (of_all.count() != 1) of_all.expect(std::array<std::size_t, 1>{1});
    if (of_rows.count() != 1 || sum.rows() != 1) expect_one_per_row(of_rows, sum);
    const Tensor row(comm, "weight", weight);
    const auto is_f32 = [](const Tensor& it) { return it && it.dtype() == DType::f32; };
    const bool residual_is_f32 = is_f32({comm, "residual", residual}) ||
                                 (!residual.view && is_f32({comm, "residual_out", residual_out}));
    const DType of_residual = residual_is_f32 ? DType::f32 : sum.dtype();
    const RmsNorm norm{
        row.expect(is_f32(row) ? DType::f32 : sum.dtype()).expect(1, sum.columns()).data(),
        like_input("residual", residual, of_residual),
        like_input("residual_out", residual_out, of_residual),
        eps,
        one_plus_weight,
        like_input("fp8_out", fp8_out, DType::f8_e4m3),
        of_all.expect(DType::f32).optional_data<float>(),
        of_rows.expect(DType::f32).optional_data<float>(),
        Algorithm::automatic,
        is_f32(row),
        residual_is_f32};
    return [&, sum, norm, result = like_input("out", out, sum.dtype())](Stream stream) {
      comm.all_reduce_rmsnorm(sum.data(), result, sum.rows(), sum.columns(), sum.dtype(), stream,
                              norm);
    };
  });
}

/// One factor for all, in any shape, or several whose shape `expect_shape` checks.
template <class Expect>
Scale scale_of(const Tensor& factors, Expect expect_shape) {
  const bool has_several = factors && factors.count() != 1;
  if (has_several) expect_shape(factors);
  return {factors.expect(DType::f32).optional_data<float>(), has_several};
}

template <Op Which>
void multiply(const Core& core, Handle handle, const Input& input, const Output& out,
              const Input& weight, const Input& bias, const Word& activation, const Word& layout,
              const Input& input_scale, const Input& weight_scale, const Output& gathered,
              const Extras* extras) {
  call(core, operation(Which), handle, [&](Communicator& comm) {
    const std::size_t world = comm.world_size();
    const Tensor x(comm, "input", input);
    const Tensor w(comm, "weight", weight);
    const Tensor y(comm, "out", out);
    GemmOptions options{.layout = parse_layout(layout.text),
                        .activation = parse_activation(activation.text)};
    const bool is_nk = options.layout == WeightLayout::nk;
    const std::size_t inputs = gemm::of(Which).gathers_input ? world : 1;
    const std::size_t shares = gemm::of(Which).scatters_output ? world : 1;
    const GemmShape shape{x.rows() * inputs, is_nk ? w.rows() : w.columns(), x.columns()};
    w.expect(x.expect_native().dtype())
        .expect_native()
        .expect(is_nk ? std::array{shape.n, shape.k} : std::array{shape.k, shape.n});
    options.output_dtype = gemm::is_fp8(x.dtype()) ? y.dtype() : y.expect(x.dtype()).dtype();
    if (extras != nullptr) options.epilogue = extras->bind<Epilogue>(comm, y.dtype());
    // The library refuses rows that the ranks cannot share.
    if (shape.m % shares == 0) y.expect(shape.m / shares, shape.n);
    options.bias = Tensor(comm, "bias", bias).expect(y.dtype()).expect(1, shape.n).optional_data();
    options.input_scale = scale_of(Tensor(comm, "input_scale", input_scale),
                                   [&](const Tensor& it) { expect_one_per_row(it, x, inputs); });
    options.weight_scale =
        scale_of(Tensor(comm, "weight_scale", weight_scale), [&](const Tensor& it) {
          // A column lies along the weight's rows, and a row along the product's columns.
          const std::array<std::size_t, 2> column{shape.n, 1};
          const std::array<std::size_t, 2> row{1, shape.n};
          it.expect_any(std::array<Tensor::Extents, 3>{std::span(column).first(1), column, row});
        });
    options.gathered = Tensor(comm, "gathered", gathered)
                           .expect(x.dtype())
                           .expect_native()
                           .expect(shape.m, shape.k)
                           .optional_data();
    return [&, x, w, y, shape, options](Stream stream) {
      gemm::submit(comm, Which, x.data(), w.data(), y.data(), shape, x.dtype(), stream, options);
    };
  });
}

/// Calls `callback(multiprocessors, first_row, rows, first_column, columns, product)`. The last is
/// the bytes of a reduce-scatter's chunk, or None. On the simulator the chunk's inputs are there by
/// then.
ChunkWork calling(Communicator& comm, const nb::callable& callback, std::size_t element_bytes = 0) {
  return [&comm, &callback, element_bytes](const Chunk& chunk) {
    const int type = device_type(comm);
    if (type == nb::device::cpu::value) comm.synchronize(chunk.stream);
    const WithGil held;
    nb::object product = nb::none();
    if (chunk.output != nullptr) {
      product = nb::cast(bytes_at(comm, EngineAccess::of(comm).scratch.buffer(), chunk.output,
                                  chunk.rows * chunk.columns * element_bytes));
    }
    callback(chunk.multiprocessors, chunk.first_row, chunk.rows, chunk.first_column, chunk.columns,
             product);
  };
}

void overlap_all_gather(const Core& core, Handle handle, const Input& input, const Output& out,
                        const nb::callable& work, int multiprocessors) {
  call(core, "all_gather", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out, 0, comm.world_size());
    return [&, it, shape = it.input.moved_shape()](Stream stream) {
      comm.overlap_all_gather(it.input.data(), it.out.data(), shape, it.dtype, stream,
                              calling(comm, work), {.multiprocessors = multiprocessors});
    };
  });
}

void overlap_reduce_scatter(const Core& core, Handle handle, const Input& input, const Output& out,
                            const nb::callable& work, int multiprocessors) {
  call(core, "reduce_scatter", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out, 0, 1, comm.world_size());
    return [&, it, dtype = it.input.dtype()](Stream stream) {
      comm.overlap_reduce_scatter(it.input.data(), it.out.data(), it.input.shape(), dtype, stream,
                                  calling(comm, work), {.multiprocessors = multiprocessors});
    };
  });
}

void overlap_all_gather_gemm(const Core& core, Handle handle, const Input& input,
                             const Output& gathered, const nb::callable& gemm) {
  call(core, "all_gather_gemm", handle, [&](Communicator& comm) {
    const Tensor x(comm, "input", input);
    const Tensor all(comm, "gathered", gathered);
    const GemmShape shape{x.rows() * comm.world_size(), 0, x.columns()};
    all.expect(x.dtype()).expect(shape.m, shape.k);
    return [&, x, all, shape](Stream stream) {
      comm.overlap_all_gather_gemm(x.data(), all.data(), shape, x.dtype(), stream,
                                   calling(comm, gemm));
    };
  });
}

void overlap_gemm_reduce_scatter(const Core& core, Handle handle, const Output& out,
                                 const nb::callable& gemm, Text schedule, int chunks,
                                 int multiprocessors) {
  call(core, "gemm_reduce_scatter", handle, [&](Communicator& comm) {
    const Tensor y(comm, "out", out);
    const std::string word = text::fold(schedule);
    if (word != "ring" && word != "pipeline") {
      throw Error(
          ErrorCode::invalid_argument,
          fmt::format("unknown schedule {}. Valid values: ring, pipeline", text::quote(schedule)));
    }
    const OverlapOptions options{word == "ring" ? Schedule::ring : Schedule::pipeline, chunks,
                                 multiprocessors};
    return [&, y, options,
            shape = GemmShape{y.rows() * comm.world_size(), y.columns()}](Stream stream) {
      comm.overlap_gemm_reduce_scatter(y.data(), shape, y.dtype(), stream,
                                       calling(comm, gemm, size_of(y.dtype())), options);
    };
  });
}

void launch(const Core& core, Handle handle, const Word& dtype, int threads,
            std::optional<int> max_blocks, std::size_t scratch_bytes, const Extras& extras) {
  call(core, "launch", handle, [&](Communicator& comm) {
    const DType type = parse_dtype(dtype.text);
    return [&, type, kernel = extras.bind<CustomKernel>(comm, type)](Stream stream) {
      comm.launch(kernel, type, stream, {threads, max_blocks, scratch_bytes});
    };
  });
}

}  // namespace

void all_reduce(const Core& core, Handle handle, const Input& input, const Output& out,
                const Word& op, const Extras* extras) {
  call(core, "all_reduce", handle, [&](Communicator& comm) {
    const Pair it(comm, input, out);
    return [&, it, options = reducing(comm, it.input.dtype(), op, extras)](Stream stream) {
      comm.all_reduce(it.input.data(), it.out.data(), it.input.count(), it.dtype, stream, options);
    };
  });
}

void define_operations(nb::class_<Core>& core) {
  core.def("count_refused_call", [](const Core& self, Text op, int to, int source) {
    ++counted_calls;
    self.use([&](Communicator& comm) {
      count_refused_call(comm, parse_operation(op).id, {to, source});
    });
  });
  define_with_extras<all_reduce>(core, "all_reduce");
  define(core, "all_gather", all_gather);
  define_with_extras<reduce_scatter>(core, "reduce_scatter");
  define(core, "all_to_all", all_to_all);
  define(core, "broadcast", broadcast);
  define(core, "send_recv", send_recv);
  define(core, "barrier", barrier);
  define(core, "all_reduce_rmsnorm", all_reduce_rmsnorm);
  define_with_extras<multiply<Op::gemm>>(core, "gemm");
  define_with_extras<multiply<Op::all_gather_gemm>>(core, "all_gather_gemm");
  define_with_extras<multiply<Op::gemm_reduce_scatter>>(core, "gemm_reduce_scatter");
  define_with_extras<multiply<Op::gemm_all_to_all>>(core, "gemm_all_to_all");
  define_with_extras<multiply<Op::gemm_all_reduce>>(core, "gemm_all_reduce");
  define(core, "launch_with", launch);
  define(core, "overlap_all_gather", overlap_all_gather);
  define(core, "overlap_reduce_scatter", overlap_reduce_scatter);
  define(core, "overlap_all_gather_gemm", overlap_all_gather_gemm);
  define(core, "overlap_gemm_reduce_scatter", overlap_gemm_reduce_scatter);
}

}  // namespace jitccl::python

// The collectives with equal parts, sends and the overlaps, on tensors.

#include "runtime/python/operations.hpp"

#include <fmt/core.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <jitccl/error.hpp>

#include "jit/text.hpp"
#include "runtime/base/names.hpp"
#include "runtime/ops/call.hpp"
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

/// Calls `callback(multiprocessors, first_row, rows, first_column, columns, product)`. The last is
/// the bytes of a reduce-scatter's chunk, or None. On the simulator the chunk's inputs are there by
/// then.
ChunkWork calling(Communicator& comm, const nb::callable& callback, std::size_t element_bytes = 0) {
  return [&comm, &callback, element_bytes](const Chunk& chunk) {
    if (is_simulated(comm)) comm.synchronize(chunk.stream);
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
  define(core, "launch_with", launch);
  define(core, "overlap_all_gather", overlap_all_gather);
  define(core, "overlap_reduce_scatter", overlap_reduce_scatter);
  define(core, "overlap_all_gather_gemm", overlap_all_gather_gemm);
  define(core, "overlap_gemm_reduce_scatter", overlap_gemm_reduce_scatter);
}

}  // namespace jitccl::python

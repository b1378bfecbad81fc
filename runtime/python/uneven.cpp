// Batches of sends and receives, the collectives with a size for each rank, and those with a root.

#include <fmt/core.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "runtime/python/users_code.hpp"

namespace jitccl::python {
namespace {

/// Each rank's extent along dimension 0.
using Sizes = std::vector<std::int64_t>;

/// A tensor seen as rows along dimension 0.
struct Stack {
  explicit Stack(const Tensor& given) : tensor(given) {
    static_cast<void>(tensor.columns());
    const auto row = tensor.extents().subspan(1);
    row_count = std::accumulate(row.begin(), row.end(), tensor.width(), std::multiplies());
  }

  /// Refuses the tensor unless it has these rows, each like those of `like`.
  void expect(std::size_t rows, const Stack& like) const {
    std::vector wanted(like.tensor.extents().begin(), like.tensor.extents().end());
    wanted.front() = rows;
    tensor.expect_dtype_of(like.tensor).expect(wanted);
  }

  /// The counts of its parts. It refuses sizes that do not add up to its rows.
  [[nodiscard]] std::vector<std::size_t> counts(const Sizes& sizes,
                                                const Communicator& comm) const {
    if (std::ssize(sizes) != comm.world_size()) {
      tensor.refuse(fmt::format("needs a size for each of the {} ranks, and has {}",
                                comm.world_size(), sizes.size()));
    }
    const std::size_t rows = tensor.extents().front();
    std::size_t total = 0;
    std::vector<std::size_t> all;
    for (const std::int64_t size : sizes) {
      if (size < 0 || std::cmp_greater(size, rows)) {
        tensor.refuse(fmt::format("has {} along dimension 0, so no part can have {}", rows, size));
      }
      total += size;
      all.push_back(size * row_count);
    }
    if (total == rows) return all;
    tensor.refuse(fmt::format("has {} along dimension 0, but its sizes add up to {}", rows, total));
  }

  Tensor tensor;
  std::size_t row_count;  ///< In elements of the moved dtype.
};

void all_gather_v(const Core& core, Handle handle, const Input& input, const Output& out,
                  const Sizes& sizes) {
  call(core, "all_gather_v", handle, [&](Communicator& comm) {
    const Stack part(Tensor(comm, "input", input));
    const Stack all(Tensor(comm, "out", out));
    auto counts = all.counts(sizes, comm);
    part.expect(sizes[comm.rank()], all);
    return [&, part, all, counts = std::move(counts)](Stream stream) {
      comm.all_gather_v(part.tensor.data(), all.tensor.data(), counts, all.tensor.moved_dtype(),
                        stream);
    };
  });
}

void reduce_scatter_v(const Core& core, Handle handle, const Input& input, const Output& out,
                      const Sizes& sizes, const Word& op, const Extras* extras) {
  call(core, "reduce_scatter_v", handle, [&](Communicator& comm) {
    const Stack all(Tensor(comm, "input", input));
    const Stack part(Tensor(comm, "out", out));
    auto counts = all.counts(sizes, comm);
    part.expect(sizes[comm.rank()], all);
    const DType dtype = all.tensor.dtype();
    return [&, part, all, dtype, counts = std::move(counts),
            options = reducing(comm, dtype, op, extras)](Stream stream) {
      comm.reduce_scatter_v(all.tensor.data(), part.tensor.data(), counts, dtype, stream, options);
    };
  });
}

void all_to_all_v(const Core& core, Handle handle, const Input& input, const Output& out,
                  const Sizes& input_sizes, const Sizes& out_sizes) {
  call(core, "all_to_all_v", handle, [&](Communicator& comm) {
    const Stack from(Tensor(comm, "input", input));
    const Stack to(Tensor(comm, "out", out));
    to.expect(to.tensor.extents().front(), from);
    return [&, from, to, sent = from.counts(input_sizes, comm),
            received = to.counts(out_sizes, comm)](Stream stream) {
      comm.all_to_all_v(from.tensor.data(), sent, to.tensor.data(), received,
                        from.tensor.moved_dtype(), stream);
    };
  });
}

/// On the root, refuses `whole` unless it is a `part` of each rank, joined along dimension 0.
void expect_joined(const Communicator& comm, int root, const Tensor& whole, const Tensor& part) {
  static_cast<void>(part.moved_dtype());
  if (comm.rank() != root) return;
  static_cast<void>(whole.moved_dtype());
  const Shape shape = part.shape();
  std::vector wanted(shape.extents().begin(), shape.extents().end());
  wanted.front() *= comm.world_size();
  whole.expect_dtype_of(part).expect(wanted);
}

void reduce(const Core& core, Handle handle, const Input& input, const Output& out, int root,
            const Word& op, const Extras* extras) {
  call(core, "reduce", handle, [&](Communicator& comm) {
    const Tensor term(comm, "input", input);
    const Tensor total(comm, "out", out);
    const DType dtype = term.dtype();
    if (comm.rank() == root) static_cast<void>(total.expect(dtype).expect(term.extents()).dtype());
    return [&, term, total, dtype, options = reducing(comm, dtype, op, extras)](Stream stream) {
      comm.reduce(term.data(), total.data(), term.count(), dtype, root, stream, options);
    };
  });
}

void gather(const Core& core, Handle handle, const Input& input, const Output& out, int root) {
  call(core, "gather", handle, [&](Communicator& comm) {
    const Tensor part(comm, "input", input);
    const Tensor whole(comm, "out", out);
    expect_joined(comm, root, whole, part);
    return [&, part, whole](Stream stream) {
      comm.gather(part.data(), whole.data(), part.moved_count(), part.moved_dtype(), root, stream);
    };
  });
}

void scatter(const Core& core, Handle handle, const Input& input, const Output& out, int root) {
  call(core, "scatter", handle, [&](Communicator& comm) {
    const Tensor whole(comm, "input", input);
    const Tensor part(comm, "out", out);
    expect_joined(comm, root, whole, part);
    return [&, part, whole](Stream stream) {
      comm.scatter(whole.data(), part.data(), part.moved_count(), part.moved_dtype(), root, stream);
    };
  });
}

template <class Message, class Array>
std::vector<Message> messages_of(const Communicator& comm, std::string_view role,
                                 const std::vector<std::pair<Array, int>>& given) {
  std::vector<Message> messages;
  for (const auto& [array, peer] : given) {
    const Tensor tensor(comm, role, array);
    messages.push_back({tensor.data(), tensor.moved_count(), tensor.moved_dtype(), peer});
  }
  return messages;
}

void send_recv_batch(const Core& core, Handle handle,
                     const std::vector<std::pair<Input, int>>& sends,
                     const std::vector<std::pair<Output, int>>& receives) {
  call(core, "send_recv_batch", handle, [&](Communicator& comm) {
    return [&, sent = messages_of<Send>(comm, "input", sends),
            received = messages_of<Receive>(comm, "out", receives)](Stream stream) {
      comm.send_recv_batch(sent, received, stream);
    };
  });
}

}  // namespace

void define_uneven_operations(nanobind::class_<Core>& core) {
  define(core, "all_gather_v", all_gather_v);
  define_with_extras<reduce_scatter_v>(core, "reduce_scatter_v");
  define(core, "all_to_all_v", all_to_all_v);
  define_with_extras<reduce>(core, "reduce");
  define(core, "gather", gather);
  define(core, "scatter", scatter);
  define(core, "send_recv_batch", send_recv_batch);
}

}  // namespace jitccl::python

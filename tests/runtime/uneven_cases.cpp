#include "tests/runtime/uneven_cases.hpp"

#include <numeric>

namespace jitccl::test {
namespace {

constexpr DType kType = DType::i32;
constexpr int kUnwritten = -7;

/// Some are empty, and most are no multiple of a pack.
std::size_t count_of(int from, int to, std::size_t usual, int number = 0) {
  return (from * 3 + to + number) % 5 * (usual / 2 + 1);
}

template <class Part>
Ints joined(int parts, Part part) {
  Ints all;
  for (int index = 0; index < parts; ++index)
    std::ranges::copy(part(index), std::back_inserter(all));
  return all;
}

template <class CountOf>
std::vector<std::size_t> counts(int world, CountOf count) {
  std::vector<std::size_t> all(world);
  for (int rank = 0; rank < world; ++rank) all[rank] = count(rank);
  return all;
}

Ints sum_for(int to, int world, std::size_t count) {
  Ints sum(count);
  for (int from = 0; from < world; ++from) {
    std::ranges::transform(sum, message(from, to, count), sum.begin(), std::plus());
  }
  return sum;
}

/// Ranks must allocate alike, so both arrays have `room` elements, and the rest must stay as it is.
struct Trial {
  Trial(Rank& rank, std::size_t room, Ints given, Ints wanted)
      : input(rank, padded(std::move(given), room)),
        output(rank, padded({}, room), 1),
        expected(padded(std::move(wanted), room)) {}

  static Ints padded(Ints values, std::size_t room) {
    values.resize(room, kUnwritten);
    return values;
  }
  [[nodiscard]] bool is_right() const { return output.read() == expected; }

  DeviceArray<int> input;
  DeviceArray<int> output;
  Ints expected;
};

}  // namespace

Ints message(int from, int to, std::size_t count, int number) {
  Ints values(count);
  std::iota(values.begin(), values.end(), ((number * 16 + from) * 16 + to) * 10'007 - 1);
  return values;
}

bool all_send_then_receive(Rank& rank, int messages, std::size_t usual_count) {
  const int me = rank.index();
  const int total = rank.world() * messages;
  const auto sent = [&](int k) {
    return message(me, k / messages, count_of(me, k / messages, usual_count, k % messages),
                   k % messages);
  };
  const auto received = [&](int k) {
    return message(k / messages, me, count_of(k / messages, me, usual_count, k % messages),
                   k % messages);
  };
  const Trial trial(rank, total * (2 * usual_count + 4), joined(total, sent),
                    joined(total, received));
  std::vector<Send> sends;
  std::vector<Receive> receives;
  int* input = trial.input.data();
  int* output = trial.output.data();
  for (int k = 0; k < total; ++k) {
    sends.push_back({input, sent(k).size(), kType, k / messages});
    receives.push_back({output, received(k).size(), kType, k / messages});
    input += sends.back().count;
    output += receives.back().count;
  }
  rank.barrier();
  rank.comm.send_recv_batch(sends, receives, rank.stream);
  return trial.is_right();
}

void expect_uneven_collectives(Rank& rank, std::size_t usual_count, bool in_graph) {
  Communicator& comm = rank.comm;
  const int me = rank.index();
  const int world = rank.world();
  const int root = world - 1;
  const auto expect = [&](const char* name, Ints given, Ints wanted, auto call) {
    const Trial trial(rank, world * (2 * usual_count + 4), std::move(given), std::move(wanted));
    rank.barrier();
    const auto enqueue = [&] { call(trial.input.data(), trial.output.data()); };
    in_graph ? rank.queue->capture(enqueue)() : enqueue();
    CHECK_MESSAGE(trial.is_right(), std::string(name));
  };
  const auto shares = counts(world, [&](int of) { return count_of(0, of, usual_count); });
  const auto sent = counts(world, [&](int to) { return count_of(me, to, usual_count); });
  const auto received = counts(world, [&](int from) { return count_of(from, me, usual_count); });

  expect("all_gather_v", message(me, 0, shares[me]),
         joined(world, [&](int from) { return message(from, 0, shares[from]); }),
         [&](int* in, int* out) { comm.all_gather_v(in, out, shares, kType, rank.stream); });
  expect("reduce_scatter_v", joined(world, [&](int to) { return message(me, to, shares[to]); }),
         sum_for(me, world, shares[me]),
         [&](int* in, int* out) { comm.reduce_scatter_v(in, out, shares, kType, rank.stream); });
  expect(
      "all_to_all_v", joined(world, [&](int to) { return message(me, to, sent[to]); }),
      joined(world, [&](int from) { return message(from, me, received[from]); }),
      [&](int* in, int* out) { comm.all_to_all_v(in, sent, out, received, kType, rank.stream); });

  const std::size_t count = usual_count;
  const auto on_root = [&](int* buffer) { return me == root ? buffer : nullptr; };
  expect(
      "reduce", message(me, 0, count), sum_for(0, world, me == root ? count : 0),
      [&](int* in, int* out) { comm.reduce(in, on_root(out), count, kType, root, rank.stream); });
  expect(
      "gather", message(me, 0, count),
      joined(me == root ? world : 0, [&](int from) { return message(from, 0, count); }),
      [&](int* in, int* out) { comm.gather(in, on_root(out), count, kType, root, rank.stream); });
  expect("scatter", joined(world, [&](int to) { return message(me, to, count); }),
         message(root, me, count), [&](int* in, int* out) {
           comm.scatter(on_root(in), out, count, kType, root, rank.stream);
         });
}

}  // namespace jitccl::test

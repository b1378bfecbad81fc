#include "tools/harness/workload.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "runtime/ops/names.hpp"
#include "runtime/ops/operation.hpp"
#include "templates/abi.cuh"

namespace jitccl::harness {
namespace {

/// Inputs repeat after this many elements, which makes gigabytes cheap to check. It is a prime, so
/// data that lands a whole number of packs, blocks or slices astray still shows.
constexpr std::size_t kPeriod = 30011;

Content periodic(std::size_t count, DType dtype, const std::function<Bits(std::size_t)>& at) {
  const std::size_t size = size_of(dtype);
  std::vector<std::byte> period(std::min(count, kPeriod) * size);
  for (std::size_t i = 0; i * size < period.size(); ++i) {
    const Bits bits = at(i);
    std::memcpy(&period[i * size], &bits, size);
  }
  return [period = std::move(period)](std::size_t offset, std::span<std::byte> part) {
    while (!part.empty()) {
      const std::size_t start = offset % period.size();
      const std::size_t run = std::min(part.size(), period.size() - start);
      std::memcpy(part.data(), &period[start], run);
      part = part.subspan(run);
      offset += run;
    }
  };
}

Content input_of(const Call& call, int rank, std::uint64_t seed) {
  return periodic(call.count, call.dtype,
                  [&](std::size_t i) { return element(seed, rank, i, call.dtype, call.data); });
}

Content reduction_of(const Call& call, int world, std::uint64_t seed) {
  return periodic(call.count, call.dtype, [&](std::size_t i) {
    std::array<Bits, kMaxRanks> column{};
    for (int rank = 0; rank < world; ++rank) {
      column[rank] = element(seed, rank, i, call.dtype, call.data);
    }
    return reduce(std::span(column).first(world), call.dtype, call.reduce);
  });
}

}  // namespace

std::string describe(const Call& call) {
  constexpr std::array kBuffers{"plain", "registered", "registered input", "registered output",
                                "plain VMM"};
  return fmt::format("{} of {} {}, {}, {}, {}{}{}{}", operation(call.op).name, call.count,
                     name(call.dtype), name(call.reduce), name(call.algorithm),
                     kBuffers[static_cast<int>(call.buffers)], call.in_place ? ", in place" : "",
                     call.offset != 0 ? ", unaligned" : "",
                     call.data == Data::awkward ? ", special values" : "");
}

Workload workload(const Call& call, int rank, int world) {
  const std::size_t bytes = call.count * size_of(call.dtype);
  Workload work;
  work.inputs = {{bytes, call.dtype, [=](auto seed) { return input_of(call, rank, seed); }}};
  work.outputs = {{bytes, call.dtype, [=](auto seed) { return reduction_of(call, world, seed); },
                   [=](Bits got, Bits expected) {
                     return is_nan(got, call.dtype) && is_nan(expected, call.dtype);
                   }}};
  if (call.in_place) work.outputs[0].overlays = {0, 0};
  work.enqueue = [=](Communicator& comm, auto inputs, auto outputs, Stream stream) {
    comm.all_reduce(inputs[0], outputs[0], call.count, call.dtype, stream,
                    {call.reduce, call.algorithm});
  };
  return work;
}

}  // namespace jitccl::harness

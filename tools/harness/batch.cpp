#include "tools/harness/batch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace jitccl::harness {
namespace {

constexpr std::size_t kGuardBytes = 256;
constexpr std::size_t kPieceBytes = 4 * kMiB;  ///< Host and device trade this much at a time.
constexpr std::uint32_t kPoison = std::to_integer<std::uint32_t>(kUntouched) * 0x01010101;

std::uint64_t seed_of(std::uint64_t batch_seed, std::size_t call, std::size_t calls) {
  return batch_seed * calls + call;
}

}  // namespace

Batch::Batch(Rank& rank, const std::vector<Call>& calls) : rank_(rank) {
  Topology topology = rank.engine.topology;
  topology.world = rank.world();
  for (const Call& call : calls) {
    lay_out(jobs_.emplace_back(call, workload(call, rank.index(), topology)), arena_bytes_);
  }
  if (std::ranges::count(calls, Op::send_recv, &Call::op) != 0 &&
      !rank.engine.kernels.has_link_kernels()) {
    rank.comm.prepare(Op::send_recv, DType::u8);
  }
  // Every rank takes the same steps, even if it alone needs no room in an arena.
  for (std::size_t& bytes : arena_bytes_) {
    bytes = static_cast<std::size_t>(std::ranges::max(rank.gather(static_cast<double>(bytes))));
  }
  if (arena_bytes_[registered] != 0) {
    registered_ = rank.comm.allocate(arena_bytes_[registered]);
    arenas_[registered] = Memory(Memory(), static_cast<std::byte*>(registered_.data()));
  }
  rank.engine.group.together("allocate test buffers", [&] {
    for (const auto& [arena, kind] :
         {std::pair(plain, Transport::ipc), {plain_vmm, Transport::vmm}}) {
      if (arena_bytes_[arena] == 0) continue;
      arenas_[arena] = rank.engine.device->allocate(arena_bytes_[arena], kind, MemoryUse::data);
    }
  });
  std::array<std::size_t, 3> used{};
  for (Job& job : jobs_) lay_out(job, used);
}

Batch::~Batch() {
  // Freeing waits for every kernel in the context, so no rank may be launching more meanwhile.
  try {
    // The peers are elsewhere, and would mistake these barriers for their own next ones.
    if (std::uncaught_exceptions() > exceptions_) {
      rank_.comm.abort();
      return;
    }
    rank_.barrier();
    arenas_ = {};
    rank_.barrier();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then no rank launches any more.
  }
}

void Batch::lay_out(Job& job, std::array<std::size_t, 3>& used) {
  const Buffers buffers = job.call.buffers;
  job.plots.clear();
  const auto place = [&](const Operand& operand, std::size_t bytes, bool shared) {
    Arena arena = buffers == Buffers::plain_vmm ? plain_vmm : plain;
    if (shared) arena = registered;
    const std::size_t skew = job.call.offset * (shared ? 1 : rank_.index() + 1);
    const std::size_t start =
        used[arena] + kGuardBytes + skew * std::max(size_of(operand.dtype), operand.alignment);
    used[arena] =
        (start + std::max(bytes, operand.room) + 2 * kGuardBytes) / kGuardBytes * kGuardBytes;
    return address(job.plots.emplace_back(arena, start, bytes));
  };

  job.inputs.assign(job.work.inputs.size(), nullptr);
  job.outputs.assign(job.work.outputs.size(), nullptr);
  std::vector<bool> placed(job.inputs.size());
  const bool shares_input = buffers == Buffers::registered || buffers == Buffers::registered_input;
  const bool shares_output =
      buffers == Buffers::registered || buffers == Buffers::registered_output;
  for (std::size_t i = 0; i < job.outputs.size(); ++i) {
    const Operand& output = job.work.outputs[i];
    if (!output.overlays) {
      job.outputs[i] = place(output, output.bytes, i == 0 && shares_output);
      continue;
    }
    const auto [input, shift] = *output.overlays;
    std::byte* const start = place(output, std::max(output.bytes, job.work.inputs[input].bytes),
                                   i == 0 && (shares_input || shares_output));
    if (start != nullptr) {
      job.inputs[input] = start + std::max<std::ptrdiff_t>(-shift, 0);
      job.outputs[i] = start + std::max<std::ptrdiff_t>(shift, 0);
    }
    placed[input] = true;
  }
  for (std::size_t i = 0; i < job.inputs.size(); ++i) {
    const Operand& input = job.work.inputs[i];
    if (!placed[i]) job.inputs[i] = place(input, input.bytes, i == 0 && shares_input);
  }
}

std::byte* Batch::address(const Plot& plot) const {
  return arenas_[plot.arena] ? arenas_[plot.arena].get() + plot.start : nullptr;
}

std::array<std::span<std::byte>, 3> Batch::memory() const {
  std::array<std::span<std::byte>, 3> all;
  for (const Arena arena : {plain, registered, plain_vmm})
    all.at(arena) = {arenas_[arena].get(), arena_bytes_[arena]};
  return all;
}

void Batch::load(std::uint64_t seed) {
  seed_ = seed;
  Device& device = *rank_.engine.device;
  for (const Arena arena : {plain, registered, plain_vmm}) {
    if (arena_bytes_[arena] == 0) continue;
    device.fill(arenas_[arena].get(), kPoison, arena_bytes_[arena] / 4, rank_.stream);
  }
  std::vector<std::byte> piece;
  for (std::size_t call = 0; call < size(); ++call) {
    for (std::size_t i = 0; i < jobs_[call].inputs.size(); ++i) {
      const Operand& input = jobs_[call].work.inputs[i];
      if (input.bytes == 0) continue;
      const Content content = input.content(seed_of(seed, call, size()));
      for (std::size_t at = 0; at < input.bytes; at += kPieceBytes) {
        piece.resize(std::min(kPieceBytes, input.bytes - at));
        content(at, piece);
        device.copy(static_cast<std::byte*>(jobs_[call].inputs[i]) + at, piece.data(), piece.size(),
                    rank_.stream);
        device.synchronize(rank_.stream);
      }
    }
  }
  device.synchronize(rank_.stream);
  rank_.barrier();
}

void Batch::enqueue(std::size_t call, Stream stream) {
  jobs_[call].work.enqueue(rank_.comm, jobs_[call].inputs, jobs_[call].outputs, stream);
}

void Batch::enqueue() {
  for (std::size_t call = 0; call < size(); ++call) enqueue(call, rank_.stream);
}

void Batch::rehearse() {
  for (std::size_t call = 0; call < size(); ++call) {
    if (jobs_[call].work.needs_rehearsal) enqueue(call, rank_.stream);
  }
  rank_.comm.synchronize(rank_.stream);
}

void Batch::scribble(std::size_t call, Stream stream) {
  const Job& job = jobs_[call];
  if (job.call.in_place || job.call.offset != 0 || job.inputs.empty()) return;
  const std::size_t words = job.work.inputs[0].bytes / 4;
  if (words != 0) rank_.engine.device->fill(job.inputs[0], kPoison, words, stream);
}

void Batch::download(std::span<std::byte> to, const void* from) {
  rank_.engine.device->copy(to.data(), from, to.size(), rank_.stream);
  rank_.engine.device->synchronize(rank_.stream);
}

std::size_t Batch::count_touched_guards(const Plot& plot) {
  std::array<std::byte, 2 * kGuardBytes> guards{};
  download(std::span(guards).first(kGuardBytes), address(plot) - kGuardBytes);
  download(std::span(guards).last(kGuardBytes), address(plot) + plot.bytes);
  return guards.size() - std::ranges::count(guards, kUntouched);
}

std::size_t Batch::count_wrong(const Operand& output, const Content& content, const void* data,
                               std::string& first) {
  const std::size_t element_bytes = size_of(output.dtype);
  std::vector<std::byte> got;
  std::vector<std::byte> expected;
  std::size_t wrong = 0;
  for (std::size_t at = 0; at < output.bytes; at += kPieceBytes) {
    got.resize(std::min(kPieceBytes, output.bytes - at));
    expected.resize(got.size());
    download(got, static_cast<const std::byte*>(data) + at);
    content(at, expected);
    if (std::memcmp(got.data(), expected.data(), got.size()) == 0) continue;
    for (std::size_t byte = 0; byte < got.size(); byte += element_bytes) {
      Bits is = 0;
      Bits should = 0;
      std::memcpy(&is, &got[byte], element_bytes);
      std::memcpy(&should, &expected[byte], element_bytes);
      if (is == should || (output.tolerates && output.tolerates(is, should))) continue;
      if (wrong++ != 0) continue;
      first =
          fmt::format("element {} is {:#x}, not {:#x}", (at + byte) / element_bytes, is, should);
    }
  }
  return wrong;
}

std::vector<Mistake> Batch::verify() {
  rank_.comm.synchronize(rank_.stream);
  return compare([&](const Operand& output, std::size_t call) {
    return output.content(seed_of(seed_, call, size()));
  });
}

std::vector<Mistake> Batch::verify_poison() {
  rank_.engine.device->synchronize(rank_.stream);
  return compare([&](const Operand& output, std::size_t /*call*/) -> Content {
    const std::byte value{poison_of(rank_.engine.topology.family, nullptr, 0, output.dtype).value};
    return [value](std::size_t /*at*/, std::span<std::byte> to) { std::ranges::fill(to, value); };
  });
}

std::vector<Mistake> Batch::compare(
    const std::function<Content(const Operand&, std::size_t)>& expected) {
  std::vector<Mistake> mistakes;
  for (std::size_t call = 0; call < size(); ++call) {
    const Job& job = jobs_[call];
    std::string first = "guard bytes were overwritten";
    std::size_t wrong = 0;
    for (const Plot& plot : job.plots) wrong += count_touched_guards(plot);
    for (std::size_t i = 0; i < job.outputs.size(); ++i) {
      const Operand& output = job.work.outputs[i];
      if (output.bytes == 0) continue;
      wrong += count_wrong(output, expected(output, call), job.outputs[i], first);
    }
    if (wrong == 0) continue;
    mistakes.push_back({call, wrong,
                        fmt::format("{}: {} wrong on rank {} of {}; {}", describe(job.call), wrong,
                                    rank_.index(), rank_.world(), first)});
  }
  return mistakes;
}

std::vector<Mistake> Batch::run(std::uint64_t seed, bool in_graph) {
  if (!in_graph) {
    load(seed);
    enqueue();
    return verify();
  }
  rehearse();
  const Queue::Replay replay = rank_.queue->capture([&] { enqueue(); });
  std::vector<Mistake> mistakes;
  for (const std::uint64_t round : {seed, ~seed}) {
    load(round);
    replay();
    std::ranges::move(verify(), std::back_inserter(mistakes));
  }
  rank_.barrier();
  return mistakes;
}

}  // namespace jitccl::harness

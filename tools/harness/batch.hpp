#pragma once

#include <array>
#include <exception>
#include <string>
#include <vector>

#include "tools/harness/ranks.hpp"
#include "tools/harness/workload.hpp"

namespace jitccl::harness {

struct Mistake {
  std::size_t call;   ///< Its index in the batch.
  std::size_t wrong;  ///< Elements, and guard bytes.
  std::string text;
};

/// Calls with buffers of their own, to be run back to back and then checked against the reference.
/// Making and destroying one are collective.
class Batch {
 public:
  Batch(Rank& rank, const std::vector<Call>& calls);
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;
  ~Batch();

  [[nodiscard]] std::size_t size() const { return jobs_.size(); }
  [[nodiscard]] const Workload& work(std::size_t call) const { return jobs_[call].work; }
  [[nodiscard]] std::span<void* const> inputs(std::size_t call) const { return jobs_[call].inputs; }
  [[nodiscard]] std::span<void* const> outputs(std::size_t call) const {
    return jobs_[call].outputs;
  }
  /// All buffers and guard bytes. Each arena has one size on all ranks.
  [[nodiscard]] std::array<std::span<std::byte>, 3> memory() const;
  /// Collective: poisons the outputs and the guard bytes around them, and writes fresh inputs.
  void load(std::uint64_t seed);
  void enqueue(std::size_t call, Stream stream);
  /// Enqueues every call on the rank's stream.
  void enqueue();
  /// Runs the GEMMs once, as their workspace cannot grow during a capture. It spoils the outputs.
  void rehearse();
  /// Enqueues junk over a call's input, as a caller may once the call is over.
  void scribble(std::size_t call, Stream stream);
  /// Waits for the rank's stream, and compares every output and guard byte.
  std::vector<Mistake> verify();
  /// Does what `verify` does after a failure, when every output must be poisoned.
  std::vector<Mistake> verify_poison();

  /// Loads, runs and verifies. A graph is captured once and replayed with two sets of inputs.
  std::vector<Mistake> run(std::uint64_t seed, bool in_graph = false);

 private:
  enum Arena { plain, registered, plain_vmm };
  /// A buffer, or an input and an output that overlap, between guard bytes.
  struct Plot {
    Arena arena;
    std::size_t start;
    std::size_t bytes;
  };
  struct Job {
    Call call;
    Workload work;
    std::vector<Plot> plots;
    std::vector<void*> inputs;
    std::vector<void*> outputs;
  };

  /// Gives the job's buffers their places, which are final once the arenas exist.
  void lay_out(Job& job, std::array<std::size_t, 3>& used);
  [[nodiscard]] std::byte* address(const Plot& plot) const;
  std::vector<Mistake> compare(const std::function<Content(const Operand&, std::size_t)>& expected);
  std::size_t count_wrong(const Operand& output, const Content& content, const void* data,
                          std::string& first);
  std::size_t count_touched_guards(const Plot& plot);
  void download(std::span<std::byte> to, const void* from);

  Rank& rank_;
  std::vector<Job> jobs_;
  Buffer registered_;
  std::array<Memory, 3> arenas_;
  std::array<std::size_t, 3> arena_bytes_{};
  std::uint64_t seed_ = 0;
  int exceptions_ = std::uncaught_exceptions();
};

}  // namespace jitccl::harness

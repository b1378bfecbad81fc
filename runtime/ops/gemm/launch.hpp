#pragma once

#include "runtime/dispatch/custom/binding.hpp"
#include "runtime/dispatch/gemm/problem.hpp"
#include "runtime/engine/engine.hpp"
#include "templates/gemm_abi.cuh"

namespace jitccl::gemm {

/// The arguments of one GEMM kernel, as they are put together, and its launch.
class KernelLaunch {
 public:
  /// For a plain GEMM from the caller's input to the caller's output. Only one that `finishes`
  /// applies the bias and the epilogue. Throws if the epilogue's arguments are wrong.
  KernelLaunch(Engine& engine, const Problem& call, const Tensors& tensors, const Plan& plan,
               bool finishes);

  /// Gets the kernel, with the other ranks.
  void load();
  /// Gets it with no other rank, where that is safe.
  void load_alone();

  void read_from(Extent input);
  void scale_by(Extent input_blocks);
  void write_to(Extent output);

  /// Makes what comes next on `stream` follow the communicator's calls on other streams.
  void follow(Stream stream);
  /// A kernel that is `ordered` follows the communicator's calls on other streams.
  void run_plain(Stream stream, bool ordered);
  /// `shared` is the gathered input or the output, if peers can reach it; `scratch` is the rest.
  void run_fused(const RegisteredSlice& shared, const RegisteredSlice& scratch, Stream stream);
  void run_push(Stream stream);

 private:
  void run_with_peers(u64 memory_mark, Stream stream);
  void lay_out_stages();
  void describe_matrices();
  void launch(Stream stream, bool counted);

  Engine& engine_;
  const Problem& call_;
  Plan plan_;
  custom::CodeRef code_;
  const Kernel* kernel_ = nullptr;
  GemmArgs args_{};
  std::array<Extent, Tensors::roles + kMaxSlots> extents_{};
  u64 epilogue_mark_ = 0;
};

/// The scratch memory that a fused kernel needs, beside the caller's registered buffer if any.
std::size_t fused_scratch_bytes(const Problem& call, bool has_shared_buffer);

}  // namespace jitccl::gemm

#pragma once

#include <cstdint>
#include <filesystem>
#include <jitccl/error.hpp>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/store.hpp"
#include "jit/kernel_spec.hpp"
#include "jit/templates.hpp"

namespace jitccl::jit {

/// Where the compilers are. The jit layer reads no environment; its caller fills this in.
struct Toolchain {
  std::optional<std::filesystem::path> nvrtc;          ///< JITCCL_NVRTC
  std::optional<std::filesystem::path> hiprtc;         ///< JITCCL_HIPRTC
  std::optional<std::filesystem::path> clang;          ///< JITCCL_CLANG
  std::optional<std::filesystem::path> cxx;            ///< JITCCL_CXX
  std::vector<std::filesystem::path> library_folders;  ///< After the dynamic loader's own places.
  std::vector<std::filesystem::path> program_folders;  ///< PATH, then other likely places.

  bool operator==(const Toolchain&) const = default;
};

struct Config {
  cache::Config cache;
  Toolchain toolchain;
  bool may_compile = true;
  Templates templates = embedded_templates();
  /// The version of the CUDA driver that is to load the kernels, as 12080 for 12.8. Compilers and
  /// cache entries that are too new for it are passed over. Zero stands for any driver.
  int cuda_version = 0;
};

struct Binary {
  std::string image;      ///< Machine code: a cubin, an AMD code object or a shared object.
  bool compiled = false;  ///< False if it came from a cache.
};

/// A compiler that was found.
struct CompilerInfo {
  std::string name;     ///< "NVRTC", "hipRTC", "clang" or "c++".
  std::string version;  ///< For people.
  std::filesystem::path path;
  std::string build;  ///< Identifies the exact build, wherever it is installed.
};

/// What a kernel's entry point takes of the GPU.
struct Resources {
  std::uint64_t registers = 0;         ///< A thread's; on AMD, vector and accumulation registers.
  std::uint64_t scalar_registers = 0;  ///< A wave's; AMD only.
  std::uint64_t shared_bytes = 0;      ///< A block's static shared memory, or LDS.
  std::uint64_t stack_bytes = 0;       ///< A thread's stack, or scratch.
  std::uint64_t spill_bytes = 0;       ///< A thread's registers that are spilled to memory.
  std::uint64_t scalar_spills = 0;     ///< Scalar registers kept in vector lanes; AMD only.
};

/// The kernel cannot be compiled, and filling the cache would not help: it has the kernel already.
class PassedOver : public Error {
 public:
  using Error::Error;
};

enum class Listing { source, expanded, ptx, assembly, key, resources };

/// Turns a KernelSpec into machine code, through the cache. Thread-safe. All Jits of a process
/// that have the same Toolchain share their compilers, so each is found and loaded once.
class Jit {
 public:
  explicit Jit(Config config);
  ~Jit();

  /// Where compiling is impossible or switched off, any compiler's cached build serves. Failing
  /// that, throws Error{cache_miss} if it is switched off, else the reason there is no compiler.
  /// Either error says so if a cache that has the kernel, or may have it, was passed over.
  Binary get(const KernelSpec& spec);
  /// The kernel as text for a person to read.
  std::string list(const KernelSpec& spec, Listing listing);
  /// For an NVIDIA target this compiles afresh, as only the compiler's log tells of spills.
  Resources resources(const KernelSpec& spec);
  /// The compiler that `get` would use. Throws, saying how to get one, if there is none.
  CompilerInfo compiler_for(const Target& target);

  [[nodiscard]] cache::Store& store();
  [[nodiscard]] std::uint64_t compiles() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace jitccl::jit

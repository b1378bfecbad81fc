#pragma once

#include <memory>
#include <string>
#include <vector>

#include "jit/generator.hpp"
#include "jit/jit.hpp"

namespace jitccl::jit {

struct Compilation {
  std::string image;  ///< Empty if the source did not compile.
  std::string log;
  std::string ptx;  ///< NVIDIA only.
};

/// One installed compiler, or the place where one is wanted. Thread-safe. Each method throws
/// Error{not_found} if it is missing, or Error{unsupported} if it cannot serve.
class Compiler {
 public:
  virtual ~Compiler() = default;

  /// Identifies the exact build. A cache hit needs no more, so this neither loads nor runs it.
  [[nodiscard]] virtual std::string build() const = 0;
  /// Makes sure that a driver of this version can load its code; see Config::cuda_version.
  virtual void check_fits(int /*cuda_version*/) const {}
  /// Loads it, and makes sure that it knows the target.
  [[nodiscard]] virtual CompilerInfo probe(const Target& target) const = 0;
  /// Only for a target that `probe` has accepted.
  [[nodiscard]] virtual Compilation compile(const Source& source, const Target& target) const = 0;
};

using Compilers = std::vector<std::unique_ptr<Compiler>>;

/// Every NVRTC that is installed, best first. Throws Error{not_found} if there is none.
Compilers find_nvrtcs(const Toolchain& toolchain);
/// Whether such a driver can load what a compiler has made, by its label in the cache:
/// "NVRTC 13.0".
bool driver_loads(int cuda_version, std::string_view label);
/// A sentence that says how to get an NVRTC for such a driver.
std::string nvrtc_advice(int cuda_version);

std::unique_ptr<Compiler> make_hiprtc(const Toolchain& toolchain);
std::unique_ptr<Compiler> make_host_cxx(const Toolchain& toolchain);
/// Every clang that is installed, best first. Throws Error{not_found} if there is none.
Compilers find_clangs(const Toolchain& toolchain);

/// The options that decide the code. They are the same for every compiler of a target, so that a
/// host with no compiler can work out the key's content half.
std::vector<std::string> compile_options(const Target& target);

}  // namespace jitccl::jit

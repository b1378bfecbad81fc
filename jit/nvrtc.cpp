#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "jit/build_id.hpp"
#include "jit/compiler.hpp"
#include "jit/files.hpp"
#include "jit/lazy.hpp"
#include "jit/rtc.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;
using Version = std::pair<int, int>;

class Nvrtc final : public Compiler {
 public:
  explicit Nvrtc(const Toolchain& toolchain)
      : search_{"NVRTC",
                {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"},
                "JITCCL_NVRTC",
                toolchain.nvrtc,
                toolchain.library_folders} {}

  std::string build() const override { return build_.get(); }

  CompilerInfo probe(const Target& target) const override {
    const auto [major, minor] = version();
    CompilerInfo info{"NVRTC", fmt::format("{}.{}", major, minor), path_.get(), build()};
    // C++20 came with 12.0.
    if (major < 12 || !knows(target)) {
      throw Error(ErrorCode::unsupported,
                  fmt::format("NVRTC {} ({}) is too old for {}, or there is no such processor. Set "
                              "JITCCL_NVRTC to a newer one (12.0 at least).",
                              info.version, info.path.string(), target.name()));
    }
    builtins_.get();
    return info;
  }

  Compilation compile(const Source& source, const Target& target) const override {
    std::vector<std::string> options = compile_options(target);
    options.emplace_back("--ptxas-options=-v");  // Logs the kernel's resources.
    // Leaves out declarations of the CUDA runtime, which take time to read and are not used.
    if (version() >= Version{12, 4}) options.emplace_back("--minimal");
    // Otherwise NVRTC starts the driver, in order to keep a second cache through it.
    if (version() >= Version{12, 9}) options.emplace_back("--no-cache");
    // NVRTC takes a generic lambda for host code, even inside a device function.
    if (source.has_users_text) options.emplace_back("--device-as-default-execution-space");
    const RtcProgram program(library_.get(), "nvrtc", source);
    if (!program.compile(options)) return {.log = program.text("ProgramLog")};
    return {program.bytes("CUBIN"), program.text("ProgramLog"), program.text("PTX")};
  }

 private:
  Version version() const {
    int (*get_version)(int*, int*) = nullptr;
    library_.get().bind(get_version, "nvrtcVersion");
    Version result;
    get_version(&result.first, &result.second);
    return result;
  }

  bool knows(const Target& target) const {
    int (*get_count)(int*) = nullptr;
    int (*get_archs)(int*) = nullptr;
    library_.get().bind(get_count, "nvrtcGetNumSupportedArchs");
    library_.get().bind(get_archs, "nvrtcGetSupportedArchs");
    int count = 0;
    get_count(&count);
    std::vector<int> archs(count);
    get_archs(archs.data());
    return std::ranges::any_of(archs, [&](int arch) {
      const std::string name = fmt::format("sm_{}", arch);
      return target.arch == name || target.arch == name + 'a';
    });
  }

  SharedLibrary open() const {
    LibrarySearch exact = search_;
    exact.chosen = path_.get();
    return SharedLibrary(exact);
  }

  /// NVRTC opens its builtins by soname, which fails in a folder that the loader does not search,
  /// unless they are loaded already.
  SharedLibrary open_builtins() const {
    const fs::path real = real_path(path_.get());
    const auto [major, minor] = version();
    const bool alt = real.filename().string().starts_with("libnvrtc.alt");
    const auto soname =
        fmt::format("libnvrtc-builtins{}.so.{}.{}", alt ? ".alt" : "", major, minor);
    LibrarySearch search{.what = "NVRTC's builtins",
                         .sonames = {soname},
                         .folders = {real.parent_path(), path_.get().parent_path()}};
    if (is_file(real.parent_path() / soname)) search.chosen = real.parent_path() / soname;
    return SharedLibrary(search);
  }

  LibrarySearch search_;
  Lazy<fs::path> path_{[this] { return locate_library(search_); }};
  Lazy<std::string> build_{[this] { return "NVRTC " + build_id(path_.get()).value_or(""); }};
  Lazy<SharedLibrary> library_{[this] { return open(); }};
  Lazy<SharedLibrary> builtins_{[this] { return open_builtins(); }};
};

}  // namespace

std::unique_ptr<Compiler> make_nvrtc(const Toolchain& toolchain) {
  return std::make_unique<Nvrtc>(toolchain);
}

}  // namespace jitccl::jit

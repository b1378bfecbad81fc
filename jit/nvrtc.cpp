#include <fmt/core.h>

#include <algorithm>
#include <charconv>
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

/// The number that follows the last `mark`, or zero.
int number_after(std::string_view text, std::string_view mark) {
  int number = 0;
  if (const std::size_t at = text.rfind(mark); at != std::string_view::npos) {
    std::from_chars(text.data() + at + mark.size(), text.data() + text.size(), number);
  }
  return number;
}

/// Within one major release, any driver loads any compiler's machine code.
bool fits(int major, int cuda_version) { return cuda_version == 0 || major <= cuda_version / 1000; }

class Nvrtc final : public Compiler {
 public:
  explicit Nvrtc(fs::path path) : path_(std::move(path)) {}

  void check_fits(int cuda_version) const override {
    if (cuda_version == 0) return;
    // The file's name usually tells, which spares a cache hit the loading.
    int major = number_after(real_path(path_).filename().string(), ".so.");
    if (major == 0) major = version().first;
    if (fits(major, cuda_version)) return;
    throw Error(
        ErrorCode::unsupported,
        fmt::format(
            "NVRTC {0} ({1}) makes code that needs a driver of CUDA {0}, but this one has {2}.{3}.",
            major, path_.string(), cuda_version / 1000, cuda_version % 1000 / 10));
  }

  std::string build() const override { return build_.get(); }

  CompilerInfo probe(const Target& target) const override {
    const auto [major, minor] = version();
    CompilerInfo info{"NVRTC", fmt::format("{}.{}", major, minor), path_, build()};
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

  /// NVRTC opens its builtins by soname, which fails in a folder that the loader does not search,
  /// unless they are loaded already.
  SharedLibrary open_builtins() const {
    const fs::path real = real_path(path_);
    const auto [major, minor] = version();
    const bool alt = real.filename().string().starts_with("libnvrtc.alt");
    const auto soname =
        fmt::format("libnvrtc-builtins{}.so.{}.{}", alt ? ".alt" : "", major, minor);
    LibrarySearch search{.what = "NVRTC's builtins",
                         .sonames = {soname},
                         .folders = {real.parent_path(), path_.parent_path()}};
    if (is_file(real.parent_path() / soname)) search.chosen = real.parent_path() / soname;
    return SharedLibrary(search);
  }

  fs::path path_;
  Lazy<std::string> build_{[this] { return "NVRTC " + build_id(path_).value_or(""); }};
  Lazy<SharedLibrary> library_{
      [this] { return SharedLibrary({.what = "NVRTC", .chosen = path_}); }};
  Lazy<SharedLibrary> builtins_{[this] { return open_builtins(); }};
};

}  // namespace

Compilers find_nvrtcs(const Toolchain& toolchain) {
  Compilers all;
  for (const fs::path& file : locate_libraries({"NVRTC",
                                                {"libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"},
                                                "JITCCL_NVRTC",
                                                toolchain.nvrtc,
                                                toolchain.library_folders})) {
    all.push_back(std::make_unique<Nvrtc>(file));
  }
  return all;
}

bool driver_loads(int cuda_version, std::string_view label) {
  return fits(number_after(label, "NVRTC "), cuda_version);
}

std::string nvrtc_advice(int cuda_version) {
  if (!fits(12, cuda_version)) return "jitccl needs a driver of CUDA 12 or later.";
  return fmt::format("This installs an NVRTC{}: pip install {}",
                     cuda_version == 0 ? "" : " that suits the driver",
                     fits(13, cuda_version) ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12");
}

}  // namespace jitccl::jit

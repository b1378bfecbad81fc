#include <fmt/core.h>

#include <mutex>

#include "cache/key.hpp"
#include "jit/build_id.hpp"
#include "jit/compiler.hpp"
#include "jit/files.hpp"
#include "jit/lazy.hpp"
#include "jit/rtc.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;

/// hipRTC is a thin layer; the compiler proper is comgr, which it opens by soname.
class Hiprtc final : public Compiler {
 public:
  explicit Hiprtc(const Toolchain& toolchain)
      : search_{"hipRTC",
                {"libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"},
                "JITCCL_HIPRTC",
                toolchain.hiprtc,
                toolchain.library_folders} {}

  std::string build() const override { return build_.get(); }

  CompilerInfo probe(const Target& target) const override {
    // hiprtcVersion gives one answer for many releases; the file's name tells them apart.
    const std::string file = real_path(path_.get()).filename();
    const std::size_t suffix = file.find(".so.");
    CompilerInfo info{"hipRTC", suffix == std::string::npos ? "unknown" : file.substr(suffix + 4),
                      path_.get(), build()};
    (void)library_.get().require("hiprtcCompileProgram");
    if (is_before_6_3(info.version) || !knows(target) || !has_builtins(target)) {
      throw Error(
          ErrorCode::unsupported,
          fmt::format(
              "hipRTC {} ({}) is too old for {}. Set JITCCL_HIPRTC to a newer one (6.3 at least).",
              info.version, info.path.string(), target.name()));
    }
    return info;
  }

  Compilation compile(const Source& source, const Target& target) const override {
    std::vector<std::string> options = compile_options(target);
    options.emplace_back("--hiprtc-no-builtin-header");  // It takes most of the time.
    // comgr compiles one source at a time anyway, and hipRTC promises no thread safety.
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    const RtcProgram program(library_.get(), "hiprtc", source);
    if (!program.compile(options)) return {.log = program.text("ProgramLog")};
    return {program.bytes("Code"), program.text("ProgramLog")};
  }

 private:
  /// These lack an option that jitccl needs, and some builds of them end the process in a compile.
  static bool is_before_6_3(std::string_view version) {
    return version.starts_with("5.") || version.starts_with("6.0.") ||
           version.starts_with("6.1.") || version.starts_with("6.2.");
  }

  /// Releases of one number are built on different LLVMs, and the templates need that of mid-2024.
  bool has_builtins(const Target& target) const {
    const std::scoped_lock lock(probing_);
    if (!has_builtins_) {
      const Source source{
          .file = "probe.cu",
          .expanded =
              "static_assert(__has_builtin(__builtin_amdgcn_make_buffer_rsrc) &&\n"
              "              __has_builtin(__builtin_amdgcn_raw_buffer_load_b128) &&\n"
              "              __has_builtin(__builtin_readsteadycounter) &&\n"
              "              __has_builtin(__scoped_atomic_load_n));\n"
              "extern \"C\" __attribute__((global)) void probe() {}\n"};
      has_builtins_ = !compile(source, target).image.empty();
    }
    return *has_builtins_;
  }

  /// hipRTC crashes on a target that comgr does not list.
  bool knows(const Target& target) const {
    int (*get_count)(std::size_t*) = nullptr;
    int (*get_name)(std::size_t, const char**) = nullptr;
    comgr_.get().bind(get_count, "amd_comgr_get_isa_count");
    comgr_.get().bind(get_name, "amd_comgr_get_isa_name");
    std::size_t count = 0;
    get_count(&count);
    for (std::size_t i = 0; i < count; ++i) {
      const char* isa = nullptr;
      if (get_name(i, &isa) == 0 && isa == "amdgcn-amd-amdhsa--" + target.arch) return true;
    }
    return false;
  }

  /// The comgr that hipRTC will get: one already loaded, else its neighbour, else the loader's.
  fs::path locate_comgr() const {
    const fs::path folder = real_path(path_.get()).parent_path();
    std::vector<std::string> sonames{"libamd_comgr.so.3", "libamd_comgr.so.2"};
    const auto is_beside = [&](const std::string& soname) { return is_file(folder / soname); };
    if (is_beside(sonames[0]) == is_beside(sonames[1])) {
      if (InputFile(path_.get()).read().find(sonames[1]) != std::string::npos)
        sonames = {sonames[1]};
    } else {
      std::erase_if(sonames, std::not_fn(is_beside));
    }
    LibrarySearch search{.what = "hipRTC's comgr", .sonames = sonames, .folders = {folder}};
    search.chosen = loaded_library(sonames[0]);
    if (!search.chosen && is_beside(sonames[0])) search.chosen = folder / sonames[0];
    return locate_library(search);
  }

  std::string identify() const {
    return "hipRTC " + cache::digest({build_id(path_.get()).value_or(""),
                                      build_id(comgr_path_.get()).value_or("")})
                           .hex();
  }

  SharedLibrary open(const fs::path& file) const {
    LibrarySearch exact = search_;
    exact.chosen = file;
    return SharedLibrary(exact);
  }

  LibrarySearch search_;
  mutable std::mutex probing_;
  mutable std::optional<bool> has_builtins_;
  Lazy<fs::path> path_{[this] { return locate_library(search_); }};
  Lazy<fs::path> comgr_path_{[this] { return locate_comgr(); }};
  Lazy<std::string> build_{[this] { return identify(); }};
  Lazy<SharedLibrary> library_{[this] { return open(path_.get()); }};
  Lazy<SharedLibrary> comgr_{[this] { return open(comgr_path_.get()); }};
};

}  // namespace

std::unique_ptr<Compiler> make_hiprtc(const Toolchain& toolchain) {
  return std::make_unique<Hiprtc>(toolchain);
}

}  // namespace jitccl::jit

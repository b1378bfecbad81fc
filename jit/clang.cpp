#include <fmt/core.h>

#include <charconv>
#include <set>

#include "cache/key.hpp"
#include "jit/build_id.hpp"
#include "jit/compiler.hpp"
#include "jit/files.hpp"
#include "jit/lazy.hpp"
#include "jit/process.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

namespace fs = std::filesystem;

class Clang final : public Compiler {
 public:
  explicit Clang(fs::path path) : path_(std::move(path)) {}

  std::string build() const override { return build_.get(); }

  CompilerInfo probe(const Target& /*target*/) const override {
    return {"clang", version_.get(), path_, build()};
  }

  Compilation compile(const Source& source, const Target& target) const override {
    const TempFolder folder;
    const fs::path image = folder.path() / "kernel.hsaco";
    std::vector<std::string> arguments = compile_options(target);
    // clang otherwise derives a symbol's name from the temporary path.
    arguments.insert(arguments.end(),
                     {"-x", "hip", "--offload-device-only", "--no-gpu-bundle-output", "-nogpuinc",
                      "-nogpulib", "-fuse-cuid=none", "-fno-crash-diagnostics", "-o", image,
                      folder.write(source.file, source.expanded)});
    const ProcessResult result = run_process(path_, std::move(arguments));
    return {result.succeeded ? InputFile(image).read() : "", result.output};
  }

 private:
  std::string ask(const std::string& option) const {
    const std::string output = run_process(path_, {option}, std::chrono::seconds(30)).output;
    std::string_view rest = output;
    return std::string(text::take_line(rest));
  }

  std::string identify() const {
    const auto id = build_id(path_);
    if (id && real_path(path_).filename().string().starts_with("clang")) return "clang " + *id;
    // A wrapper, such as amdclang or a script, stays the same when the compiler behind it changes.
    return "clang " + cache::digest({id ? *id : InputFile(path_).read(), banner_.get()}).hex();
  }

  /// Returns the version of a clang that is fit for use.
  std::string examine() const {
    constexpr std::string_view kMark = "clang version ";
    const std::string& banner = banner_.get();
    const std::size_t mark = banner.find(kMark);
    std::string version = mark == std::string::npos ? "" : banner.substr(mark + kMark.size());
    version = version.substr(0, version.find(' '));
    int major = 0;
    std::from_chars(version.data(), version.data() + version.size(), major);
    if (major < kOldestLlvm) {
      throw Error(
          ErrorCode::unsupported,
          fmt::format("{} is not clang {} or later: it says {}. Install clang-{} and "
                      "lld-{}, or set JITCCL_CLANG.",
                      path_.string(), kOldestLlvm, text::quote(banner), kOldestLlvm, kOldestLlvm));
    }
    if (!is_file(ask("-print-prog-name=lld"))) {
      throw Error(ErrorCode::not_found,
                  fmt::format("{} needs the linker lld. Install lld-{}.", path_.string(), major));
    }
    return version;
  }

  fs::path path_;
  Lazy<std::string> banner_{[this] { return ask("--version"); }};
  Lazy<std::string> build_{[this] { return identify(); }};
  Lazy<std::string> version_{[this] { return examine(); }};
};

}  // namespace

Compilers find_clangs(const Toolchain& toolchain) {
  std::vector<std::string> names = llvm_program_names("clang");
  names.emplace_back("amdclang");
  std::vector<fs::path> folders = toolchain.program_folders;
  if (const auto& chosen = toolchain.clang; chosen && is_folder(*chosen)) {
    folders = {*chosen, *chosen / "bin"};
  } else if (chosen) {
    names = {chosen->filename()};
    if (chosen->has_parent_path()) folders = {chosen->parent_path()};
  }

  Compilers clangs;
  std::set<fs::path> seen;
  for (const fs::path& program : find_programs(names, folders)) {
    if (seen.insert(real_path(program)).second) clangs.push_back(std::make_unique<Clang>(program));
  }
  if (!clangs.empty()) return clangs;
  if (toolchain.clang) {
    throw Error(ErrorCode::not_found,
                fmt::format("Cannot find clang. Tried {}. Correct or unset JITCCL_CLANG.",
                            toolchain.clang->string()));
  }
  throw Error(ErrorCode::not_found,
              fmt::format("Cannot find clang {0} or later. Tried {1}. Install clang-{0} and "
                          "lld-{0}, or set JITCCL_CLANG to its file.",
                          kOldestLlvm, list_paths(folders)));
}

}  // namespace jitccl::jit

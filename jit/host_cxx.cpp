// The host's C++ compiler, which builds kernels for the simulator as shared objects.

#include <fmt/core.h>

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

class HostCxx final : public Compiler {
 public:
  explicit HostCxx(Toolchain toolchain) : toolchain_(std::move(toolchain)) {}

  std::string build() const override { return build_.get(); }

  CompilerInfo probe(const Target& /*target*/) const override {
    return {"c++", version_.get(), path_.get(), build()};
  }

  Compilation compile(const Source& source, const Target& target) const override {
    const TempFolder folder;
    const fs::path image = folder.path() / "kernel.so";
    std::vector<std::string> arguments = compile_options(target);
    arguments.insert(arguments.end(), {"-pipe", "-x", "c++", "-o", image,
                                       folder.write(source.file, source.expanded)});
    const ProcessResult result = run_process(path_.get(), std::move(arguments));
    return {result.succeeded ? InputFile(image).read() : "", result.output};
  }

 private:
  fs::path find() const {
    std::vector<std::string> names{"c++", "g++", "clang++"};
    std::vector<fs::path> folders = toolchain_.program_folders;
    const auto& chosen = toolchain_.cxx;
    if (chosen && is_folder(*chosen)) {
      folders = {*chosen, *chosen / "bin"};
    } else if (chosen) {
      names = {chosen->filename()};
      if (chosen->has_parent_path()) folders = {chosen->parent_path()};
    }
    const auto found = find_programs(names, folders);
    if (!found.empty()) return found.front();
    throw Error(ErrorCode::not_found,
                chosen ? fmt::format("Cannot find a C++ compiler. Tried {}. Correct or unset "
                                     "JITCCL_CXX.",
                                     chosen->string())
                       : fmt::format("Cannot find a C++ compiler. Tried {}. Install g++, or set "
                                     "JITCCL_CXX to a C++20 compiler.",
                                     list_paths(folders)));
  }

  std::string ask(const std::string& option) const {
    const ProcessResult result = run_process(path_.get(), {option}, std::chrono::seconds(30));
    if (result.succeeded) return std::string(text::trim(result.output));
    throw Error(ErrorCode::unsupported,
                fmt::format("{} is neither g++ nor clang++: to {} it says {}. Set JITCCL_CXX.",
                            path_.get().string(), option, text::quote(result.output)));
  }

  std::string identify() const {
    const auto id = build_id(path_.get());
    const std::string name = real_path(path_.get()).filename();
    if (id && (name.find("g++") != std::string::npos || name.starts_with("clang"))) {
      return "c++ " + *id;
    }
    // A wrapper, such as ccache, stays the same when the compiler behind it changes.
    return "c++ " +
           cache::digest({id ? *id : InputFile(path_.get()).read(), ask("--version")}).hex();
  }

  Toolchain toolchain_;
  Lazy<fs::path> path_{[this] { return find(); }};
  Lazy<std::string> build_{[this] { return identify(); }};
  Lazy<std::string> version_{[this] { return ask("-dumpversion"); }};
};

}  // namespace

std::unique_ptr<Compiler> make_host_cxx(const Toolchain& toolchain) {
  return std::make_unique<HostCxx>(toolchain);
}

}  // namespace jitccl::jit

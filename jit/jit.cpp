#include "jit/jit.hpp"

#include <fmt/core.h>
#include <fmt/ranges.h>

#include <atomic>
#include <jitccl/error.hpp>

#include "jit/compiler.hpp"
#include "jit/inspect.hpp"
#include "jit/lazy.hpp"
#include "jit/shared_by_key.hpp"
#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

/// Changes when an entry's meaning does, in a way that the other inputs of its key do not show.
constexpr std::string_view kKeyVersion = "jitccl kernel 1";

std::string option_line(const Target& target) {
  return fmt::format("{}", fmt::join(compile_options(target), " "));
}

cache::Digest content_of(const Source& source, const Target& target) {
  return cache::digest({kKeyVersion, target.code_name(), option_line(target), source.expanded});
}

cache::Key key_of(const cache::Digest& content, const Compiler& compiler) {
  return {content, cache::digest({compiler.build()})};
}

std::string describe_obstacle(std::string_view kernel, const cache::Obstacle& obstacle) {
  return fmt::format(
      "{0} {1} in the cache {2}, which was passed over: {3}. To have it used, make it yours or "
      "root's, and run: chmod -R a+rX,go-w {2}",
      kernel, obstacle.has_entry ? "is" : "may be", obstacle.root.string(), obstacle.reason);
}

/// Why each compiler that was tried could not serve.
class Refusals {
 public:
  /// Runs `step`. Keeps what it throws if that only rules out one compiler.
  template <class Step>
  void attempt(const Step& step) {
    try {
      step();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found && error.code() != ErrorCode::unsupported) throw;
      if (error.code() == ErrorCode::unsupported) code_ = error.code();
      add(error.what());
    }
  }
  void add(std::string_view line) { reasons_ += fmt::format("\n  {}", line); }

  [[nodiscard]] Error error(const Target& target) const {
    return {code_, fmt::format("No compiler for {}:{}", target.name(), reasons_)};
  }

 private:
  ErrorCode code_ = ErrorCode::not_found;
  std::string reasons_;
};

/// The compilers of a toolchain. Each is looked for at its first use.
struct Installed {
  explicit Installed(Toolchain where) : toolchain(std::move(where)) {}

  Toolchain toolchain;
  Lazy<Compilers> nvrtcs{[this] { return find_nvrtcs(toolchain); }};
  std::unique_ptr<Compiler> hiprtc = make_hiprtc(toolchain);
  std::unique_ptr<Compiler> host_cxx = make_host_cxx(toolchain);
  Lazy<Compilers> clangs{[this] { return find_clangs(toolchain); }};
};

}  // namespace

struct Jit::State {
  explicit State(Config settings) : config(std::move(settings)), store(config.cache) {}

  /// Calls `use` on the target's compilers, best first, until it returns true.
  template <class Use>
  void try_compilers(const Target& target, Refusals& refusals, const Use& use) const {
    bool done = false;
    const auto offer = [&](const Compiler& compiler) {
      if (!done)
        refusals.attempt([&] {
          compiler.check_fits(config.cuda_version);
          done = use(compiler);
        });
    };
    if (target.is_simulated) {
      offer(*installed->host_cxx);
      return;
    }
    const bool nvidia = vendor(target.family) == Vendor::nvidia;
    if (!nvidia) offer(*installed->hiprtc);
    if (done) return;
    refusals.attempt([&] {
      for (const auto& one : (nvidia ? installed->nvrtcs : installed->clangs).get()) offer(*one);
    });
    if (nvidia) refusals.add(nvrtc_advice(config.cuda_version));
  }

  [[nodiscard]] const Compiler& compiler_for(const Target& target) const {
    Refusals refusals;
    const Compiler* chosen = nullptr;
    try_compilers(target, refusals, [&](const Compiler& compiler) {
      (void)compiler.probe(target);
      chosen = &compiler;
      return true;
    });
    if (chosen == nullptr) throw refusals.error(target);
    return *chosen;
  }

  Compilation compile(const Compiler& compiler, const Source& source, const KernelSpec& spec) {
    const CompilerInfo info = compiler.probe(spec.target);
    Compilation result = compiler.compile(source, spec.target);
    if (result.image.empty()) {
      std::string what = spec.name;
      if (const auto& user = spec.user) {
        // An unclosed brace is only reported after the text has ended.
        what += fmt::format(" (the code at {}:{})", user->origin.file,
                            user->origin.first_line(user->text));
        result.log = relocate(result.log, user->text, user->origin);
      }
      throw Error(ErrorCode::compile_failed,
                  fmt::format("{} {} could not compile {} for {}:\n{}", info.name, info.version,
                              what, spec.target.name(), text::trim(result.log)));
    }
    ++compiles;
    return result;
  }

  /// For what only the compiler can tell, and the cache does not hold.
  Compilation compile_afresh(const KernelSpec& spec) {
    if (!config.may_compile) {
      throw Error(ErrorCode::cache_miss,
                  fmt::format("This listing of {} needs a compile, and compiling is switched off "
                              "(JITCCL_NO_COMPILE).",
                              spec.name));
    }
    return compile(compiler_for(spec.target), generate(spec, config.templates), spec);
  }

  cache::Entry make_entry(const Compiler& compiler, const Source& source, const KernelSpec& spec) {
    const CompilerInfo info = compiler.probe(spec.target);
    return {{{"op", spec.op},
             {"arch", spec.target.code_name()},
             {"kernel", spec.name},
             {"compiler", info.name + ' ' + info.version}},
            compile(compiler, source, spec).image};
  }

  [[nodiscard]] std::string describe_key(const Source& source, const Target& target) const {
    const cache::Digest content = content_of(source, target);
    std::string lines;
    const auto add = [&](std::string_view label, std::string_view value) {
      lines += fmt::format("{:<10}{}\n", label, value);
    };
    Refusals refusals;
    refusals.attempt([&] {
      const Compiler& compiler = compiler_for(target);
      const CompilerInfo info = compiler.probe(target);
      add("key", key_of(content, compiler).hex());
      add("compiler", fmt::format("{} (version {})", info.build, info.version));
    });
    if (lines.empty()) {
      add("key", content.hex());
      add("compiler", "none here; any compiler's build of this content serves");
    }
    add("content", content.hex());
    add("format", kKeyVersion);
    add("target", target.code_name());
    add("options", option_line(target));
    add("source", cache::digest({source.text}).hex() + ' ' + source.file);
    for (const std::string& file : source.includes) {
      add("template", cache::digest({config.templates.at(file)}).hex() + ' ' + file);
    }
    return lines;
  }

  Config config;
  cache::Store store;
  std::atomic<std::uint64_t> compiles = 0;
  std::shared_ptr<const Installed> installed =
      shared_by_key<Installed>(config.toolchain, config.toolchain);
};

Jit::Jit(Config config) : state_(std::make_unique<State>(std::move(config))) {}
Jit::~Jit() = default;

Binary Jit::get(const KernelSpec& spec) {
  State& state = *state_;
  const Source source = generate(spec, state.config.templates);
  const cache::Digest content = content_of(source, spec.target);
  std::optional<cache::Entry> entry;
  bool compiled = false;
  Refusals refusals;

  // Few hipRTCs may know the family, and to ask one is to load it. So a clang's entry is looked for
  // too before any compiler is probed.
  if (!state.config.may_compile || !capabilities(spec.target.family).is_widely_known) {
    Refusals ignored;
    state.try_compilers(spec.target, ignored, [&](const Compiler& compiler) {
      entry = state.store.find(key_of(content, compiler));
      return entry.has_value();
    });
  }
  if (!entry && state.config.may_compile) {
    state.try_compilers(spec.target, refusals, [&](const Compiler& compiler) {
      entry = state.store.find_or_make(key_of(content, compiler), [&] {
        cache::Entry made = state.make_entry(compiler, source, spec);
        compiled = true;
        return made;
      });
      return true;
    });
  }
  std::string too_new;
  const auto is_loadable = [&](const cache::Entry& found) {
    const auto label = found.labels.find("compiler");
    if (label == found.labels.end() || driver_loads(state.config.cuda_version, label->second))
      return true;
    too_new = label->second;
    return false;
  };
  if (!entry) entry = state.store.find_any(content, is_loadable);
  if (entry) return {std::move(entry->bytes), compiled};

  const std::string kernel = fmt::format("{} for {}", spec.name, spec.target.name());
  if (!too_new.empty()) {
    throw PassedOver(
        state.config.may_compile ? ErrorCode::unsupported : ErrorCode::cache_miss,
        fmt::format("The cache has {} only from {}, whose code this driver cannot load. Warm it "
                    "with an older NVRTC, which JITCCL_NVRTC names. {}",
                    kernel, too_new, nvrtc_advice(state.config.cuda_version)));
  }
  const auto obstacle = state.store.find_obstacle(content);
  const Error error =
      state.config.may_compile
          ? refusals.error(spec.target)
          : Error(ErrorCode::cache_miss,
                  obstacle ? "Compiling is switched off (JITCCL_NO_COMPILE)."
                           : kernel +
                                 " is not in the cache, and compiling is switched off "
                                 "(JITCCL_NO_COMPILE).");
  if (!obstacle) throw Error(error);
  const std::string message =
      fmt::format("{}\n{}", describe_obstacle(kernel, *obstacle), error.what());
  if (obstacle->has_entry) throw PassedOver(error.code(), message);
  throw Error(error.code(), message);
}

std::string Jit::list(const KernelSpec& spec, Listing listing) {
  const Source source = generate(spec, state_->config.templates);
  switch (listing) {
    case Listing::source:
      return source.text;
    case Listing::expanded:
      return source.expanded;
    case Listing::key:
      return state_->describe_key(source, spec.target);
    case Listing::assembly:
      return disassemble(get(spec).image, spec.target, state_->config.toolchain);
    case Listing::resources:
      return describe(resources(spec), vendor(spec.target.family));
    case Listing::ptx:
      break;
  }
  if (vendor(spec.target.family) != Vendor::nvidia || spec.target.is_simulated) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} has no PTX, which is NVIDIA's. List its assembly instead.",
                            spec.target.name()));
  }
  return state_->compile_afresh(spec).ptx;
}

Resources Jit::resources(const KernelSpec& spec) {
  if (spec.target.is_simulated) {
    throw Error(ErrorCode::invalid_argument,
                fmt::format("{} takes no resources of a GPU. Ask about {} instead.",
                            spec.target.name(), name(spec.target.family)));
  }
  if (vendor(spec.target.family) == Vendor::amd) {
    return resources_from_code_object(get(spec).image, spec.name);
  }
  Resources found = resources_from_ptxas_log(state_->compile_afresh(spec).log, spec.name);
  found.shared_bytes += spec.shared_bytes;
  return found;
}

CompilerInfo Jit::compiler_for(const Target& target) {
  return state_->compiler_for(target).probe(target);
}

cache::Store& Jit::store() { return state_->store; }
std::uint64_t Jit::compiles() const { return state_->compiles; }

}  // namespace jitccl::jit

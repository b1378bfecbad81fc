#pragma once

// The real compilers, for the tests that read their machine code.

#include <doctest/doctest.h>
#include <fmt/core.h>

#include <array>
#include <jitccl/error.hpp>

#include "runtime/base/environment.hpp"
#include "runtime/dispatch/operation.hpp"
#include "tests/support/skip.hpp"
#include "tests/support/temp_dir.hpp"
#include "tests/templates/rules.hpp"

namespace jitccl::test {

struct Compiler {
  std::string_view family;
  std::string_view name;
};
inline constexpr std::array kCompilers{Compiler{"sm80", "NVRTC"},    Compiler{"sm90", "NVRTC"},
                                       Compiler{"gfx942", "hipRTC"}, Compiler{"gfx942", "clang"},
                                       Compiler{"gfx1250", "clang"}, Compiler{"gfx950", "clang"}};

/// One compiler, and a copy of the templates that a test may change.
struct Bench {
  [[nodiscard]] bool amd() const { return vendor(target.family) == jit::Vendor::amd; }

  [[nodiscard]] Findings kernel(const Specialization& specialization) const {
    jit::Jit jit(config);
    const AlgorithmRow& method = operation(specialization.op).method(specialization.algorithm);
    const bool pushes = method.input == Path::mailbox || method.output == Path::mailbox;
    const bool has_data = specialization.op != Op::barrier;
    return check_kernel(jit, kernel_spec(target, canonical(specialization)),
                        {.has_data = has_data,
                         .mails = has_data && pushes && specialization.world > 1,
                         .stores_fp8 = specialization.op == Op::all_reduce_rmsnorm ||
                                       specialization.op == Op::moe_all_reduce_rmsnorm});
  }
  /// A kernel that is quick to compile.
  [[nodiscard]] Findings kernel(Algorithm algorithm = Algorithm::one_stage) const {
    return kernel({Op::all_reduce, algorithm, DType::f32, ReduceOp::sum, 2});
  }
  [[nodiscard]] Findings probes() const {
    jit::Config with_probes = config;
    const jit::KernelSpec spec = add_probes(with_probes.templates, target);
    jit::Jit jit(with_probes);
    return check_probes(jit, spec);
  }

  /// A copy in which every `from` in the primitives reads `to`.
  [[nodiscard]] Bench replacing(std::string_view from, std::string_view to) const {
    Bench mutant = *this;
    for (auto& [file, source] : mutant.config.templates) {
      if (!file.starts_with("arch/")) continue;
      for (std::size_t at = 0; (at = source.find(from, at)) != std::string::npos; at += to.size()) {
        source.replace(at, from.size(), to);
      }
    }
    REQUIRE_MESSAGE(mutant.config.templates != config.templates, "no primitive has ", from);
    return mutant;
  }
  /// A copy with `code` between the primitives and the algorithms.
  [[nodiscard]] Bench adding(std::string_view code) const {
    Bench mutant = *this;
    mutant.config.templates.at(fmt::format("arch/{}.cuh", name(target.family))) +=
        fmt::format("namespace jitccl {{\n{}\n}}\n", code);
    return mutant;
  }

  jit::Config config;
  jit::Target target;
  jit::CompilerInfo compiler;
  std::size_t index = 0;  ///< In kCompilers.
};

inline void for_each_compiler(const std::function<void(const Bench&)>& check) {
  static const TempDir folder;
  for (std::size_t index = 0; index < kCompilers.size(); ++index) {
    const Compiler& row = kCompilers[index];
    INFO(fmt::format("{} with {}", row.family, row.name));
    Bench bench{.target = jit::parse_target(row.family), .index = index};
    bench.config.cache.directory = folder / "cache";
    jit::Toolchain& toolchain = bench.config.toolchain = read_settings().jit.toolchain;
    (row.name == "clang" ? toolchain.hiprtc : toolchain.clang) = folder / "none";
    try {
      bench.compiler = jit::Jit(bench.config).compiler_for(bench.target);
      REQUIRE(bench.compiler.name == row.name);
      check(bench);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::not_found) throw;
      skip(error.what());
    }
  }
}

inline std::string describe(const Findings& findings) {
  std::string lines;
  for (const auto& [rule, evidence] : findings) lines += fmt::format("\n{}: {}", rule, evidence);
  return lines;
}

inline void check_clean(const Findings& findings) {
  CHECK_MESSAGE(findings.empty(), describe(findings));
}

inline void check_breaks(const Findings& findings, std::initializer_list<std::string> rules) {
  for (const std::string& rule : rules) {
    CHECK_MESSAGE(findings.contains(rule), rule, " is not among:", describe(findings));
  }
}

}  // namespace jitccl::test

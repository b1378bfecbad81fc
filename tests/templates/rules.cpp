#include "tests/templates/rules.hpp"

#include <elf.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <stdexcept>

#include "templates/abi.cuh"

namespace jitccl::test {
namespace {

using enum Kind;

constexpr int kPack = kPackBytes;
constexpr int kFlag = sizeof(u64);

bool is_amd(const jit::KernelSpec& spec) { return vendor(spec.target.family) == jit::Vendor::amd; }

std::map<std::string, Code> kernels_of(jit::Jit& jit, const jit::KernelSpec& spec) {
  return parse_listing(jit.list(spec, jit::Listing::assembly), vendor(spec.target.family));
}

Test is(Kind kind, int bytes, Scope scope) {
  return [=](const Instruction& it) {
    return it.kind == kind && (bytes == 0 || it.bytes == bytes) && it.scope == scope;
  };
}

void forbid(Findings& findings, const std::string& rule, const Code& code, const Test& wrong) {
  const auto found = std::ranges::find_if(code, wrong);
  if (found != code.end()) findings.emplace(rule, found->text);
}

/// Whether an AMD instruction waits until `access` has completed. gfx942 has one counter for all.
bool completes(const Instruction& it, const Instruction& access) {
  if (!it.text.starts_with("s_wait")) return false;
  const bool reads = access.kind == load || access.kind == invalidate;
  return it.has("vmcnt(0)") ||
         (it.has(reads ? "loadcnt" : "storecnt") && it.text.ends_with(" 0x0"));
}

/// No path may lead from a `first` to a `second` unless the first has completed.
void require_wait(Findings& findings, const std::string& rule, const Code& code,
                  std::initializer_list<Kind> first, std::initializer_list<Kind> second) {
  for (std::size_t i = 0; i < code.size(); ++i) {
    if (std::ranges::count(first, code[i].kind) == 0) continue;
    const auto waits = [&](const Instruction& it) { return completes(it, code[i]); };
    for (const Instruction* later : reachable(code, i, waits)) {
      if (std::ranges::count(second, later->kind) == 0) continue;
      findings.emplace(rule, fmt::format("{}, then {}", code[i].text, later->text));
    }
  }
}

void check_amd_code(Findings& findings, const Code& code) {
  require_wait(findings, "write-back", code, {release}, {store, atomic});
  // Another wave's fence, or its load, relies on what this one did before the barrier.
  require_wait(findings, "barrier", code, {store, invalidate}, {barrier});
  forbid(findings, "negative zero", code, [](const Instruction& it) {
    return it.has("_mix") && it.has(", 0");  // A product, as a sum with +0.
  });
}

void check_scopes(Findings& findings, const Code& code, Traits traits) {
  const auto has = [&](Kind kind, int bytes) {
    return std::ranges::any_of(code, is(kind, bytes, Scope::system));
  };
  forbid(findings, "scope", code, is(load, 0, Scope::device_or_less));
  forbid(findings, "scope", code, is(store, 0, Scope::device_or_less));
  // No other data has a flag's size.
  if (!traits.stores_fp8) forbid(findings, "scope", code, is(store, kFlag, Scope::none));
  if (!has(load, kFlag) || !has(store, kFlag)) findings.emplace("scope", "no flag is traded");
  if (traits.mails && !has(store, kPack)) findings.emplace("mailbox", "no pack is sent");
  if (traits.mails && !has(load, kPack)) findings.emplace("mailbox", "no pack is polled");
}

/// Ragged ends and counters move a unit at a time, but never a pack's worth in one go.
void check_widths(Findings& findings, const Code& code, Traits traits) {
  std::map<std::pair<Kind, std::string>, std::map<std::string, int>> moved;
  for (const Instruction& it : code) {
    if (!it.routine.empty()) break;  // The cold paths, which read the arguments field by field.
    if ((it.kind == load || it.kind == store) && it.bytes < kPack && it.scope == Scope::none) {
      auto& bytes_at = moved[{it.kind, it.base}];
      bytes_at[it.offset] = it.bytes;
      int total = 0;
      for (const auto& [offset, bytes] : bytes_at) total += bytes;
      if (total >= kPack) findings.emplace("width", it.text);
    }
    if (it.next.size() != 1 || &code[it.next[0]] != &it + 1) moved.clear();
  }
  if (!traits.has_data) return;
  for (const Kind kind : {load, store}) {
    const auto whole = [&](const Instruction& it) { return it.kind == kind && it.bytes == kPack; };
    if (std::ranges::none_of(code, whole)) findings.emplace("width", "no pack moves whole");
  }
}

template <class T>
T read_at(std::string_view image, std::size_t offset) {
  if (offset + sizeof(T) > image.size()) throw std::runtime_error("the code object is cut short");
  T value;
  std::memcpy(&value, image.data() + offset, sizeof(T));
  return value;
}

/// COMPUTE_PGM_RSRC1, from the kernel's descriptor. LLVM's AMDGPU guide gives its place and fields.
u32 program_settings(std::string_view image, const std::string& kernel) {
  const auto header = read_at<Elf64_Ehdr>(image, 0);
  const auto section = [&](std::size_t index) {
    return read_at<Elf64_Shdr>(image, header.e_shoff + index * sizeof(Elf64_Shdr));
  };
  for (std::size_t i = 0; i < header.e_shnum; ++i) {
    const Elf64_Shdr table = section(i);
    if (table.sh_type != SHT_DYNSYM) continue;
    for (std::size_t at = 0; at < table.sh_size; at += sizeof(Elf64_Sym)) {
      const auto symbol = read_at<Elf64_Sym>(image, table.sh_offset + at);
      const auto name = image.substr(section(table.sh_link).sh_offset + symbol.st_name);
      if (!name.starts_with(kernel + ".kd")) continue;
      const Elf64_Shdr home = section(symbol.st_shndx);
      return read_at<u32>(image, home.sh_offset + symbol.st_value - home.sh_addr + 48);
    }
  }
  throw std::runtime_error(kernel + " has no descriptor");
}

/// Exact division and roots flush where it does no harm: in the compiler's own routines, in
/// products behind a range check, and in a negation, which is a sum with RZ.
bool flushes(const Instruction& it) {
  if (it.routine.find("__internal") != std::string::npos || !it.has(".FTZ")) return false;
  return it.has("FSETP") || it.has("FMNMX") || (it.has("FADD") && !it.has("RZ"));
}

struct Probe {
  std::string_view name;
  std::string_view body;
  Kind kind;  ///< It has instructions of this kind, and all have the size and the scope below.
  int bytes;
  Scope scope;
};

constexpr std::array kProbes{
    Probe{"load", "store(pack + 1, load(pack))", load, kPack, Scope::none},
    Probe{"load_once", "store(pack + 1, load_once(pack))", load, kPack, Scope::none},
    Probe{"store", "store(pack + 1, load(pack))", store, kPack, Scope::none},
    Probe{"mail", "store_relaxed(pack + 1, load(pack))", store, kPack, Scope::system},
    Probe{"poll_mail",
          "Pack p; do p = load_relaxed(pack); while (p.word[0] == 0); store(pack + 1, p)", load,
          kPack, Scope::system},
    Probe{"flag", "store_relaxed(flag, 1)", store, kFlag, Scope::system},
    Probe{"poll_flag", "while (load_relaxed(flag) == 0) {}", load, kFlag, Scope::system},
    Probe{"poll_acquire", "while (load_acquire(flag) == 0) {}", load, kFlag, Scope::system},
    Probe{"acquire", "store(flag + 1, load_acquire(flag))", invalidate, 0, Scope::system},
    Probe{"fence_acquire", "fence_acquire(); store(pack + 1, load(pack))", invalidate, 0,
          Scope::system},
    // The load has been waited for, so a compiler sees nothing pending at the fence.
    Probe{"release",
          "if (const u64 epoch = load_relaxed(flag)) { fence_release(); store_relaxed(flag, "
          "epoch); }",
          release, 0, Scope::system},
    Probe{"product",
          "const float x = load(real) * load(real + 9); store(word, narrow(f16{}, {x, 1}));"
          "store(word + 9, narrow(bf16{}, {1, x * 3}))",
          store, 4, Scope::none},
};

/// What holds of every kernel.
void check_module(Findings& findings, jit::Jit& jit, const jit::KernelSpec& spec,
                  const std::map<std::string, Code>& kernels) {
  for (const auto& [name, code] : kernels) {
    forbid(findings, "stack", code, [](const Instruction& it) { return it.kind == stack; });
    is_amd(spec) ? check_amd_code(findings, code) : forbid(findings, "subnormals", code, flushes);
  }
  if (!is_amd(spec)) return;

  // Scalar registers that overflow into vector lanes touch no memory, and are allowed.
  const jit::Resources used = jit.resources(spec);
  if (used.stack_bytes + used.spill_bytes != 0) {
    findings.emplace("stack", jit.list(spec, jit::Listing::resources));
  }
  // Bits 12 to 15 round every type to nearest even; bits 16 to 19 keep every type's subnormals.
  if (const u32 mode = program_settings(jit.get(spec).image, spec.name) >> 12 & 0xFF;
      mode != 0xF0) {
    findings.emplace("subnormals", fmt::format("the float mode is {:#x}", mode));
  }
}

}  // namespace

Findings check_kernel(jit::Jit& jit, const jit::KernelSpec& spec, Traits traits) {
  Findings findings;
  const auto kernels = kernels_of(jit, spec);
  std::vector names{spec.name};
  if (spec.companion && spec.companion->header == spec.header)
    names.push_back(spec.companion->name);
  for (const std::string& name : names) {
    check_scopes(findings, kernels.at(name), traits);
    check_widths(findings, kernels.at(name), traits);
  }
  check_module(findings, jit, spec, kernels);
  return findings;
}

Findings check_gemm(jit::Jit& jit, const jit::KernelSpec& spec, bool is_fused,
                    std::string_view instruction) {
  Findings findings;
  const auto kernels = kernels_of(jit, spec);
  const Code& code = kernels.at(spec.name);
  if (is_fused) check_scopes(findings, code, {});
  check_module(findings, jit, spec, kernels);
  const auto is_store = [](const Instruction& it) { return it.kind == store; };
  if (std::ranges::none_of(code, is(store, kPack, Scope::none)))
    findings.emplace("width", "no pack is stored");
  // A loop that comes round without storing is the main loop, not the one over tiles.
  const auto is_in_main_loop = [&](const Instruction& it) {
    return it.has(instruction) &&
           std::ranges::count(reachable(code, &it - code.data(), is_store), &it) != 0;
  };
  if (std::ranges::none_of(code, is_in_main_loop))
    findings.emplace("main loop", fmt::format("no {}", instruction));
  // Only the last of a warpgroup's batch of products is waited for, unless they were serialised.
  const auto runs_on = [&](const Instruction& it) {
    return it.has(instruction) && !it.has("gsb0");
  };
  if (std::ranges::none_of(code, runs_on))
    findings.emplace("main loop", "every product is waited for");
  return findings;
}

jit::KernelSpec add_probes(jit::Templates& templates, const jit::Target& target) {
  std::string& source = templates["probes.cuh"];
  source = "using namespace jitccl;\nJITCCL_DEVICE void nothing(Window) {}\n";
  for (const Probe& probe : kProbes) {
    source += fmt::format(
        "JITCCL_KERNEL(64, 1) probe_{}(JITCCL_ARGS(Window) args) {{\n"
        "  Pack* const pack = args.base[0] + thread_index();\n"
        "  auto* flag = (u64*)pack; auto* word = (u32*)pack; auto* real = (float*)pack;\n"
        "  {};\n}}\n",
        probe.name, probe.body);
  }
  return {.target = target,
          .op = "probes",
          .title = "The primitives",
          .name = "probes",
          .header = "probes.cuh",
          .function = "nothing",
          .args_type = "Window"};
}

Findings check_probes(jit::Jit& jit, const jit::KernelSpec& spec) {
  Findings findings;
  const auto kernels = kernels_of(jit, spec);
  for (const Probe& probe : kProbes) {
    const std::string rule(probe.name);
    const Code& code = kernels.at("probe_" + rule);
    const Test right = is(probe.kind, probe.bytes, probe.scope);
    forbid(findings, rule, code,
           [&](const Instruction& it) { return it.kind == probe.kind && !right(it); });
    // A poll must be made again on each round of its loop.
    const auto serves = [&](const Instruction& it) {
      if (!right(it) || !rule.starts_with("poll")) return right(it);
      const auto never = [](const Instruction&) { return false; };
      return std::ranges::count(reachable(code, &it - code.data(), never), &it) != 0;
    };
    if (std::ranges::none_of(code, serves)) findings.emplace(rule, "the instruction is missing");
    if (is_amd(spec)) check_amd_code(findings, code);
  }
  return findings;
}

std::size_t packs_in_flight(jit::Jit& jit, const jit::KernelSpec& spec, Kind kind) {
  const Code code = kernels_of(jit, spec).at(spec.name);
  const Test counts = is(kind, kPack, Scope::system);
  const auto waits = [&](const Instruction& it) {
    return it.has("vmcnt") || it.has(kind == load ? "loadcnt" : "storecnt");
  };
  std::size_t most = 0;
  for (std::size_t i = 0; i < code.size(); ++i) {
    if (!counts(code[i])) continue;
    // Each has a twin for lanes outside the buffer, which must not count twice.
    std::size_t together = 1;
    for (const Instruction* later : reachable(code, i, waits)) {
      if (later != &code[i] && counts(*later) && later->has("buffer_")) ++together;
    }
    most = std::max(most, together);
  }
  return most;
}

}  // namespace jitccl::test

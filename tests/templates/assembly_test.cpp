// The real compilers' machine code, for every family. Each rule is also shown a kernel that breaks
// it.

#include <algorithm>
#include <fstream>
#include <regex>

#include "templates/abi.cuh"
#include "tests/templates/bench.hpp"

namespace jitccl::test {
namespace {

/// Every method at the most ranks, which takes the most registers, and every other one at an odd
/// count. Each compiler starts elsewhere in the round of types, reductions and counts.
std::vector<Specialization> sample(std::size_t compiler) {
  constexpr std::array kOddWorlds{7, 5, 7, 3, 7, 1};
  std::vector<Specialization> chosen;
  std::size_t algorithms = compiler;
  for (const Operation* op : operations(jitccl::Kind::collective)) {
    for (const AlgorithmRow& method : op->algorithms) {
      const auto choose = [&](int world) {
        const std::size_t turn = compiler + chosen.size();
        Specialization& it = chosen.emplace_back(op->id, method.algorithm);
        it.world = world;
        if (!op->dtypes.empty()) it.dtype = op->dtypes[turn % op->dtypes.size()];
        if (!op->reductions.empty()) {
          const auto reductions = op->reductions_of(it.dtype);
          it.reduce = reductions[(chosen.size() + turn / 4) % reductions.size()];
        }
      };
      choose(kMaxRanks);
      if (++algorithms % 2 == 0)
        choose(kOddWorlds[(algorithms / 2 + compiler) % kOddWorlds.size()]);
    }
  }
  // This one keeps more packs in flight at two ranks.
  chosen.push_back({Op::all_reduce_rmsnorm, Algorithm::one_stage,
                    compiler % 2 == 0 ? DType::f16 : DType::bf16, ReduceOp::sum, 2});
  // This one comes closest to the limit at four.
  chosen.push_back({Op::all_to_all, Algorithm::write, DType::u8, ReduceOp::sum, 4});
  return chosen;
}

TEST_CASE("every algorithm's machine code keeps the rules") {
  for_each_compiler([](const Bench& bench) {
    for (const Specialization& specialization : sample(bench.index)) {
      INFO(kernel_spec(bench.target, specialization).name);
      check_clean(bench.kernel(specialization));
    }
  });
}

TEST_CASE("switched off, the timeline adds no instruction") {
  for_each_compiler([](const Bench& bench) {
    jit::Config bare = bench.config;
    const std::regex use(R"(const (jitccl::)?Timed timed[^;]*;)");
    for (auto& [file, source] : bare.templates) source = std::regex_replace(source, use, "");
    REQUIRE(bare.templates != bench.config.templates);
    const auto spec = kernel_spec(
        bench.target, {Op::all_reduce, Algorithm::push_two_stage, DType::f32, ReduceOp::sum, 2});
    const auto lines = [](const jit::Config& config, const jit::KernelSpec& kernel) {
      return std::ranges::count(jit::Jit(config).list(kernel, jit::Listing::assembly), '\n');
    };
    CHECK(lines(bench.config, spec) == lines(bare, spec));
    CHECK(lines(bench.config, jit::traced(spec)) > lines(bare, spec));
  });
}

TEST_CASE("every primitive has its width and its scope") {
  for_each_compiler([](const Bench& bench) { check_clean(bench.probes()); });
}

TEST_CASE("a weaker scope is found") {
  for_each_compiler([](const Bench& bench) {
    const Bench weak = !bench.amd() ? bench.replacing(".sys", ".gpu")
                                    : bench.replacing("SCOPE_SYSTEM", "SCOPE_DEVICE")
                                          .replacing(", \"\")", ", \"agent\")")
                                          .replacing("0, Scope)", "0, Scope & 16)")
                                          .replacing("<volatile ", "<");
    const Findings findings = weak.probes();
    check_breaks(findings, {"mail", "poll_mail", "flag", "poll_flag", "poll_acquire", "release"});
    if (bench.amd()) check_breaks(findings, {"acquire", "fence_acquire"});
    check_breaks(weak.kernel(Algorithm::push), {"scope", "mailbox"});
  });
}

// The faults are independent, so one kernel shows them all.
TEST_CASE("an ordinary flag store, a pack in pieces and a spill are found") {
  for_each_compiler([](const Bench& bench) {
    const Bench faulty = bench.adding(R"(
JITCCL_DEVICE Pack load_in_pieces(const Pack* from) {
  Pack pack;
  for (int k = 0; k < 4; ++k) {
    pack.word[k] = load(from->word + k);
    asm volatile("" ::: "memory");
  }
  return pack;
}
template <class T>
JITCCL_DEVICE T load_in_pieces(const T* from) {
  return load(from);
}
JITCCL_DEVICE void hoard() {
  volatile u32* const data = reinterpret_cast<u32*>(clock_ticks()) + thread_index();
  u32 held[140];
  _Pragma("unroll") for (int i = 0; i < 140; ++i) held[i] = data[i];
  _Pragma("unroll") for (int i = 0; i < 140; ++i) data[i] = held[139 - i];
}
#define store_relaxed(to, ...) store(to, decltype(load(to)){__VA_ARGS__})
#define load load_in_pieces
#define admit_next_kernel hoard)");
    check_breaks(faulty.kernel(Algorithm::two_stage), {"scope", "width", "stack"});
  });
}

TEST_CASE("flushed subnormals are found") {
  for_each_compiler([](const Bench& bench) {
    if (bench.compiler.name == "NVRTC") {
      const Bench flushing = bench.adding(R"(
JITCCL_DEVICE u32 flush_and_narrow(f16 type, FloatPair pair) {
  asm("add.ftz.f32 %0, %0, %1;" : "+f"(pair.low) : "f"(pair.high));
  return narrow(type, pair);
}
#define narrow flush_and_narrow)");
      check_breaks(flushing.kernel({Op::all_reduce, Algorithm::push, DType::f16}), {"subnormals"});
    } else if (bench.compiler.name == "clang") {
      // On AMD only an option sets the mode.
      const TempDir folder;
      Bench flushing = bench;
      const auto& script = flushing.config.toolchain.clang.emplace(folder / "flushing");
      std::filesystem::create_symlink(bench.compiler.path, folder / "clang");
      std::ofstream(script) << "#!/bin/sh\nexec \"${0%/*}/clang\" \"$@\" "
                               "-fgpu-flush-denormals-to-zero\n";
      permissions(script, std::filesystem::perms::owner_all);
      check_breaks(flushing.kernel(), {"subnormals"});
    }
  });
}

TEST_CASE("on AMD, each workaround is needed, and its loss is found") {
  for_each_compiler([](const Bench& bench) {
    if (!bench.amd()) return;
    const Bench unaided =
        bench.replacing("  drain();\n", "").replacing(R"(asm("" : "+v"(value));)", "").adding(R"(
JITCCL_DEVICE u64 bare_load(const u64* from) { return load_relaxed(from); }
JITCCL_DEVICE Pack bare_load(const Pack*) {
  const auto buffer = __builtin_amdgcn_make_buffer_rsrc((void*)0, 0, -1, 0);
  return bit_cast<Pack>(
      __builtin_amdgcn_raw_buffer_load_b128(buffer, thread_index(), 0, kWaveSize == 64 ? 17 : 24));
}
#define load_relaxed bare_load)");
    const Findings findings = unaided.probes();
    check_breaks(findings, {"poll_mail"});
    if (!bench.compiler.version.starts_with("6.3.") &&
        !bench.compiler.version.starts_with("22.1.")) {
      skip("the other faults are known only of hipRTC 6.3 and clang 22.1");
      return;
    }
    check_breaks(findings, {"negative zero"});
    if (wave_size(bench.target.family) != 64) return;
    check_breaks(findings, {"write-back"});
    check_breaks(unaided.kernel(), {"barrier"});
  });
}

TEST_CASE("on AMD, shuffles, exact roots and fp8 need no device library") {
  for_each_compiler([](const Bench& bench) {
    if (!bench.amd()) return;
    jit::Config config = bench.config;
    const jit::KernelSpec spec = add_probes(config.templates, bench.target);
    config.templates.at(spec.header) =
        fmt::format("static_assert(jitccl::kFp8IsFnuz == {} && jitccl::kWaveSize == {});\n",
                    has_fnuz(bench.target.family), wave_size(bench.target.family)) +
        R"(using namespace jitccl;
JITCCL_DEVICE void nothing(Window window) {
  auto* const word = reinterpret_cast<u32*>(window.base[0]) + thread_index();
  const float value = bit_cast<float>(load(word));
  store(word, narrow(f8{}, {square_root(value), shuffle_xor(value, kWaveSize / 2)}));
})";
    const std::string listing = jit::Jit(config).list(spec, jit::Listing::assembly);
    // The root's residual is a fused multiply-add; without one the root is not exact.
    for (const std::string part : {"ds_bpermute_b32", "v_cvt_pk_fp8_f32", "v_sqrt_f32", "v_fma"}) {
      CHECK_MESSAGE(listing.find(part) != std::string::npos, part);
    }
  });
}

TEST_CASE("on AMD, a row's mailbox accesses are all in flight together") {
  for_each_compiler([](const Bench& bench) {
    if (!bench.amd()) return;
    const jit::KernelSpec spec = kernel_spec(
        bench.target, {Op::all_reduce, Algorithm::push, DType::f32, ReduceOp::sum, kMaxRanks});
    jit::Jit jit(bench.config);
    jit::Jit serial(bench.replacing("base_ = ", "drain(), base_ = ").config);
    for (const Kind kind : {Kind::load, Kind::store}) {
      CHECK(packs_in_flight(jit, spec, kind) >= kMaxRanks - 1);
      CHECK(packs_in_flight(serial, spec, kind) == 1);
    }
  });
}

}  // namespace
}  // namespace jitccl::test

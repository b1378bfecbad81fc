#include "jit/target.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <algorithm>
#include <jitccl/error.hpp>
#include <optional>

#include "jit/text.hpp"

namespace jitccl::jit {
namespace {

constexpr int kMaxMajor = 29;  // Beyond this a number is a slip of the keys, not a future GPU.

constexpr std::size_t kKiB = 1024;

/// Processors that can do more than their family promises, by the start of their names. The figures
/// are the CUDA programming guide's.
struct Processor {
  std::string_view prefix;
  Family family;
  std::size_t shared_bytes;
  bool has_fp8_gemm;
  bool has_pdl;
};
constexpr std::array kProcessors{Processor{"sm_80", Family::sm80, 163 * kKiB, false, false},
                                 Processor{"sm_87", Family::sm80, 163 * kKiB, false, false},
                                 Processor{"sm_89", Family::sm80, 99 * kKiB, true, false},
                                 Processor{"sm_90", Family::sm80, 227 * kKiB, true, true},
                                 Processor{"sm_10", Family::sm80, 227 * kKiB, true, true},
                                 Processor{"sm_1", Family::sm80, 99 * kKiB, true, true}};

Target or_refuse(const std::optional<Target>& target, std::string_view what) {
  if (target) return *target;
  throw Error(
      ErrorCode::unsupported,
      fmt::format(
          "{} is not supported. Supported: {}; a GPU of the sm80 family, which has compute "
          "capability 8.x, or 10.x and later, such as sm86 or sm100; sm80@sm90, which is that "
          "family on 9.0; and sim:FAMILY, for the simulator.",
          what, family_names()));
}

std::optional<Target> nvidia_target(int major, int minor) {
  if (major == 9 && minor == 0) return Target{Family::sm90, "sm_90a"};
  if (major < 8 || major == 9 || major > kMaxMajor || minor < 0 || minor > 9) return {};
  return Target{Family::sm80, fmt::format("sm_{}{}", major, minor)};
}

// Code built for the bare processor runs with any setting of its features.
std::optional<Target> amd_target(std::string_view text) {
  if (text.size() > kMaxTargetBytes || text.find('@') != std::string_view::npos) return {};
  const std::string processor = text::fold(text.substr(0, text.find(':')));
  for (const Family family : kFamilies) {
    if (vendor(family) == Vendor::amd && processor == name(family)) {
      return Target{family, processor};
    }
  }
  return {};
}

std::optional<Target> processor_target(std::string_view text) {
  if (text.size() > kMaxTargetBytes) return {};
  if (auto target = amd_target(text)) return target;
  std::string word = text::fold(text);
  for (const std::string_view prefix : {"sm", "compute"}) {
    if (word.starts_with(prefix)) word.erase(0, prefix.size());
  }
  // "90a" and "100f" name extensions of the same processor.
  const bool extended = word.ends_with('a') || word.ends_with('f');
  if (extended) word.pop_back();
  if (word.size() > 2 && word[word.size() - 2] == '.') word.erase(word.size() - 2, 1);
  if (word.size() < 2 || word.size() > 3 || word.front() == '0' ||
      word.find_first_not_of("0123456789") != std::string::npos) {
    return {};
  }
  const int number = std::stoi(word);
  if (extended && number < 90) return {};
  return nvidia_target(number / 10, number % 10);
}

}  // namespace

// A family without a case, or a row without a value, must not build.
#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
#pragma GCC diagnostic error "-Wmissing-field-initializers"
const Capabilities& capabilities(Family family) {
  using enum Capabilities::Fp8;
  // clang-format off
  // name, vendor, wave, fp8, multiprocessors, shared memory, fp8 GEMM, PDL, TMA, cluster, option, widely known
  static constexpr Capabilities kSm80{"sm80", Vendor::nvidia, 32, ocp, 108, 99 * kKiB, false, false, false, 1, "", true};
  static constexpr Capabilities kSm90{"sm90", Vendor::nvidia, 32, ocp, 132, 227 * kKiB, true, true, true, 2, "", true};
  // On AMD, a block's vote takes a word of LDS, which alignment may pad. A new clang's default code
  // object is newer than the first runtimes that served gfx942 can load.
  static constexpr Capabilities kGfx942{"gfx942", Vendor::amd, 64, fnuz, 304, 63 * kKiB, true, false, false, 1, "-mcode-object-version=5", true};
  static constexpr Capabilities kGfx950{"gfx950", Vendor::amd, 64, ocp, 256, 159 * kKiB, true, false, false, 1, "", false};
  // Its number of multiprocessors is a guess.
  static constexpr Capabilities kGfx1250{"gfx1250", Vendor::amd, 32, ocp, 256, 319 * kKiB, true, false, false, 1, "", false};
  switch (family) {
    case Family::sm80: return kSm80;
    case Family::sm90: return kSm90;
    case Family::gfx942: return kGfx942;
    case Family::gfx950: return kGfx950;
    case Family::gfx1250: return kGfx1250;
  }
  // clang-format on
  throw Error(ErrorCode::invalid_argument,
              fmt::format("{} is no family", static_cast<int>(family)));
}
#pragma GCC diagnostic pop

Capabilities Target::capabilities() const {
  Capabilities own = jit::capabilities(family);
  // The simulator stands for the family's first processor, but it always multiplies fp8.
  const auto* const row = std::ranges::find_if(kProcessors, [&](const Processor& processor) {
    return processor.family == family && (is_simulated || arch.starts_with(processor.prefix));
  });
  if (row == kProcessors.end()) return own;
  own.shared_bytes = row->shared_bytes;
  own.has_fp8_gemm = row->has_fp8_gemm || is_simulated;
  own.has_pdl = row->has_pdl;
  return own;
}

std::string family_names() {
  std::array<std::string_view, kFamilies.size()> names;
  std::ranges::transform(kFamilies, names.begin(), [](Family family) { return name(family); });
  return fmt::format("{}", fmt::join(names, ", "));
}

std::size_t most_shared_bytes(Family family) {
  std::size_t most = capabilities(family).shared_bytes;
  for (const Processor& processor : kProcessors) {
    if (processor.family == family) most = std::max(most, processor.shared_bytes);
  }
  return most;
}

std::string Target::name() const {
  if (is_simulated) return fmt::format("sim:{}", jit::name(family));
  if (family != Family::sm80) return std::string(jit::name(family));
  return arch == "sm_90" ? "sm80@sm90" : text::fold(arch);
}

std::string Target::primitives() const {
  return is_simulated
             ? fmt::format("sim_wave{}{}", wave_size(family), has_fnuz(family) ? "_fnuz" : "")
             : std::string(jit::name(family));
}

std::string Target::code_name() const {
  return is_simulated ? fmt::format("{}@{}", primitives(), arch) : name();
}

Target simulated(Family family) {
  utsname host{};
  ::uname(&host);
  return {family, host.machine, /*is_simulated=*/true};
}

Family parse_family(std::string_view text) {
  const auto target = processor_target(text);
  if (target && target->name() == name(target->family)) return target->family;
  throw Error(ErrorCode::unsupported, fmt::format("The family {} is not supported. Supported: {}.",
                                                  text::quote(text), family_names()));
}

Target parse_target(std::string_view text) {
  if (text.size() > kMaxTargetBytes) return or_refuse({}, "The target " + text::quote(text));
  const std::size_t colon = text.find(':');
  if (colon != std::string_view::npos && text::fold(text.substr(0, colon)) == "sim") {
    return simulated(parse_family(text.substr(colon + 1)));
  }
  const std::size_t at = text.find('@');
  const bool has_family = at != std::string_view::npos;
  const Target target = or_refuse(processor_target(has_family ? text.substr(at + 1) : text),
                                  "The target " + text::quote(text));
  return has_family ? with_family(target, parse_family(text.substr(0, at))) : target;
}

Target with_family(const Target& target, Family family) {
  if (target.family == family) return target;
  std::optional<Target> result;
  if (target.arch.starts_with("sm_90") && vendor(family) == Vendor::nvidia) {
    result = Target{family, family == Family::sm90 ? "sm_90a" : "sm_90"};
  }
  return or_refuse(result, fmt::format("The {} family on {}", name(family), target.arch));
}

}  // namespace jitccl::jit

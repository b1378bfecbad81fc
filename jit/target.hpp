#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace jitccl::jit {

/// A set of templates.
enum class Family { sm80, sm90, gfx942, gfx1250 };
inline constexpr std::array kFamilies{Family::sm80, Family::sm90, Family::gfx942, Family::gfx1250};

enum class Vendor { nvidia, amd };

std::string_view name(Family family);
Vendor vendor(Family family);
int wave_size(Family family);

/// A family, and the processor that its templates are compiled for.
struct Target {
  Family family = Family::sm90;
  std::string arch;           ///< As the compiler spells it: "sm_86", "sm_90a", "gfx942", "x86_64".
  bool is_simulated = false;  ///< Compiled for this host's CPU, to run in the simulator.

  /// The shortest text that `parse_target` reads back: "sm90", "sm86", "sm80@sm90", "sim:gfx942".
  [[nodiscard]] std::string name() const;
  /// The file under templates/arch/ that has its primitives, without ".cuh".
  [[nodiscard]] std::string primitives() const;
  /// The same for targets that share their binaries, as simulated families of one wave width do.
  [[nodiscard]] std::string code_name() const;
  bool operator==(const Target&) const = default;
};

/// No longer text names a target or a family.
inline constexpr std::size_t kMaxTargetBytes = 128;

// Each of these throws an Error that lists what is supported.
Family parse_family(std::string_view text);
/// Reads "sm90", "SM_90a", "9.0", "gfx942:sramecc+:xnack-", FAMILY@PROCESSOR ("sm80@sm90"), or
/// sim:FAMILY.
Target parse_target(std::string_view text);
Target target_for_compute_capability(int major, int minor);
Target target_for_gcn_arch(std::string_view gcn_arch_name);
/// The processor of `target` with the templates of `family`, if they can be built for it.
Target with_family(const Target& target, Family family);
Target simulated(Family family);

}  // namespace jitccl::jit
